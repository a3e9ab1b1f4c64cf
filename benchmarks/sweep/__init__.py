"""Seeded random calls, each timed beside its fastest peer."""
