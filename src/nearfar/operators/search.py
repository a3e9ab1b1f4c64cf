"""Exact neighbour search, and the Chamfer distance that stands on it."""

import math
from typing import Any

from nearfar.engines.job import Array
from nearfar.frameworks.dispatch import Framework, adopt, framework_of, is_compiling, led_by
from nearfar.metrics.catalogue import PLAIN, Measure
from nearfar.operators.dask import graphs, holds_dask
from nearfar.operators.measures import named_measure
from nearfar.operators.overflow import quick_or_safe
from nearfar.operators.paired import apply_paired
from nearfar.operators.plans import aligned, check_sets
from nearfar.operators.prepared_rows import prepared_sets
from nearfar.operators.search_blocks import BlockedSearch, DifferentiableBlocks, Sides, is_streamed
from nearfar.operators.search_calls import Matches, Neighbours, SearchCall, WholeSearch, adopt_lengths, for_reuse
from nearfar.operators.search_plans import (
    check_distance,
    check_second_lengths,
    neighbour_count,
    plan_search,
    radius_limits,
)
from nearfar.operators.search_shortcut import Shortcut, shortcut

# 1.2 GB of float32 results: far more than a sensible radius gives, and less than most machines hold.
MAX_MATCHES = 100_000_000
# A distance may be this many times its mean, so sets with a large coordinate are shrunk until it fits too.
_MOST_POINTS, _LARGE_COORDINATE = 2.0**32, 2.0**32


def adopt_sides(queries: Any, corpus: Any, names: tuple[str, str]) -> tuple[Framework, Array, Array]:
    framework, queries, corpus = adopt(queries, corpus, names)
    if framework.device(queries) != framework.device(corpus):
        raise ValueError(f"{names[0]} and {names[1]} must be on one device, got {queries.device} and {corpus.device}")
    return framework, queries, corpus


def _adopted(given: Sides, is_unread: tuple[bool, bool] = (False, False)) -> tuple[Framework, Sides]:
    """Adopting may copy, so a side that is to stay unread is checked by way of an empty slice."""
    queries, corpus, query_lengths, corpus_lengths = given
    check_second_lengths(corpus, corpus_lengths)
    queries, corpus = queries[..., :0] if is_unread[0] else queries, corpus[..., :0] if is_unread[1] else corpus
    if corpus is None:
        framework = framework_of(queries)
        queries = framework.adopt(queries, "queries")
    else:
        framework, queries, corpus = adopt_sides(queries, corpus, ("queries", "corpus"))
    queries, corpus = given.queries if is_unread[0] else queries, given.corpus if is_unread[1] else corpus
    if query_lengths is not None or corpus_lengths is not None:
        check_sets(queries.shape, None if corpus is None else corpus.shape, ("queries", "corpus"))
        query_lengths = adopt_lengths(framework, query_lengths, "query_lengths", queries)
        corpus_lengths = adopt_lengths(framework, corpus_lengths, "corpus_lengths", corpus)
    return framework, Sides(queries, corpus, query_lengths, corpus_lengths)


def _whole_call(framework: Framework, measure: Measure, params: dict[str, Any], sides: Sides) -> WholeSearch:
    queries, corpus = prepared_sets(framework, measure, params, sides.queries, sides.corpus, ("queries", "corpus"))
    return WholeSearch(framework, measure, queries, corpus, sides.query_lengths, sides.corpus_lengths)


def _call(
    metric: str | None, params: dict[str, Any], given: Sides, progress: bool
) -> Shortcut | WholeSearch | BlockedSearch | DifferentiableBlocks:
    measure = named_measure(metric, params, given.queries, given.corpus)
    is_plain = not (progress or measure.preparation) and given.query_lengths is given.corpus_lengths is None
    if is_plain and (short := shortcut(measure, given.queries, given.corpus)):
        return short
    if params:
        given = given._replace(queries=led_by(given.queries, "queries", *params.values()))
    is_unread = is_streamed(given.queries, measure), is_streamed(given.corpus, measure)
    if (progress or any(is_unread)) and not is_compiling():
        arrays = *given, *params.values()
        if all(framework_of(one).is_concrete(one) for one in arrays):
            framework, sides = _adopted(given, is_unread)
            if any(getattr(one, "requires_grad", False) for one in arrays):
                return DifferentiableBlocks(_whole_call(framework, measure, params, sides).call(), progress)
            return BlockedSearch(framework, measure, params, sides, progress)
    framework, sides = _adopted(given)
    return _whole_call(framework, measure, params, sides)


def knn(
    queries: Any,
    corpus: Any = None,
    metric: str | None = None,
    *,
    k: int,
    query_lengths: Any = None,
    corpus_lengths: Any = None,
    progress: bool = False,
    **params: Any,
) -> Neighbours:
    """The `k` rows of `corpus` (..., m, d) that are nearest to each of `queries` (..., n, d), exactly.

    Returns `(values, indices)`, each (..., n, k): nearest first, ties to the lowest index, NaN last.
    For a similarity, nearest means largest. Without `corpus`, the queries are searched for each
    other, and none finds itself. Lengths give the rows of each batch item that are not padding.
    A missing neighbour is index -1 with the worst value. The values are differentiable.
    Memory-mapped rows are read a block at a time. `progress` shows a tqdm bar, and changes no bit.
    Dask arrays give lazy results.
    """
    if holds_dask(queries, corpus):
        lengths = {"query_lengths": query_lengths, "corpus_lengths": corpus_lengths}
        lazy: Neighbours = graphs().knn(queries, corpus, metric, k, lengths, progress, params)
        return lazy
    sides = Sides(queries, corpus, query_lengths, corpus_lengths)
    return _call(metric, params, sides, progress).knn(neighbour_count(k))


