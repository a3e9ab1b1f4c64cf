"""The float64 formulas of the metrics that prepare their rows. These subtract first, and so need no remainders."""

import math

import numpy as np

from nearfar.testing import formulas
from nearfar.testing.dtypes import Floats
from nearfar.testing.formulas import Formula, Pairs, norm


def _near_one(x: Floats) -> tuple[Floats, Floats]:
    """Each row over a power of two, and that power."""
    exponent = np.frexp(np.abs(x).max(-1, initial=0.0, keepdims=True))[1]
    unit = np.ldexp(np.ones((), x.dtype), np.clip(exponent, -1000, 1000))
    return x / unit, unit


def _stretched(formula: Formula, stretch: Floats, looseness: float = 1.0) -> Formula:
    def of_stretched_gaps(x: Floats, y: Floats) -> Pairs:
        pairs = formula((x - y) * stretch, np.zeros(()))
        slope = pairs.slopes[0] * stretch
        return Pairs(pairs.value, pairs.error_scale, (slope, -slope), (norm(slope) * looseness,) * 2)

    return of_stretched_gaps


def minkowski(w: Floats, p: float) -> Formula:
    plain = formulas.minkowski(p)
    if math.isinf(p):
        return lambda x, y: plain(np.where(w > 0, x, 0.0), np.where(w > 0, y, 0.0))
    if p > 0:
        return _stretched(plain, w ** (1 / p), max(1.0, p / 100))

    def count(x: Floats, y: Floats) -> Pairs:
        value = (w * np.abs(np.sign(x - y))).sum(-1)
        return plain(x, y)._replace(value=value, error_scale=value)

    return count


def sqeuclidean(w: Floats) -> Formula:
    return _stretched(formulas.sqeuclidean(), np.sqrt(w))


def seuclidean(V: Floats) -> Formula:
    return minkowski(1 / V, 2)


def mahalanobis(VI: Floats) -> Formula:
    def formula(x: Floats, y: Floats) -> Pairs:
        gaps, unit = _near_one(np.where(np.isinf(x) | np.isinf(y), np.nan, x - y))
        mixed = gaps @ ((VI + VI.T) / 2)
        length = np.sqrt((mixed * gaps).sum(-1, keepdims=True))
        value, slope = (length * unit)[..., 0], np.where(length == 0, 0.0, mixed / length)
        return Pairs(value, value, (slope, -slope), (norm(slope),) * 2)

    return formula


def angle(w: Floats | None = None, is_centred: bool = False, is_distance: bool = True) -> Formula:
    def prepared(x: Floats) -> tuple[Floats, Floats, Floats]:
        weights = np.ones(x.shape[-1]) if w is None else w
        x, unit = _near_one(np.where(weights > 0, x, x * 0))
        if is_centred and weights.any():
            x = x - x[..., weights > 0][..., :1]
            for _ in range(2):
                x = x - (x * weights).sum(-1, keepdims=True) / weights.sum()
        roots = np.sqrt(weights)
        return x * roots, roots / unit, roots.max(initial=0.0) / unit[..., 0]

    def formula(x: Floats, y: Floats) -> Pairs:
        (a, x_slope, x_size), (b, y_slope, y_size) = prepared(x), prepared(y)
        pairs = formulas.cosine(is_distance=is_distance)(a, b)
        slopes = pairs.slopes[0] * x_slope, pairs.slopes[1] * y_slope
        return pairs._replace(
            slopes=slopes, slope_scales=(pairs.slope_scales[0] * x_size, pairs.slope_scales[1] * y_size)
        )

    return formula


def jensenshannon(x: Floats, y: Floats) -> Pairs:
    is_void = [(one.min(-1, initial=0.0) < 0) | ~one.any(-1) for one in (x, y)]
    is_finite = np.asarray(np.isfinite(x).all(-1) & np.isfinite(y).all(-1))
    is_far = np.asarray((is_void[0] | is_void[1]) & is_finite & (x.shape[-1] > 0))[..., None]
    (a, x_unit), (b, y_unit) = _near_one(x), _near_one(y)
    x_sum, y_sum = a.sum(-1, keepdims=True), b.sum(-1, keepdims=True)
    p, q = a / x_sum, b / y_sum
    gaps = a - y / x_unit
    is_close = np.abs(gaps).sum(-1, keepdims=True) < x_sum / 2
    t = np.where(is_close, (gaps - q * gaps.sum(-1, keepdims=True)) / x_sum, p - q) / np.where(p + q == 0, 1.0, p + q)
    x_log, y_log = (
        np.where(share == 0, 0.0, np.where(np.abs(t) < 0.5, np.log1p(sign * t), np.log(2 * share / (p + q))))
        for share, sign in ((p, 1), (q, -1))
    )
    near = (p + q) / 2 * (np.log1p(-t * t) + 2 * t * np.arctanh(t))
    value = np.sqrt(np.where(np.abs(t) < 0.5, near, p * x_log + q * y_log).sum(-1, keepdims=True) / 2)
    value = np.where(is_far, np.inf, np.where(is_finite[..., None], value, np.nan))
    slopes, sizes = [], []
    for share, logs, total, unit in ((p, x_log, x_sum, x_unit), (q, y_log, y_sum, y_unit)):
        by_share = np.where(value == 0, 0.0, logs / (4 * value)) / total / unit
        slopes.append(np.where(is_far, 0.0, by_share - (share * by_share).sum(-1, keepdims=True)))
        sizes.append(np.where(is_far[..., 0], 0.0, norm(by_share) * (1 + math.sqrt(x.shape[-1]) * norm(share))))
    return Pairs(value[..., 0], value[..., 0], (slopes[0], slopes[1]), (sizes[0], sizes[1]))
