"""The float64 formulas of the metrics that are ratios. Each takes weights, which default to 1."""

from typing import Any

import numpy as np

from nearfar.testing.dtypes import Floats
from nearfar.testing.formulas import Formula, Pairs, norm


def _near_one(sizes: Floats) -> Floats:
    """A power of two for each size."""
    return np.asarray(np.ldexp(np.ones_like(sizes), np.clip(np.frexp(sizes)[1], -1000, 1000)))


def _ratio(above: Floats, below: Floats) -> Floats:
    return np.where((above == 0) & (below == 0), 0.0, above / below)


def canberra(w: Any = 1.0) -> Formula:
    def formula(x: Floats, y: Floats) -> Pairs:
        unit = _near_one(np.maximum(np.abs(x), np.abs(y)))
        a, b = x / unit, y / unit
        size = np.abs(a) + np.abs(b)
        value = (w * _ratio(np.abs(a - b), size)).sum(-1)
        # Of one sign, a term is 1 - 2 min / size. Of opposite signs it is 1, and a zero lies halfway.
        steepness = w * _ratio(np.sign(a - b) * (1 + np.sign(x) * np.sign(y)), size * size)
        slopes = steepness * np.abs(b) / unit, -steepness * np.abs(a) / unit
        return Pairs(value, value, slopes, (norm(slopes[0]), norm(slopes[1])))

    return formula


def braycurtis(w: Any = 1.0) -> Formula:
    def formula(x: Floats, y: Floats) -> Pairs:
        unit = _near_one(np.maximum(np.abs(x), np.abs(y)).max(-1, initial=0.0, keepdims=True))
        apart, together = x / unit - y / unit, x / unit + y / unit
        above, below = ((w * np.abs(one)).sum(-1, keepdims=True) for one in (apart, together))
        value = _ratio(above, below)
        first = _ratio(w * np.sign(x - y), below) / unit
        second = -_ratio(w * np.sign(x + y) * value, below) / unit
        size = norm(first) + norm(second)
        return Pairs(value[..., 0], value[..., 0], (second + first, second - first), (size, size))

    return formula


def _of_counts(above: Floats, below: Floats, w: Any) -> Pairs:
    value = _ratio(*((w * one).sum(-1) for one in np.broadcast_arrays(above, below)))
    flat = np.zeros(above.shape)
    return Pairs(value, value, (flat, flat), (value * 0, value * 0))


def hamming(w: Any = 1.0) -> Formula:
    return lambda x, y: _of_counts(x != y, np.ones(()), w)


def jaccard(w: Any = 1.0) -> Formula:
    return lambda x, y: _of_counts((x != 0) ^ (y != 0), (x != 0) | (y != 0), w)


def rogerstanimoto(w: Any = 1.0) -> Formula:
    return lambda x, y: _of_counts(2.0 * ((x != 0) ^ (y != 0)), 2.0 - ((x != 0) == (y != 0)), w)
