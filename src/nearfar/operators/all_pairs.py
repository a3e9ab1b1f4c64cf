"""Operators on every pair of rows."""

from typing import Any

from nearfar.engines.job import Array
from nearfar.frameworks.dispatch import adopt, framework_of, led_by
from nearfar.frameworks.replay import replayed
from nearfar.operators.dask import graphs, holds_dask
from nearfar.operators.measures import named_measure
from nearfar.operators.plans import plan_all_pairs
from nearfar.operators.prepared_rows import prepared_sets


def _all_pairs(metric: str | None, params: dict[str, Any], x: Any, y: Any, condensed: bool, dtype: Any) -> Array:
    measure, is_one_set = named_measure(metric, params, x, y), y is None or y is x
    if measure.preparation:
        x = led_by(x, "x", *params.values())
    if is_one_set:
        framework = framework_of(x)
        x = framework.adopt(x, "x")
    else:
        framework, x, y = adopt(x, y)
    if measure.preparation:
        sets = (x,) if y is None else (x, x if is_one_set else y)
        x, y = prepared_sets(framework, measure, params, x, None if is_one_set else y, dtype=dtype, estimated_from=sets)
    y, y_shape, y_dtype = (None, None, None) if is_one_set else (y, y.shape, y.dtype)
    widest = framework.widest_float(x)
    plan = plan_all_pairs(framework, measure, x.shape, y_shape, x.dtype, y_dtype, condensed, dtype, widest)
    return plan.run(framework, x, y)


@replayed
def cdist(x: Any, y: Any = None, metric: str | None = None, *, dtype: Any = None, **params: Any) -> Array:
    """The distance or similarity of every row of `x` (..., n, d) to every row of `y` (..., m, d).

    The result is (..., n, m), and batch axes broadcast. Without `y` it is `x` against itself, and
    exactly symmetric. `metric` defaults to Euclidean, or to Minkowski when `p` is given.
    """
    if holds_dask(x, y):
        return graphs().cdist(x, y, metric, dtype, params)
    return _all_pairs(metric, params, x, y, False, dtype)


@replayed
def pdist(x: Any, metric: str | None = None, *, dtype: Any = None, **params: Any) -> Array:
    """The entries of `cdist(x)` above its diagonal, row by row: (..., n, d) -> (..., n(n-1)/2)."""
    return _all_pairs(metric, params, x, None, True, dtype)
