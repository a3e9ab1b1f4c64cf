"""Helpers that keep a metric's arithmetic within the range of its type."""

import math

from nearfar.metrics.binding import ops
from nearfar.metrics.definition import Value

INFINITY = math.inf


def is_too_small(total: Value) -> Value:
    """Above this limit, 2^31 terms lost to underflow change a total by less than one rounding."""
    return total < ops.constant(total, 2.0**-70, 2.0**-900)


def is_too_large(total: Value) -> Value:
    return total > ops.constant(total, 2.0**100, 2.0**1000)


def has_lost_digits(distance: Value) -> Value:
    """Whether it overflowed or is subnormal, so that no state can be recovered from it."""
    return (distance == INFINITY) | ((distance > 0.0) & (distance < ops.constant(distance, 2.0**-126, 2.0**-1022)))


def exact_scale(size: Value) -> Value:
    """The size itself; 1 for zero, infinity and NaN, which then behave as in the direct formula."""
    return ops.where((size > 0.0) & (size < INFINITY), size, 1.0)


def invertible_scale(size: Value) -> Value:
    """A scale near the size whose reciprocal is a normal number, so terms can multiply by it."""
    least = ops.constant(size, 2.0**-126, 2.0**-1022)
    most = ops.constant(size, 2.0**126, 2.0**1022)
    return ops.minimum(ops.maximum(exact_scale(size), least), most)


def inverse_root(square: Value) -> Value:
    """1 / sqrt(square), and 0 at 0. The inner `where` keeps automatic derivatives finite there."""
    is_zero = square == 0.0
    return ops.where(is_zero, 0.0, 1.0 / ops.sqrt(ops.where(is_zero, 1.0, square)))
