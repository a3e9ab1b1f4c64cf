"""What runs on a worker. Tasks name metrics and engines as users do, since a worker has its own copy of each."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from nearfar.engines.choice import as_task, chosen
from nearfar.engines.job import Array
from nearfar.frameworks import numpy
from nearfar.operators.all_pairs import cdist
from nearfar.operators.paired import vector_norm
from nearfar.operators.search import knn
from nearfar.operators.search_calls import Neighbours
from nearfar.operators.search_merges import Block, Merger, lengths_within


def _run(engine: str | None, function: Callable[..., Array], /, *blocks: Array, **keywords: Any) -> Array:
    with as_task(engine):
        return function(*blocks, **keywords)


def task(function: Callable[..., Array], /, **keywords: Any) -> Callable[..., Array]:
    """The function as a task, on the engine that is chosen now."""
    numpy.pattern_module(chosen.name, "paired")  # refuses an engine that cannot serve NumPy blocks
    return partial(_run, chosen.name, function, **keywords)


def unchanged(block: Array, **_: Any) -> Array:
    return block


def partial_norm(block: Array, *, p: float, axes: tuple[int, ...], halves: bool) -> Array:
    """In float64, so that the tree of norms adds no error or overflow that float32 would show."""
    if halves:
        block = vector_norm(numpy.real_pairs(numpy.adopt(block, "x")) * 0.5, 2, -1)
    return vector_norm(block, p, axes, keepdims=True, dtype=np.float64)


def whole_norm(partials: Array, *, p: float, factor: float, result: Any, axis: Any, keepdims: bool) -> Array:
    with np.errstate(over="ignore"):
        return np.asarray(vector_norm(partials, p, axis, keepdims=keepdims) * factor, result)


def upper_block(first_row: Array, first_column: Array, x: Array, y: Array, **keywords: Any) -> Array:
    """A block of `cdist(x)`. Below the diagonal it is a stand-in that takes no memory."""
    if first_row[0] > first_column[0]:
        return np.empty((0,) * x.ndim)
    return cdist(x, y if first_row[0] < first_column[0] else None, **keywords)


def mirrored_block(first_row: Array, first_column: Array, block: Array, opposite: Array) -> Array:
    return opposite.mT if first_row[0] > first_column[0] else block


def record_type(value_type: Any) -> Any:
    """A Dask task has one result, so neighbours travel as records."""
    return np.dtype([("values", value_type), ("indices", np.int64)])


def _records(found: Neighbours) -> Array:
    records = np.empty(found.values.shape, record_type(found.values.dtype))
    records["values"], records["indices"] = found
    return records


def block_neighbours(
    first_query: Array,
    first_row: Array,
    queries: Array,
    corpus: Array,
    *lengths: Array,
    length_names: tuple[str, ...],
    excludes_self: bool,
    is_similarity: bool,
    k: int,
    **keywords: Any,
) -> Array:
    starts, sides = (int(first_query[0]), int(first_row[0])), ("query_lengths", "corpus_lengths")
    ranges = [range(start, start + rows.shape[-2]) for start, rows in zip(starts, (queries, corpus), strict=True)]
    for name, given in zip(length_names, lengths, strict=True):
        keywords[name] = lengths_within(given, ranges[sides.index(name)])
    block, merger = Block(ranges[0], ranges[1], excludes_self), Merger(np, is_similarity)
    return _records(merger.block_neighbours(block, lambda count: knn(queries, corpus, k=count, **keywords), k))


def nearest_records(records: Array, *, is_similarity: bool, k: int, **_: Any) -> Array:
    return _records(Merger(np, is_similarity).nearest(records["values"], records["indices"], k))


def field(records: Array, name: str) -> Array:
    return np.ascontiguousarray(records[name])
