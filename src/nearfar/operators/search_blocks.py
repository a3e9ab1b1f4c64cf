"""A search made of smaller ones, so that its working memory is bounded or its progress can be shown.

The corpus is the outer loop, so each part of a file is read and prepared once, and stays in the
page cache while every query meets it.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from nearfar.engines import refusals
from nearfar.engines.job import Array, Shape
from nearfar.frameworks.dispatch import Framework, framework_of, is_compiling
from nearfar.frameworks.searching import Preparations
from nearfar.metrics.catalogue import Measure
from nearfar.operators.prepared_rows import preparer
from nearfar.operators.search_calls import Matches, Neighbours, SearchCall, WholeSearch, too_many_matches
from nearfar.operators.search_merges import Block, LooseMatches, Merger, lengths_within
from nearfar.operators.search_plans import plan_search

# Of either side's rows in one block. Every block of the corpus starts its screen afresh, so smaller ones are slower.
BLOCK_BYTES = 128 << 20
# What a tree or a screen adds to a row, in coordinates, and the bytes that merging takes for each neighbour.
_ROW_OVERHEAD, _MERGING_BYTES = 8, 100
# A prepared row may be twice as long, and is held twice. Preparing a coordinate takes at most a fifth of these bytes.
_PREPARED_COPIES, _PREPARING_BYTES = 4, 1024
# One step of a bar has at least this many terms, about 0.1 s on a CPU, and there are about this many steps at most.
STEP_TERMS, _MOST_STEPS = 2**35, 100
# Fewer queries than this do not hide reading the corpus, so a step gets fewer corpus rows instead.
_AMPLE_QUERIES = 2048

_Place: TypeAlias = tuple[range, ...]  # a range on each axis


class Sides(NamedTuple):
    """A search's arrays. Rows need not have been adopted, which may copy them. Lengths have their rows' batch shape."""

    queries: Array
    corpus: Array  # like either lengths, it may be None
    query_lengths: Array
    corpus_lengths: Array


def is_streamed(rows: Any, measure: Measure) -> bool:
    """Whether these rows may be too many for one block, and may lie in a file or would be copied to prepare them."""
    if is_compiling():
        return False
    framework = framework_of(rows)
    is_prepared = measure.preparation and framework.is_concrete(rows) and refusals.is_on_host(rows)
    if not (is_prepared or framework.may_be_mapped(rows)) or rows.ndim < 2:
        return False
    coordinates = math.prod(rows.shape[:-1]) * (rows.shape[-1] + _ROW_OVERHEAD)
    return bool(coordinates * (_PREPARING_BYTES // 8 if measure.preparation else 8) > BLOCK_BYTES)


def _ranges(total: int, step: int) -> list[range]:
    """At least one, so that an empty search still makes arrays of the right kind."""
    step = max(step, 1)
    return [range(start, min(start + step, total)) for start in range(0, max(total, 1), step)]


def _block_shape(
    whole: Shape, corpus: Shape, most_queries: int, most_rows: int, most_pairs: float
) -> tuple[Shape, int]:
    """The queries' (*batch, n) in one block, and its corpus rows. Outer axes are cut first, which keeps C order."""
    shape, (*corpus_batch, rows) = list(whole), corpus

    def is_too_large() -> bool:
        queries, corpora = math.prod(shape), math.prod(map(min, reversed(shape[:-1]), reversed(corpus_batch)))
        if corpora > 1:
            return queries > most_queries or corpora * rows > most_rows or queries * rows > most_pairs
        return queries > most_queries or (queries > _AMPLE_QUERIES and queries * rows > most_pairs)

    for axis in range(len(shape)):
        while shape[axis] > 1 and is_too_large():
            shape[axis] = -(-shape[axis] // 2)
    pairs = math.prod(shape) * rows
    blocks = math.ceil(max(rows / max(most_rows, 1), pairs / most_pairs, 1)) if pairs else 1
    return tuple(shape), -(-rows // blocks)


def _items(rows: Array, batch: _Place) -> _Place:
    """The batch items of one side that these of the whole search use."""
    sizes = rows.shape[:-2]
    parts = zip(sizes, batch[len(batch) - len(sizes) :], strict=True)
    return tuple(range(1) if size == 1 else part for size, part in parts)


class BlockedSearch:
    """Gives the results of a `SearchCall`, without their derivatives."""

    def __init__(
        self, framework: Framework, measure: Measure, params: dict[str, Any], sides: Sides, progress: bool
    ) -> None:
        queries, corpus = sides[:2]
        shapes = tuple(queries.shape), None if corpus is None else tuple(corpus.shape)
        dtypes = queries.dtype, None if corpus is None else corpus.dtype
        self.plan = plan_search(framework, measure, shapes, dtypes, framework.widest_float(queries), True)
        self.framework, self.measure, self.progress = framework, measure, progress
        self.sides = sides if corpus is not None else Sides(queries, queries, sides.query_lengths, sides.query_lengths)
        self.merger = Merger(framework.xp, measure.metric.is_similarity)
        self.prepare = measure.preparation and preparer(
            framework, measure, params, queries, self.plan.search.working_type
        )

    def _cut(self, k: int) -> tuple[list[_Place], list[range]]:
        """The blocks of queries, in C order, and of corpus rows."""
        plan, (_, m, d) = self.plan, self.plan.corpus
        whole, item = (*plan.batch, plan.n), 8 if plan.search.working_type == "float64" else 4
        row_bytes, count = (d * (_PREPARED_COPIES if self.prepare else 1) + _ROW_OVERHEAD) * item, math.prod(whole)
        # Each query walks each block's tree. Many queries have large results, and blocks that large keep the walks few.
        most_rows = max(BLOCK_BYTES, count * k * (item + 8)) // row_bytes
        most_queries = BLOCK_BYTES // (row_bytes + k * _MERGING_BYTES)
        most_pairs = max(STEP_TERMS / max(d, 1), count * m / _MOST_STEPS) if self.progress else math.inf
        shape, rows = _block_shape(whole, self.sides.corpus.shape[:-1], most_queries, most_rows, most_pairs)
        return list(itertools.product(*map(_ranges, whole, shape))), _ranges(m, rows)

    def _prepared(self, rows: Array) -> Array:
        if not self.prepare:
            return rows
        if not refusals.is_on_host(rows):  # small pieces would leave a device idle
            return self.prepare(rows)
        *kept, d = rows.shape
        flat = rows.reshape((math.prod(kept), d))
        pieces = _ranges(len(flat), BLOCK_BYTES // (_PREPARING_BYTES * max(d, 1)))
        prepared = self._joined([self.prepare(flat[piece.start : piece.stop]) for piece in pieces])
        return prepared.reshape((*kept, prepared.shape[-1]))

    def _part(self, side: int, batch: _Place, rows: range) -> tuple[Array, Array | None]:
        """Some rows of the queries or the corpus, and their lengths."""
        whole, lengths = self.sides[side], self.sides[2 + side]
        items = tuple(slice(part.start, part.stop) for part in _items(whole, batch))
        part = self.framework.adopt(whole[(*items, slice(rows.start, rows.stop))], Sides._fields[side])
        if lengths is None:
            return self._prepared(part), None
        return self._prepared(part), self.framework.contiguous(lengths_within(lengths[items], rows))

    @contextmanager
    def _bar(self, name: str) -> Iterator[Callable[[int, Array], None]]:
        if not self.progress:
            yield lambda pairs, result: None
            return
        from tqdm.auto import tqdm

        def advance(pairs: int, result: Array) -> None:
            result.reshape(-1)[:1].tolist()  # waits for a device, so that the bar shows work done and not work queued
            bar.update(pairs)

        total = math.prod(self.plan.batch) * self.plan.n * self.plan.corpus[1]
        with tqdm(desc=name, total=total, unit=" pairs", unit_scale=True) as bar:
            yield advance

    def _run(self, name: str, k: int, step: Callable[..., list[Any]]) -> dict[_Place, list[Any]]:
        """For each block of queries, what `step(so_far, block, call, kept)` makes of the corpus's blocks in turn."""
        query_blocks, row_blocks = self._cut(k)
        found: dict[_Place, list[Any]] = {place: [] for place in query_blocks}
        by_corpus: dict[_Place, list[_Place]] = {}
        for place in query_blocks:
            by_corpus.setdefault(_items(self.sides.corpus, place[:-1]), []).append(place)
        with self._bar(name) as advance:
            for places, rows in itertools.product(by_corpus.values(), row_blocks):
                corpus, corpus_lengths = self._part(1, places[0][:-1], rows)
                if corpus_lengths is not None and math.prod(corpus_lengths.shape) == 1:
                    corpus, corpus_lengths = corpus[..., : int(corpus_lengths.reshape(())), :], None
                # As in an `Index`, which a framework may know by the address of its own copy.
                kept = Preparations() if len(places) > 1 and corpus_lengths is None else None
                corpus = self.framework.owned(corpus) if kept else corpus
                for place in places:
                    queries, query_lengths = self._part(0, place[:-1], place[-1])
                    call = WholeSearch(self.framework, self.measure, queries, corpus, query_lengths, corpus_lengths)
                    if kept and place is places[0]:
                        call.prepare(kept)
                    block = Block(place[-1], rows, self.plan.search.excludes_self, math.prod(map(len, place[:-1])))
                    found[place] = step(found[place], block, call, kept)
                    advance(math.prod(map(len, place)) * len(rows), found[place][-1].indices)
                    del queries, call
                del corpus, kept  # or two blocks would be held at once
        return found

    def knn(self, k: int) -> Neighbours:
        def step(so_far: list[Neighbours], block: Block, call: WholeSearch, kept: Any) -> list[Neighbours]:
            found = self.merger.block_neighbours(block, partial(call.knn, kept=kept), k)
            return [self.merger.neighbours([*so_far, found], k) if so_far else found]

        if refusals.is_on_host(self.sides.queries):
            refusals.check_neighbours(self.plan.search, math.prod(self.plan.batch) * self.plan.n, k, copies=2)
        parts, shape = self._run("knn", k, step), (*self.plan.batch, self.plan.n, k)
        columns = ([found[field].reshape((-1, k)) for (found,) in parts.values()] for field in (0, 1))
        return Neighbours(*(self._joined(column).reshape(shape) for column in columns))

    def radius(self, limits: tuple[float, int]) -> Matches:
        total = 0

        def step(so_far: list[LooseMatches], block: Block, call: WholeSearch, kept: Any) -> list[LooseMatches]:
            nonlocal total
            found = self.merger.block_matches(
                block, call.radius(limits, kept, counted=total - block.own_count * block.items)
            )
            total += len(found.indices)
            if total > limits[1]:
                raise too_many_matches(total, limits)
            if len(found.indices) and refusals.is_on_host(found.indices):
                refusals.check_matches(self.plan.search, total)
            return [*so_far, found]

        found = self._run("radius", 1, step)
        parts = [self.merger.matches(found.pop(place), math.prod(map(len, place))) for place in list(found)]
        starts = itertools.accumulate((len(part.indices) for part in parts), initial=0)
        ends = [part.offsets[1:] + start for part, start in zip(parts, starts, strict=False)]
        values, indices = (self._joined([part[field] for part in parts]) for field in (0, 1))
        return Matches(values, indices, self._joined([parts[0].offsets[:1], *ends]))

    def _joined(self, parts: list[Array]) -> Array:
        return parts[0] if len(parts) == 1 else self.framework.xp.concatenate(parts)


class DifferentiableBlocks:
    """Finds the pairs in blocks, and gives them their derivatives all at once, with the bits of one search."""

    def __init__(self, call: SearchCall, progress: bool) -> None:
        framework, search, (count, _, d) = call.framework, call.plan.search, call.plan.corpus
        queries = framework.xp.broadcast_to(call.queries.detach(), (count, call.plan.queries[1], d))
        sides = Sides(queries, None if search.excludes_self else call.corpus.detach(), *call.lengths)
        self.call, self.blocks = (
            call,
            BlockedSearch(framework, Measure(search.metric, search.params), {}, sides, progress),
        )

    def _values(self, found: tuple[Array, ...]) -> Array:
        call = self.call
        return call.framework.with_derivatives(call.plan.search, call.queries, call.corpus, found)

    def knn(self, k: int) -> Neighbours:
        found = self.blocks.knn(k)
        return self.call.neighbours(self._values(found), found.indices, k)

    def radius(self, limits: tuple[float, int]) -> Matches:
        found = self.blocks.radius(limits)
        return self.call.matches(found._replace(values=self._values(found)))
