"""Cutting counts into blocks, and scratch into parts."""

import itertools

from nearfar.engines.cpu import host


def ceiling(count: int, size: int) -> int:
    return -(-count // size)


def rounded(count: int, unit: int) -> int:
    return ceiling(count, unit) * unit


def even_share(count: int, most: int, unit: int) -> int:
    """The size, a multiple of `unit`, of the fewest equal parts of about `most` or less."""
    return rounded(ceiling(count, ceiling(count, max(most // unit, 1) * unit)), unit)


def scratch_offsets(*byte_counts: int) -> list[int]:
    """Where each part of the scratch starts, and where it ends."""
    return [0, *itertools.accumulate(rounded(count, host.CACHE_LINE) for count in byte_counts)]
