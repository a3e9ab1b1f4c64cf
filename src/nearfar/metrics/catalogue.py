"""Every metric by its own name, and the way from a user's name and parameters to one of them."""

import math
import numbers
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from nearfar.metrics import angles, centring, entropy, gaps, powers, ratios, weighted, whitening
from nearfar.metrics.definition import Fold, Metric, Params
from nearfar.metrics.preparation import Preparation
from nearfar.metrics.weighted import Weighting


def _above_one(gap: gaps.Gap) -> list[Metric]:
    cheap = (powers.above_one(gap, f"p_{p}", *pair) for p, pair in powers.CHEAP_POWERS.items())
    return [gaps.euclidean(gap), powers.any_above_one(gap), *cheap]


def _minkowski_family(gap: gaps.Gap) -> list[Metric]:
    return [
        gaps.unequal_count(gap),
        gaps.cityblock(gap),
        gaps.extreme_gap(gap, "chebyshev", Fold.LARGEST),
        gaps.extreme_gap(gap, "smallest_gap", Fold.SMALLEST),
        powers.negative(gap),
        powers.below_one(gap, "p_below_one"),
        powers.below_one(gap, "p_0.5", powers.square_root, powers.steepness_at_half),
        *_above_one(gap),
    ]


@dataclass(frozen=True, eq=False)
class Measure:
    """A metric with its run-time values. It hashes by identity, so callers keep and reuse it."""

    metric: Metric
    params: Params = Params()
    preparation: Preparation | None = None


class _Entry(NamedTuple):
    plain: Measure
    weighted: Measure | None


def _entry(metric: Metric, weighting: Weighting | None = None, preparation: Preparation | None = None) -> _Entry:
    with_weights = weighting and Measure(weighting.form(metric), preparation=weighting.preparation)
    return _Entry(Measure(metric, preparation=preparation), with_weights)


_STRETCHED = {
    metric.name: weighted.stretched(metric)
    for metric in (*_above_one(weighted.stretched_gap), gaps.sqeuclidean(weighted.stretched_gap))
}
_GAP_WEIGHTINGS = {
    **dict.fromkeys(_STRETCHED, Weighting(weighted.STRETCHES, lambda metric: _STRETCHED[metric.name])),
    "unequal_count": weighted.IN_A_SUM,
    "cityblock": weighted.IN_CITYBLOCK,
    **dict.fromkeys(("p_below_one", "p_0.5"), weighted.UNDER_A_ROOT),
    "chebyshev": weighted.AS_A_MASK,
}
_OF_GAPS = {
    metric.name: _entry(replace(metric, has_box_bound=True), _GAP_WEIGHTINGS.get(metric.name))
    for metric in (*_minkowski_family(gaps.plain_gap), gaps.sqeuclidean(gaps.plain_gap))
}

# One line here makes a metric public, in every pattern, engine and framework.
_PUBLIC: dict[str, _Entry] = {
    **dict.fromkeys(("euclidean", "l2", "minkowski"), _OF_GAPS["euclidean"]),
    **dict.fromkeys(("cityblock", "l1", "manhattan"), _OF_GAPS["cityblock"]),
    "sqeuclidean": _OF_GAPS["sqeuclidean"],
    "chebyshev": _OF_GAPS["chebyshev"],
    "seuclidean": _entry(_STRETCHED["euclidean"], preparation=weighted.STANDARDISED),
    "mahalanobis": _entry(whitening.MAHALANOBIS, preparation=whitening.WHITENING),
    "dot": _entry(angles.DOT),
    "cosine": _entry(angles.COSINE, centring.IN_A_COSINE),
    "cosine_similarity": _entry(angles.COSINE_SIMILARITY, centring.IN_A_COSINE),
    "correlation": _entry(angles.COSINE, centring.IN_A_CORRELATION, centring.CORRELATION),
    "jensenshannon": _entry(entropy.JENSENSHANNON, preparation=entropy.SHARES),
    "canberra": _entry(ratios.CANBERRA, weighted.IN_A_SUM),
    "braycurtis": _entry(ratios.BRAYCURTIS, weighted.IN_A_RATIO),
    "hamming": _entry(ratios.HAMMING, weighted.IN_A_RATIO),
    "jaccard": _entry(ratios.JACCARD, weighted.IN_A_RATIO),
    "rogerstanimoto": _entry(ratios.ROGERSTANIMOTO, weighted.IN_A_RATIO),
}
PUBLIC_NAMES = tuple(sorted(_PUBLIC))

