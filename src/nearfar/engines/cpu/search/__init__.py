"""Exact neighbour search on the CPU: `engines.search.Searcher` for NumPy arrays."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from nearfar.engines import refusals
from nearfar.engines.cpu import host, threads
from nearfar.engines.cpu.all_pairs import matrices, outer_strides
from nearfar.engines.cpu.kernel import compiled, encode_plan, scratch_array
from nearfar.engines.cpu.matrices import FULL, Sizes
from nearfar.engines.cpu.results import Into, result_array
from nearfar.engines.cpu.search import order, plans
from nearfar.engines.cpu.search.corpora import Prepared
from nearfar.engines.cpu.shares import ceiling
from nearfar.engines.job import Array, Shape
from nearfar.engines.search import Search, TooManyMatches
from nearfar.metrics.definition import Params

# Room for matches at the first try. Only the pages that are written take up memory.
_FIRST_CAPACITY = 1 << 23
# The matches that a query is taken to have, in choosing a method.
_USUAL_MATCHES = 8
# Cycles to sort one entry, and the entries that one task sorts.
_SORTING_CYCLES, _TASK_ENTRIES = 50, 4096
_UNPREPARED = Prepared(None, ())


def _sizes(queries: Array, corpus: Array) -> Sizes:
    batches, n, d = queries.shape
    return Sizes(batches, n, corpus.shape[1], d, FULL, *outer_strides(queries.strides), *outer_strides(corpus.strides))


def prepare(search: Search, corpus: Array) -> Prepared | None:
    corpus = matrices(corpus)
    sizes = _sizes(corpus, corpus)
    make = plans.preparation(search, sizes.m, sizes.d)
    return make(search, corpus, sizes, np.full(sizes.batches, sizes.m)) if make and sizes.batches else None


class _Encoded(NamedTuple):
    kernel: Callable[..., None]
    plan: Array  # with one pair of lengths for all items, or ready for a pair for each
    team_size: int
    scratch_bytes: int
    slices: int


@lru_cache(maxsize=1024)
def _encoded(search: Search, sizes: Sizes, k: int | None, team_size: int, method: plans.Method, *rest: Any) -> _Encoded:
    prepared_fields, has_lengths, r, capacity, most = rest
    plan = plans.plan(search, method, sizes, k or 1, team_size)
    work = plan.work._replace(match_capacity=capacity, max_matches=most, lengths_pitch=2 * has_lengths)
    fields = *sizes, *work, *plan.scratch, *prepared_fields, *(() if has_lengths else (sizes.n, sizes.m))
    types = search.working_type, search.query_type, search.corpus_type
    kernel = compiled(method.kernel, search.metric, *types, k is None)
    encoded = encode_plan(plan.tasks, search.params, fields, guard=r)
    return _Encoded(kernel, encoded, plan.team_size, plan.scratch.size, work.slices)


def _lengths_table(sizes: Sizes, lengths: tuple[Array, Array]) -> Array:
    table = np.empty((sizes.batches, 2), np.int64)
    for side, (given, most) in enumerate(zip(lengths, (sizes.n, sizes.m), strict=True)):
        table[:, side] = most if given is None else np.clip(given, 0, most)
    return table


@lru_cache(maxsize=1024)
def _sorting_plan(count: int, entries: int, wanted: int, loose: int) -> Array:
    task_rows = ceiling(_TASK_ENTRIES * count, max(entries, 1))
    return encode_plan(ceiling(count, task_rows), Params(), order.Rows(count, task_rows, wanted, loose))


def _sort_rows(search: Search, values: Array, indices: Array, offsets: Array, wanted: int, *loose: Array) -> None:
    """Put any loose entries (values, indices, rows) in their rows, and the start of each row in order."""
    plan = _sorting_plan(len(offsets) - 1, values.size, wanted, values.size if loose else 0)
    kernel = compiled(order.sort_rows, search.working_type, search.metric.is_similarity)
    team_size = threads.team_size(values.size * _SORTING_CYCLES)
    threads.run(kernel, team_size, 1, plan, values, indices, offsets, *(loose or [None] * 3), None)


@lru_cache(maxsize=1024)
def _rounded(r: float, working_type: str) -> float:
    with np.errstate(over="ignore"):
        return float(np.array(r, working_type)) + 0.0


class Launch:
    """All that follows from a search and the sizes of its `matrices`, for which addresses may stand."""

    def __init__(self, search: Search, sizes: Sizes, lengths: Array = None, prepared: Prepared | None = None) -> None:
        self.search, self.sizes, self.lengths, self.prepared = search, sizes, lengths, prepared
        self.query_count, self.dtype = sizes.batches * sizes.n, np.dtype(search.working_type)

    def _start(self, corpus: Array, k: int | None) -> tuple[plans.Method, int, Prepared]:
        """How to search, on how many threads, and in what."""
        search, sizes, prepared = self.search, self.sizes, self.prepared
        kept = min(k or _USUAL_MATCHES, max(sizes.m, 1))
        method = plans.choose(search, sizes.n, sizes.m, sizes.d, kept, prepared is not None)
        if not method.prepare:
            prepared = _UNPREPARED
        elif prepared is None:
            lengths = np.full(sizes.batches, sizes.m) if self.lengths is None else self.lengths[:, 1]
            prepared = method.prepare(search, corpus, sizes, lengths)
        return method, threads.team_size(self.query_count * method.cycles), prepared

    def _run(self, encoded: _Encoded, *arrays: Array) -> Array:
        """Returns the kernel's counters."""
        plan = encoded.plan if self.lengths is None else np.concatenate([encoded.plan, self.lengths.ravel()])
        scratch = scratch_array(encoded.team_size, encoded.scratch_bytes)
        return threads.run(encoded.kernel, encoded.team_size, 1, plan, *arrays, scratch)

    def knn(self, queries: Array, corpus: Array, k: int, shape: Shape, into: Into = ()) -> tuple[Array, Array]:
        """The results have this shape, and an axis for the neighbours."""
        search = self.search
        refusals.check_neighbours(search, self.query_count, k, into=into)
        if not self.query_count:
            return np.empty((*shape, k), self.dtype), np.empty((*shape, k), np.int64)
        method, team_size, prepared = self._start(corpus, k)
        encoded = _encoded(
            search, self.sizes, k, team_size, method, prepared.fields, self.lengths is not None, 0.0, 0, 0
        )
        width = k * encoded.slices
        values = result_array(into, 0, (*shape, width), self.dtype)
        indices = result_array(into, 1, values.shape, np.int64)
        self._run(encoded, queries, corpus, prepared.buffer, values, indices, None)
        if width == k:
            return values, indices
        _sort_rows(search, values, indices, np.arange(0, values.size + 1, width), k)
        return values[..., :k].copy(), indices[..., :k].copy()

    def radius(self, queries: Array, corpus: Array, r: float, max_matches: int) -> tuple[Array, Array, Array]:
        search, r = self.search, _rounded(r, self.search.working_type)
        offsets, pairs = np.zeros(self.query_count + 1, np.int64), self.query_count * self.sizes.m
        if not pairs or (r < 0 and not search.metric.is_similarity):
            return np.empty(0, self.dtype), np.empty(0, np.int64), offsets
        (method, team_size, prepared), most = self._start(corpus, None), min(max_matches, pairs)
        form = search, self.sizes, None, team_size, method, prepared.fields, self.lengths is not None, r
        counted = max(refusals.most_counted_matches(search, most), min(most, _FIRST_CAPACITY))
        capacity, count = -1, min(most, _FIRST_CAPACITY)
        while count > capacity:
            capacity = count
            loose = np.empty(capacity, self.dtype), np.empty(capacity, np.int64), np.empty(capacity, np.int64)
            count = int(self._run(_encoded(*form, capacity, counted), queries, corpus, prepared.buffer, *loose)[0])
            if count > most:
                raise TooManyMatches(count)
            if count > capacity:
                refusals.check_matches(search, count)
                counted = most  # memory has come free, if the count was cut short
        values, indices = np.empty(count, self.dtype), np.empty(count, np.int64)
        _sort_rows(search, values, indices, offsets, count, *loose)
        return values, indices, offsets


