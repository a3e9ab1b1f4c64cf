"""The schemas of the searches. Their flops are the direct formula's on every pair, which screens mostly spare."""

import math
from typing import Any

import numpy as np

from nearfar.engines.job import Job
from nearfar.metrics.catalogue import Measure
from nearfar.operators.measures import named_measure
from nearfar.operators.schema import Description, Operand, described
from nearfar.operators.schema_flops import forward_flops
from nearfar.operators.search import chamfer, knn, radius
from nearfar.operators.search_plans import (
    SearchPlan,
    check_distance,
    check_lengths_shape,
    check_second_lengths,
    neighbour_count,
    plan_search,
    radius_limits,
)

_SEARCHED = ("queries", "corpus")


def _planned(
    measure: Measure, x: Operand, y: Operand | None, names: tuple[str, str], lengths: dict[str, Any]
) -> tuple[SearchPlan, int]:
    """The plan and its flops. Of the lengths, in the order of their sides, only the shapes are read."""
    sides = (x.shape, y and y.shape), (x.dtype, y and y.dtype)
    plan = plan_search(x.framework, measure, *sides, x.widest, True, names)
    for (name, given), rows in zip(lengths.items(), (x, y or x), strict=True):
        if given is not None:
            check_lengths_shape(given.shape if hasattr(given, "shape") else np.shape(given), rows.shape, name)
    search, (batch, m, d), n = plan.search, plan.corpus, plan.queries[1]
    types = search.query_type, search.corpus_type, search.working_type
    job = Job("all_pairs", search.metric, search.params, (batch, n, d), plan.corpus, *types, (batch, n, m))
    return plan, forward_flops(job)


def _searched(queries: Operand, corpus: Operand | None, metric: Any, params: Any, **lengths: Any) -> Any:
    check_second_lengths(corpus, lengths["corpus_lengths"])
    return _planned(named_measure(metric, params), queries, corpus, _SEARCHED, lengths)


def _knn(queries: Operand, k: int, progress: bool, **arguments: Any) -> Description:
    plan, flops = _searched(queries, **arguments)
    shape = (*plan.batch, plan.n, neighbour_count(k))
    return Description((queries.result(shape, plan.search.working_type), queries.result(shape, "int64")), flops)


def _radius(queries: Operand, r: float, max_matches: int, progress: bool, **arguments: Any) -> Description:
    plan, flops = _searched(queries, **arguments)
    radius_limits(r, max_matches)
    unknown: Any = (None,)
    offsets = queries.result((math.prod(plan.batch) * plan.n + 1,), "int64")
    matches = queries.result(unknown, plan.search.working_type), queries.result(unknown, "int64")
    return Description((*matches, offsets), flops)


def _chamfer(x: Operand, y: Operand, metric: Any, params: Any, **lengths: Any) -> Description:
    measure = named_measure(metric, params)
    check_distance(measure)
    plan, flops = _planned(measure, x, y, ("x", "y"), lengths)
    return Description((x.result(plan.batch, plan.search.working_type),), flops)


described(_knn, _SEARCHED, ("values", "indices"))(knn)
described(_radius, _SEARCHED, ("values", "indices", "offsets"))(radius)
described(_chamfer)(chamfer)