# What each name means without parameters, and no name at all.
PLAIN: dict[str | None, Measure] = {name: entry.plain for name, entry in _PUBLIC.items()}
PLAIN[None] = PLAIN["euclidean"]

# By their own names, which graphs and kernels go by. The last ones serve only the drop-ins.
METRICS: dict[str, Metric] = {
    metric.name: metric
    for metric in (
        *(measure.metric for entry in (*_OF_GAPS.values(), *_PUBLIC.values()) for measure in entry if measure),
        *(replace(metric, name=f"shifted_{metric.name}") for metric in _minkowski_family(gaps.shifted_gap)),
        gaps.half_sqeuclidean(gaps.plain_gap),
        gaps.floored_cityblock(gaps.plain_gap),
    )
}

_NAME_BY_P = {
    -math.inf: "smallest_gap",
    0.0: "unequal_count",
    1.0: "cityblock",
    2.0: "euclidean",
    math.inf: "chebyshev",
} | {p: f"p_{p}" for p in (0.5, *powers.CHEAP_POWERS)}

# A p beyond these changes no value in float64, and it or its reciprocal would not fit float32.
_SMALLEST_P = 1e-30
_LARGEST_P = 1e30


def nearest_float(number: Any) -> float:
    try:
        return float(number)
    except OverflowError:  # an integer or a fraction beyond every float
        return math.inf if number > 0 else -math.inf


def minkowski(p: Any, shift: float = 0.0) -> Measure:
    """The p-norm of x - y + shift, for any real p."""
    if not isinstance(p, numbers.Real):
        raise TypeError(f"p must be a real number, got {p!r}")
    order = nearest_float(p)
    if order != order:  # `math.isnan` stops torch.compile where p is an argument
        raise ValueError("p must be a real number or an infinity, got nan")
    if abs(order) > _LARGEST_P:
        order = math.copysign(math.inf, order)
    elif 0 < abs(order) < _SMALLEST_P:
        order = math.copysign(_SMALLEST_P, order)
    name = _NAME_BY_P.get(order) or ("negative_p" if order < 0 else "p_below_one" if order < 1 else "p_above_one")
    return Measure(METRICS[f"shifted_{name}" if shift else name], Params(p=order, shift=shift))


def floored(name: str, floor: float) -> Measure:
    """The metric of that name in `METRICS`, with a floor."""
    return Measure(METRICS[name], Params(floor=floor))


def _parameter_names(metric: str) -> tuple[str, ...]:
    preparations = [measure.preparation for measure in _PUBLIC[metric] if measure and measure.preparation]
    return ("p",) * (metric == "minkowski") + tuple([one.parameter.name for one in preparations if one.parameter])


def resolve(metric: str | None, names: tuple[str, ...], p: Any = 2.0) -> Measure:
    """What a user means by `metric` with parameters of these names. An array's values are its preparation's concern."""
    if metric is None:
        metric = "minkowski" if "p" in names else "euclidean"
    if not isinstance(metric, str):
        raise TypeError(f"metric must be one of the names {', '.join(PUBLIC_NAMES)}; got {metric!r}")
    if metric not in PUBLIC_NAMES:
        raise ValueError(f"metric must be one of {', '.join(PUBLIC_NAMES)}; got {metric!r}")
    (measure, with_weights), taken = _PUBLIC[metric], _parameter_names(metric)
    for given in names:
        if given not in taken:
            expected = f"only {' and '.join(taken)}" if taken else "no parameters"
            raise TypeError(f"metric {metric!r} takes {expected}, got the parameter {given}")
    if metric == "minkowski":
        measure = minkowski(p)
        with_weights = _OF_GAPS[measure.metric.name].weighted
        if measure.params.p < 0:
            raise ValueError(f"p must be at least 0 for a distance, got {p!r}")
    if with_weights and "w" in names:
        return Measure(with_weights.metric, measure.params, with_weights.preparation)
    return measure
