"""Operators on every pair of rows."""

from typing import Any

from nearfar.engines.job import Array
from nearfar.frameworks.dispatch import adopt, framework_of
from nearfar.metrics.catalogue import Measure
from nearfar.operators.measures import named_measure
from nearfar.operators.plans import plan_all_pairs


def _against_itself(measure: Measure, x: Any, condensed: bool, dtype: Any) -> Array:
    framework = framework_of(x)
    x = framework.adopt(x, "x")
    widest = framework.widest_float(x)
    plan = plan_all_pairs(framework, measure, x.shape, None, x.dtype, None, condensed, dtype, widest)
    return plan.run(framework, x, None)


def cdist(x: Any, y: Any = None, metric: str | None = None, *, dtype: Any = None, **params: Any) -> Array:
    """The distance or similarity of every row of `x` (..., n, d) to every row of `y` (..., m, d).

    The result is (..., n, m), and batch axes broadcast. Without `y` it is `x` against itself, and
    exactly symmetric. `metric` defaults to Euclidean, or to Minkowski when `p` is given.
    """
    measure = named_measure(metric, params)
    if y is None or y is x:
        return _against_itself(measure, x, False, dtype)
    framework, x, y = adopt(x, y)
    widest = framework.widest_float(x)
    plan = plan_all_pairs(framework, measure, x.shape, y.shape, x.dtype, y.dtype, False, dtype, widest)
    return plan.run(framework, x, y)


def pdist(x: Any, metric: str | None = None, *, dtype: Any = None, **params: Any) -> Array:
    """The entries of `cdist(x)` above its diagonal, row by row: (..., n, d) -> (..., n(n-1)/2)."""
    return _against_itself(named_measure(metric, params), x, True, dtype)
