"""Each metric's value and derivative in float64, written apart from `nearfar.metrics`.

Differences are taken directly, so nothing cancels, and powers are taken of ratios to the dominant
coordinate, so nothing leaves the range. Vectors lie along the last axis; the other axes broadcast.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from nearfar.testing.dtypes import Floats


class Pairs(NamedTuple):
    """What a formula says about each pair of vectors."""

    value: Floats
    error_scale: Floats  # what the contract's tolerance multiplies
    slopes: tuple[Floats, Floats]  # the derivatives by x and by y
    slope_scales: tuple[Floats, Floats]  # the size of each as a term of a gradient


Formula: TypeAlias = Callable[[Floats, Floats], Pairs]


def _usable(scale: Floats) -> Floats:
    return np.where((scale > 0) & (scale < np.inf), scale, 1.0)


def _largest(values: Floats) -> Floats:
    return np.asarray(np.abs(values).max(-1, initial=0.0))


def norm(values: Floats, p: float = 2.0) -> Floats:
    sizes = np.abs(values)
    if p == 0:
        return np.asarray(np.sign(sizes).sum(-1))
    dominant = np.asarray(sizes.max(-1, initial=0.0) if p > 0 else sizes.min(-1, initial=np.inf))
    if math.isinf(p):
        return dominant
    # Below 1 a power cannot leave the range, whereas a ratio might underflow and still count.
    scale = _usable(dominant) if abs(p) > 1 else np.ones_like(dominant)
    return np.asarray(((sizes / scale[..., None]) ** p).sum(-1) ** (1 / p) * scale)


def _norm_slope(gaps: Floats, value: Floats, p: float) -> Floats:
    signs, sizes, value = np.sign(gaps), np.abs(gaps), value[..., None]
    if p in (0, 1):
        return np.asarray(signs * p)
    if math.isinf(p):
        ties = sizes == value
        return np.asarray(signs * ties / ties.sum(-1, keepdims=True))
    return np.where((sizes == 0) | (value == 0), 0.0, signs * (sizes / value) ** (p - 1))


def _of_gaps(value: Floats, error_scale: Floats, slope: Floats, looseness: float = 1.0) -> Pairs:
    size = norm(slope) * looseness
    return Pairs(value, error_scale, (slope, -slope), (size, size))


def minkowski(p: float, shift: float = 0.0, flat_within: float = 0.0) -> Formula:
    """The p-norm of x - y + shift. A gap within `flat_within` of zero has no gradient."""
    value_looseness = 0.0 if p == 0 else 1 / min(abs(p), 1.0)
    slope_looseness = max(1.0, p / 100) if math.isfinite(p) else 1.0

    def formula(x: Floats, y: Floats) -> Pairs:
        gaps = x - y + shift
        value = norm(gaps, p)
        slope = _norm_slope(gaps, value, p)
        if flat_within:
            slope = np.where(np.abs(gaps) <= flat_within, 0.0, slope)
        return _of_gaps(value, value * value_looseness, slope, slope_looseness)

    return formula


def sqeuclidean(factor: float = 1.0) -> Formula:
    def formula(x: Floats, y: Floats) -> Pairs:
        length = norm(x - y)
        value = factor * length * length
        return _of_gaps(value, value, 2 * factor * (x - y))

    return formula


def dot(x: Floats, y: Floats) -> Pairs:
    # Powers of two, so that the scaling is exact.
    x_power, y_power = (np.frexp(_usable(_largest(side)))[1] for side in (x, y))
    total = (np.ldexp(x, -x_power[..., None]) * np.ldexp(y, -y_power[..., None])).sum(-1)
    x_norm, y_norm = norm(x), norm(y)
    return Pairs(np.ldexp(total, x_power + y_power), x_norm * y_norm, (y, x), (y_norm, x_norm))


def direction(x: Floats, floor: float) -> tuple[Floats, Floats, Floats]:
    """x / max(|x|, floor), the reciprocal of that divisor (0 for a zero one), and whether |x| set it."""
    scale = _usable(np.maximum(_largest(x), floor))[..., None]
    length = norm(x / scale)[..., None]
    divisor = np.maximum(length, floor / scale)
    factor = np.where(divisor == 0, 0.0, 1 / divisor)
    return x / scale * factor, factor / scale, length >= floor / scale


def cosine(floor: float = 0.0, is_distance: bool = False) -> Formula:
    sign = -1.0 if is_distance else 1.0

    def formula(x: Floats, y: Floats) -> Pairs:
        (x_unit, x_factor, x_is_free), (y_unit, y_factor, y_is_free) = direction(x, floor), direction(y, floor)
        similarity = (x_unit * y_unit).sum(-1, keepdims=True)
        x_slope = (y_unit - similarity * (x_is_free * x_unit)) * (sign * x_factor)
        y_slope = (x_unit - similarity * (y_is_free * y_unit)) * (sign * y_factor)
        value = is_distance + sign * similarity[..., 0]
        return Pairs(value, np.ones_like(value), (x_slope, y_slope), (x_factor[..., 0], y_factor[..., 0]))

    return formula
