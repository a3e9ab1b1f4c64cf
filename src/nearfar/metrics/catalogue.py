"""Every metric by its own name, and the way from a user's name and parameters to one of them."""

import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from nearfar.metrics import angles, centring, entropy, gaps, powers, ratios, weighted, whitening
from nearfar.metrics.definition import Fold, Metric, Params
from nearfar.metrics.preparation import Preparation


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


METRICS: dict[str, Metric] = {
    metric.name: metric
    for metric in (
        *(replace(metric, has_box_bound=True) for metric in _minkowski_family(gaps.plain_gap)),
        *(replace(metric, name=f"shifted_{metric.name}") for metric in _minkowski_family(gaps.shifted_gap)),
        replace(gaps.sqeuclidean(gaps.plain_gap), has_box_bound=True),
        gaps.half_sqeuclidean(gaps.plain_gap),
        gaps.floored_cityblock(gaps.plain_gap),
        angles.DOT,
        angles.COSINE,
        angles.COSINE_SIMILARITY,
        ratios.CANBERRA,
        ratios.BRAYCURTIS,
        ratios.HAMMING,
        ratios.JACCARD,
        entropy.JENSENSHANNON,
        whitening.MAHALANOBIS,
    )
}


@dataclass(frozen=True, eq=False)
class Measure:
    """A metric with its run-time values. It hashes by identity, so callers keep and reuse it."""

    metric: Metric
    params: Params = Params()
    preparation: Preparation | None = None


def _weighted(form: Callable[[Metric], Metric], preparation: Preparation, *names: str) -> dict[str, Measure]:
    return {name: Measure(form(METRICS[name]), preparation=preparation) for name in names}


# What `w` makes of each metric. Above p = 1 it stretches the gap, which is what the scales keep in range.
_WEIGHTED: dict[str, Measure] = {
    **{
        metric.name: Measure(weighted.stretched(metric), preparation=weighted.STRETCHES)
        for metric in (*_above_one(weighted.stretched_gap), gaps.sqeuclidean(weighted.stretched_gap))
    },
    **_weighted(weighted.of_a_sum, weighted.TERM_WEIGHTS, "unequal_count", "cityblock", "canberra"),
    **_weighted(weighted.of_a_root, weighted.TERM_WEIGHTS, "p_below_one", "p_0.5"),
    **_weighted(weighted.of_a_ratio, weighted.RELATIVE_WEIGHTS, "braycurtis", "hamming", "jaccard"),
    **{name: Measure(METRICS[name], preparation=centring.WEIGHTED_COSINE) for name in ("cosine", "cosine_similarity")},
    "chebyshev": Measure(METRICS["chebyshev"], preparation=weighted.MASK),
    "correlation": Measure(angles.COSINE, preparation=centring.WEIGHTED_CORRELATION),
}
METRICS |= {measure.metric.name: measure.metric for measure in _WEIGHTED.values()}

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


_BARE_NAMES = (
    *("euclidean", "sqeuclidean", "cityblock", "chebyshev", "cosine", "cosine_similarity", "dot"),
    *("canberra", "braycurtis", "hamming", "jaccard"),
)
_ALIASES = {"l1": "cityblock", "manhattan": "cityblock", "l2": "euclidean"}

# What each name means without parameters, and no name at all.
PLAIN: dict[str | None, Measure] = {
    **{name: Measure(METRICS[name]) for name in _BARE_NAMES},
    "minkowski": minkowski(2.0),
    "correlation": Measure(angles.COSINE, preparation=centring.CORRELATION),
    "jensenshannon": Measure(entropy.JENSENSHANNON, preparation=entropy.SHARES),
    "seuclidean": Measure(METRICS["weighted_euclidean"], preparation=weighted.STANDARDISED),
    "mahalanobis": Measure(whitening.MAHALANOBIS, preparation=whitening.WHITENING),
}
PLAIN |= {alias: PLAIN[name] for alias, name in _ALIASES.items()}
PUBLIC_NAMES = tuple(sorted(map(str, PLAIN)))
PLAIN[None] = PLAIN["euclidean"]


def _parameter_names(metric: str) -> tuple[str, ...]:
    if metric == "minkowski":
        return "p", "w"
    preparation = _WEIGHTED.get(metric, PLAIN[metric]).preparation
    return (preparation.parameter.name,) if preparation and preparation.parameter else ()


def resolve(metric: str | None, names: tuple[str, ...], p: Any = 2.0) -> Measure:
    """What a user means by `metric` with parameters of these names. An array's values are its preparation's concern."""
    if metric is None:
        metric = "minkowski" if "p" in names else "euclidean"
    if not isinstance(metric, str):
        raise TypeError(f"metric must be one of the names {', '.join(PUBLIC_NAMES)}; got {metric!r}")
    if metric not in PUBLIC_NAMES:
        raise ValueError(f"metric must be one of {', '.join(PUBLIC_NAMES)}; got {metric!r}")
    name = _ALIASES.get(metric, metric)
    measure, taken = PLAIN[name], _parameter_names(name)
    for given in names:
        if given not in taken:
            expected = f"only {' and '.join(taken)}" if taken else "no parameters"
            raise TypeError(f"metric {metric!r} takes {expected}, got the parameter {given}")
    if name == "minkowski":
        measure = minkowski(p)
        name = measure.metric.name
        if measure.params.p < 0:
            raise ValueError(f"p must be at least 0 for a distance, got {p!r}")
    if "w" not in names:
        return measure
    return Measure(_WEIGHTED[name].metric, measure.params, _WEIGHTED[name].preparation)