def by_address(search: Search, queries: Shape, corpus: Shape) -> Launch:
    """For C-contiguous arrays of these shapes, with no lengths. All items may share queries that have a batch of 1."""
    (count, n, d), (batches, m, _) = queries, corpus
    x_stride, y_stride = (d * host.ITEM_BYTES[name] for name in (search.query_type, search.corpus_type))
    return Launch(search, Sizes(batches, n, m, d, FULL, (count > 1) * n * x_stride, x_stride, m * y_stride, y_stride))


def _launch(search: Search, queries: Array, corpus: Array, lengths: tuple[Array, Array], prepared: Any) -> Launch:
    sizes, has_lengths = _sizes(queries, corpus), lengths[0] is not None or lengths[1] is not None
    return Launch(search, sizes, _lengths_table(sizes, lengths) if has_lengths else None, prepared)


def knn(
    search: Search,
    queries: Array,
    corpus: Array,
    query_lengths: Array | None,
    corpus_lengths: Array | None,
    k: int,
    prepared: Any = None,
    into: Into = (),
) -> tuple[Array, Array]:
    queries, corpus = matrices(queries), matrices(corpus)
    launch = _launch(search, queries, corpus, (query_lengths, corpus_lengths), prepared)
    return launch.knn(queries, corpus, k, queries.shape[:2], into)


def radius(
    search: Search,
    queries: Array,
    corpus: Array,
    query_lengths: Array | None,
    corpus_lengths: Array | None,
    r: float,
    max_matches: int,
    prepared: Any = None,
) -> tuple[Array, Array, Array]:
    queries, corpus = matrices(queries), matrices(corpus)
    launch = _launch(search, queries, corpus, (query_lengths, corpus_lengths), prepared)
    return launch.radius(queries, corpus, r, max_matches)
