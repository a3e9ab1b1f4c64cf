"""Exact neighbour search on the CPU: `engines.search.Searcher` for NumPy arrays."""

from typing import Any

import numpy as np

from nearfar.engines import refusals
from nearfar.engines.cpu import threads
from nearfar.engines.cpu.all_pairs import matrices, outer_strides
from nearfar.engines.cpu.kernel import compiled, encode_plan, scratch_array
from nearfar.engines.cpu.matrices import FULL, Sizes
from nearfar.engines.cpu.results import Into, result_array
from nearfar.engines.cpu.search import order, plans
from nearfar.engines.cpu.search.corpora import Prepared
from nearfar.engines.cpu.shares import ceiling
from nearfar.engines.job import Array
from nearfar.engines.search import Search, TooManyMatches
from nearfar.metrics.definition import Params

# Room for matches at the first try. Only the pages that are written take up memory.
_FIRST_CAPACITY = 1 << 23
# The matches that a query is taken to have, in choosing a method.
_USUAL_MATCHES = 8
# Cycles to sort one entry, and the entries that one task sorts.
_SORTING_CYCLES, _TASK_ENTRIES = 100, 4096


def _sizes(queries: Array, corpus: Array) -> Sizes:
    batches, n, d = queries.shape
    return Sizes(batches, n, corpus.shape[1], d, FULL, *outer_strides(queries.strides), *outer_strides(corpus.strides))


def prepare(search: Search, corpus: Array) -> Prepared | None:
    corpus = matrices(corpus)
    sizes = _sizes(corpus, corpus)
    make = plans.preparation(search, sizes.m, sizes.d)
    return make(search, corpus, sizes, np.full(sizes.batches, sizes.m)) if make and sizes.batches else None


class _Run:
    """One search, planned. There is at least one query."""

    def __init__(
        self, search: Search, arrays: tuple[Array, Array], lengths: tuple[Array, Array], k: int | None, prepared: Any
    ) -> None:
        self.search, self.arrays = search, [matrices(array) for array in arrays]
        self.sizes = sizes = _sizes(*self.arrays)
        self.lengths = np.empty((sizes.batches, 2), np.int64)
        for side, (given, most) in enumerate(zip(lengths, (sizes.n, sizes.m), strict=True)):
            self.lengths[:, side] = most if given is None else np.clip(given, 0, most)
        method = plans.choose(
            search, sizes.n, sizes.m, sizes.d, min(k or _USUAL_MATCHES, max(sizes.m, 1)), prepared is not None
        )
        self.prepared = Prepared(None, ())
        if method.prepare:
            self.prepared = prepared or method.prepare(search, self.arrays[1], sizes, self.lengths[:, 1])
        self.plan = plans.plan(
            search, method, sizes, k or 1, threads.team_size(sizes.batches * sizes.n * method.cycles)
        )
        types = search.working_type, search.query_type, search.corpus_type
        self.kernel = compiled(method.kernel, search.metric, *types, k is None)

    def __call__(self, *results: Array, r: float = 0.0, **limits: int) -> int:
        """Returns the number of matches."""
        plan = self.plan
        work = plan.work._replace(**limits) if limits else plan.work
        fields = (*self.sizes, *work, *plan.scratch, *self.prepared.fields)
        encoded = encode_plan(plan.tasks, self.search.params, fields, self.lengths, guard=r)
        arrays = *self.arrays, self.prepared.buffer, *results, scratch_array(plan.team_size, plan.scratch.size)
        return int(threads.run(self.kernel, plan.team_size, 1, encoded, *arrays)[0])


def _sort_rows(search: Search, values: Array, indices: Array, offsets: Array, wanted: int, *loose: Array) -> None:
    """Put any loose entries (values, indices, rows) in their rows, and the start of each row in order."""
    count = len(offsets) - 1
    task_rows = ceiling(_TASK_ENTRIES * count, max(values.size, 1))
    plan = encode_plan(
        ceiling(count, task_rows), Params(), order.Rows(count, task_rows, wanted, values.size if loose else 0)
    )
    kernel = compiled(order.sort_rows, search.working_type, search.metric.is_similarity)
    others = (*loose, offsets.copy()) if loose else [None] * 4
    threads.run(kernel, threads.team_size(values.size * _SORTING_CYCLES), 1, plan, values, indices, offsets, *others)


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
    batches, n, _ = queries.shape
    refusals.check_neighbours(search, batches * n, k)
    run = _Run(search, (queries, corpus), (query_lengths, corpus_lengths), k, prepared) if batches * n else None
    width = k * (run.plan.work.slices if run else 1)
    values = result_array(into, 0, (batches, n, width), search.working_type)
    indices = result_array(into, 1, values.shape, np.int64)
    if run:
        run(values, indices, None)
    if width == k:
        return values, indices
    _sort_rows(search, values, indices, np.arange(0, values.size + 1, width), k)
    return values[..., :k].copy(), indices[..., :k].copy()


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
    rows, types = queries.shape[0] * queries.shape[1], (search.working_type, "int64", "int64")
    offsets, pairs = np.zeros(rows + 1, np.int64), rows * corpus.shape[1]
    with np.errstate(over="ignore"):
        r = float(np.array(r, search.working_type)) + 0.0
    if not pairs or (r < 0 and not search.metric.is_similarity):
        return np.empty(0, types[0]), np.empty(0, types[1]), offsets
    run, most = (
        _Run(search, (queries, corpus), (query_lengths, corpus_lengths), None, prepared),
        min(max_matches, pairs),
    )
    counted = max(refusals.most_counted_matches(search, most), min(most, _FIRST_CAPACITY))
    capacity, count = -1, min(most, _FIRST_CAPACITY)
    while count > capacity:
        capacity = count
        loose = [np.empty(capacity, kind) for kind in types]
        count = run(*loose, r=r, match_capacity=capacity, max_matches=counted)
        if count > most:
            raise TooManyMatches(count)
        if count > capacity:
            refusals.check_matches(search, count)
            counted = most  # memory has come free, if the count was cut short
    values, indices = np.empty(count, types[0]), np.empty(count, types[1])
    np.cumsum(np.bincount(loose[2][:count], minlength=rows), out=offsets[1:])
    _sort_rows(search, values, indices, offsets, count, *loose)
    return values, indices, offsets