def radius(
    queries: Any,
    corpus: Any = None,
    metric: str | None = None,
    *,
    r: float,
    max_matches: int = MAX_MATCHES,
    query_lengths: Any = None,
    corpus_lengths: Any = None,
    progress: bool = False,
    **params: Any,
) -> Matches:
    """Every row of `corpus` at a distance of at most `r` from each query, or a similarity of at least `r`.

    Returns `(values, indices, offsets)` as CSR rows, one for each query with batch axes flattened,
    each in the order of `knn`. More than `max_matches` in all raises `ValueError`. The other
    arguments are those of `knn`.
    """
    sides = Sides(queries, corpus, query_lengths, corpus_lengths)
    return _call(metric, params, sides, progress).radius(radius_limits(r, max_matches))


def _mean_nearest(framework: Framework, measure: Measure, x: Array, y: Array, *lengths: Array | None) -> Array:
    xp, is_whole = framework.xp, lengths[0] is None and lengths[1] is None
    call = (shortcut(measure, x, y) if is_whole else None) or SearchCall(framework, measure, x, y, *lengths)
    values, indices = call.knn(1)
    values = values.reshape(values.shape[:-1])  # indexing would cost the backward pass a fill and a copy
    if is_whole:
        weights = xp.ones(x.shape[-2], dtype=values.dtype, device=framework.device(values)) / x.shape[-2]
    else:
        # An item with an empty set has no neighbours, so its count makes every weight NaN.
        is_found = indices[..., 0] >= 0
        counts = framework.astype(is_found.sum(-1)[..., None], framework.type_name(values.dtype))
        values = xp.where(is_found, values, 0.0)
        weights = xp.broadcast_to(1.0 / xp.where(counts > 0, counts, math.nan), values.shape)
    # A dot product is accurate at any length, and stays in range wherever the mean does.
    return apply_paired(PLAIN["dot"], values, weights, -1, False, None)


def _have_large_coordinates(x: Array, y: Array) -> Array:
    """For each batch item, but as one along an axis that broadcasts, so that scaling by it repeats no set."""
    is_large = (abs(x) > _LARGE_COORDINATE).any(-1).any(-1) | (abs(y) > _LARGE_COORDINATE).any(-1).any(-1)
    for axis, lengths in enumerate(zip(*aligned(tuple(x.shape[:-2]), tuple(y.shape[:-2])), strict=True)):
        if lengths[0] != lengths[1]:
            is_large = is_large.any(axis=axis, keepdims=True)
    return is_large


def chamfer(
    x: Any, y: Any, metric: str | None = "sqeuclidean", *, x_lengths: Any = None, y_lengths: Any = None, **params: Any
) -> Array:
    """The mean distance from a point of `x` (..., n, d) to its nearest in `y` (..., m, d), plus the same from `y`.

    The result has the batch shape, and is NaN where a set is empty. Lengths give the rows of each
    batch item that are not padding. `metric` must be a distance.
    """
    measure, names = named_measure(metric, params, x, y), ("x", "y")
    check_distance(measure)
    framework, x, y = adopt_sides(led_by(x, "x", *params.values()), y, names)
    # Planned here so that a refusal names this function's arguments.
    forms = (x.shape, y.shape), (x.dtype, y.dtype)
    search = plan_search(framework, measure, *forms, framework.widest_float(x), True, names).search
    x_lengths = adopt_lengths(framework, x_lengths, "x_lengths", x)
    y_lengths = adopt_lengths(framework, y_lengths, "y_lengths", y)
    if measure.preparation:  # its parameters are arrays, which no program can be keyed on
        return _chamfer(framework, measure, search.working_type, params, x, y, x_lengths, y_lengths)
    return framework.as_one(_chamfer, framework, measure, search.working_type)({}, x, y, x_lengths, y_lengths)


def _chamfer(
    framework: Framework, measure: Measure, working_type: str, params: dict[str, Any], *arrays: Array
) -> Array:
    (x, y, x_lengths, y_lengths), names = arrays, ("x", "y")
    x, y = for_reuse(framework, x, y, names), for_reuse(framework, y, x, names)

    def both_ways(x: Array, y: Array) -> Array:
        x, y = prepared_sets(framework, measure, params, x, y, names)
        there = _mean_nearest(framework, measure, x, y, x_lengths, y_lengths)
        back = _mean_nearest(framework, measure, y, x, y_lengths, x_lengths)
        return there + back + math.nan if x.shape[-2] == 0 or y.shape[-2] == 0 else there + back

    def shrunk() -> Array:
        sides = [framework.astype(side, working_type) for side in (x, y)]
        is_large = _have_large_coordinates(*sides)
        one = framework.xp.ones_like(is_large, dtype=sides[0].dtype)
        factor = framework.xp.where(is_large, _MOST_POINTS ** (-1 / degree), one)
        return both_ways(*(side * factor[..., None, None] for side in sides)) / factor**degree

    degree = measure.metric.degree
    total = quick_or_safe(framework, lambda: both_ways(x, y), shrunk, x, y) if degree else both_ways(x, y)
    return framework.contiguous(total)  # NumPy's sum of 0-d arrays is a scalar
