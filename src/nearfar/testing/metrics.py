"""One row per metric. A row here puts a metric through every generic test."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from nearfar.testing import formulas, prepared_formulas, ratio_formulas
from nearfar.testing.dtypes import Floats
from nearfar.testing.formulas import Formula
from nearfar.testing.records import Keywords


@dataclass(frozen=True)
class MetricRow:
    keywords: Keywords
    formula: Formula
    is_distance: bool = True  # whether equal vectors give 0


def _named(name: str, formula: Formula, is_distance: bool = True) -> tuple[str, MetricRow]:
    return name, MetricRow({"metric": name}, formula, is_distance)


def _minkowski(p: float) -> tuple[str, MetricRow]:
    return f"p{p:g}", MetricRow({"metric": "minkowski", "p": p}, formulas.minkowski(p))


METRICS = dict(
    [
        _named("euclidean", formulas.minkowski(2)),
        _named("sqeuclidean", formulas.sqeuclidean()),
        _named("cityblock", formulas.minkowski(1)),
        _named("chebyshev", formulas.minkowski(math.inf)),
        _named("cosine", formulas.cosine(is_distance=True)),
        _named("cosine_similarity", formulas.cosine(), is_distance=False),
        _named("dot", formulas.dot, is_distance=False),
        _named("correlation", prepared_formulas.angle(is_centred=True)),
        _named("canberra", ratio_formulas.canberra()),
        _named("braycurtis", ratio_formulas.braycurtis()),
        _named("hamming", ratio_formulas.hamming()),
        _named("jaccard", ratio_formulas.jaccard()),
        _named("rogerstanimoto", ratio_formulas.rogerstanimoto()),
        *(_minkowski(p) for p in (0, 0.3, 0.5, 1.5, 2.5, 3, 4, 150)),
    ]
)

NORM_ORDERS = (2, 1, math.inf, 0, 0.3, 0.5, 1.5, 2.5, 3, 4, 150, -0.5, -2, -math.inf)


def _weights(d: int) -> Floats:
    """Over three decades, with a zero among any four."""
    return np.where(np.arange(d) % 4 == 3, 0.0, 10 ** np.random.default_rng(d).uniform(-2, 1, d))


def _inverse_covariance(d: int) -> Floats:
    """Well conditioned, but for its coordinates' units."""
    mixing, units = np.random.default_rng(d).standard_normal((d, 3)), np.sqrt(_weights(d) + 0.01)
    return np.asarray((np.eye(d) + mixing @ mixing.T / max(d, 1)) * units * units[:, None])


_ARRAYS: dict[str, Callable[[int], Floats]] = {
    "w": _weights,
    "V": lambda d: _weights(d) + 0.01,
    "VI": _inverse_covariance,
}


@dataclass(frozen=True)
class FittedRow:
    """A metric whose call must be fitted to the data: it takes an array that depends on d, or only some rows."""

    keywords: Keywords
    formula: Callable[..., Formula]  # of that array and any p
    array: str | None = "w"
    domain: Callable[[Floats], Floats] = np.asarray  # takes any rows to ones that it is defined on

    def keywords_for(self, d: int) -> dict[str, Any]:
        return {**self.keywords, **({self.array: _ARRAYS[self.array](d)} if self.array else {})}


def _weighted(name: str, formula: Callable[..., Formula], **fixed: Any) -> tuple[str, FittedRow]:
    return f"weighted_{name}", FittedRow({"metric": name}, partial(formula, **fixed))


FITTED_METRICS = dict(
    [
        (
            "jensenshannon",
            FittedRow({"metric": "jensenshannon"}, lambda: prepared_formulas.jensenshannon, None, np.abs),
        ),
        ("seuclidean", FittedRow({"metric": "seuclidean"}, prepared_formulas.seuclidean, "V")),
        ("mahalanobis", FittedRow({"metric": "mahalanobis"}, prepared_formulas.mahalanobis, "VI")),
        _weighted("euclidean", prepared_formulas.minkowski, p=2),
        _weighted("sqeuclidean", prepared_formulas.sqeuclidean),
        _weighted("cityblock", prepared_formulas.minkowski, p=1),
        _weighted("chebyshev", prepared_formulas.minkowski, p=math.inf),
        _weighted("cosine", prepared_formulas.angle),
        _weighted("cosine_similarity", prepared_formulas.angle, is_distance=False),
        _weighted("correlation", prepared_formulas.angle, is_centred=True),
        _weighted("canberra", ratio_formulas.canberra),
        _weighted("braycurtis", ratio_formulas.braycurtis),
        _weighted("hamming", ratio_formulas.hamming),
        _weighted("jaccard", ratio_formulas.jaccard),
        _weighted("rogerstanimoto", ratio_formulas.rogerstanimoto),
        *(
            (f"weighted_p{p:g}", FittedRow({"metric": "minkowski", "p": p}, prepared_formulas.minkowski))
            for p in (0, 0.3, 150)
        ),
    ]
)


def formula_for(metric: str | None = None, p: Any = None, **arrays: Any) -> Formula:
    arrays = {name: np.asarray(array, np.float64) for name, array in arrays.items() if array is not None}
    if metric in (None, "minkowski"):
        return (prepared_formulas if arrays else formulas).minkowski(p=2 if p is None else p, **arrays)  # type: ignore[no-any-return]
    fitted = FITTED_METRICS.get(f"weighted_{metric}" if "w" in arrays else metric)
    return fitted.formula(**arrays) if fitted else METRICS[metric].formula
