"""Every metric by its own name, and the way from a user's name and parameters to one of them."""

import math
import numbers
from dataclasses import dataclass, replace
from typing import Any

from nearfar.metrics import angles, gaps, powers
from nearfar.metrics.definition import Fold, Metric, Params


def _minkowski_family(gap: gaps.Gap) -> list[Metric]:
    return [
        gaps.unequal_count(gap),
        gaps.cityblock(gap),
        gaps.euclidean(gap),
        gaps.extreme_gap(gap, "chebyshev", Fold.LARGEST),
        gaps.extreme_gap(gap, "smallest_gap", Fold.SMALLEST),
        powers.negative(gap),
        powers.below_one(gap, "p_below_one"),
        powers.below_one(gap, "p_0.5", powers.square_root),
        powers.any_above_one(gap),
        *(powers.above_one(gap, f"p_{p}", *pair) for p, pair in powers.CHEAP_POWERS.items()),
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
    )
}


@dataclass(frozen=True, eq=False)
class Measure:
    """A metric with its run-time values. It hashes by identity, so callers keep and reuse it."""

    metric: Metric
    params: Params = Params()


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


_PLAIN_NAMES = ("euclidean", "sqeuclidean", "cityblock", "chebyshev", "cosine", "cosine_similarity", "dot")
_ALIASES = {"l1": "cityblock", "manhattan": "cityblock", "l2": "euclidean"}
PUBLIC_NAMES = tuple(sorted([*_PLAIN_NAMES, *_ALIASES, "minkowski"]))

# What each name that takes no parameters means, and no name at all.
PLAIN: dict[str | None, Measure] = {name: Measure(METRICS[name]) for name in _PLAIN_NAMES}
PLAIN |= {alias: PLAIN[name] for alias, name in _ALIASES.items()} | {None: PLAIN["euclidean"]}


def resolve(metric: str | None, /, **params: Any) -> Measure:
    """What a user means by `metric` and its keyword parameters."""
    if metric is None:
        metric = "minkowski" if "p" in params else "euclidean"
    if not isinstance(metric, str):
        raise TypeError(f"metric must be one of the names {', '.join(PUBLIC_NAMES)}; got {metric!r}")
    if metric not in PUBLIC_NAMES:
        raise ValueError(f"metric must be one of {', '.join(PUBLIC_NAMES)}; got {metric!r}")
    taken = ("p",) if metric == "minkowski" else ()
    for name in params:
        if name not in taken:
            expected = f"only {', '.join(taken)}" if taken else "no parameters"
            raise TypeError(f"metric {metric!r} takes {expected}, got {name}={params[name]!r}")
    if metric != "minkowski":
        return PLAIN[metric]
    measure = minkowski(params.get("p", 2.0))
    if measure.params.p < 0:
        raise ValueError(f"p must be at least 0 for a distance, got {params['p']!r}")
    return measure
