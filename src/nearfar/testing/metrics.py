"""One row per metric. A row here puts a metric through every generic test."""

import math
from dataclasses import dataclass
from typing import Any

from nearfar.testing import formulas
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
        *(_minkowski(p) for p in (0, 0.3, 0.5, 1.5, 2.5, 3, 4, 150)),
    ]
)

NORM_ORDERS = (2, 1, math.inf, 0, 0.3, 0.5, 1.5, 2.5, 3, 4, 150, -0.5, -2, -math.inf)


def formula_for(metric: str | None = None, p: Any = None) -> Formula:
    if metric in (None, "minkowski"):
        return formulas.minkowski(2 if p is None else p)
    return METRICS[metric].formula
