"""`vmap` as one larger job or search, so that a batch runs on the same kernels as a single call.

An array here has the mapped axis in front. One that is not mapped may have length 1 there.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from nearfar.engines.job import Array, Job
from nearfar.engines.search import Search
from nearfar.frameworks.folding import Folding, folded


def batched(job: Job, size: int, x: Array, y: Array | None, *rest: Array | None) -> tuple[Job, tuple[Array, ...]]:
    """The job for inputs with a batch axis in front, and those inputs, x and y with one rank."""
    rank = max(x.ndim, 0 if y is None else y.ndim)
    x, y = (
        one if one is None else one.reshape(one.shape[0], *(1,) * (rank - one.ndim), *one.shape[1:]) for one in (x, y)
    )
    shapes: dict[str, Any] = {"x_shape": tuple(x.shape), "y_shape": None if y is None else tuple(y.shape)}
    whole = replace(job, **shapes, out_shape=(size, *job.out_shape), axes=tuple(axis + 1 for axis in job.axes))
    return whole, (x, y, *rest)


def as_all_pairs(job: Job) -> tuple[Job, Folding] | None:
    """For a batched job in which neither input covers the other, the job that repeats neither."""
    x, y = job.x_shape, job.y_shape
    if y is None or len(x) != len(y):
        return None
    if job.pattern == "paired":
        return None if tuple(b if a == 1 else a for a, b in zip(x, y, strict=True)) in (x, y) else folded(job)
    if x[:-2] == y[:-2]:
        return None
    crossed: dict[str, Any] = {"x_shape": (*x[:-1], 1, x[-1]), "y_shape": (*y[:-2], 1, *y[-2:])}
    return folded(replace(job, pattern="paired", **crossed, axes=(len(x),)))


def merged(arrays: Any, values: Array | None, size: int) -> Array:
    """The mapped axis, repeated to `size`, and the next as one."""
    if values is None:
        return None
    _, count, *rest = values.shape
    return arrays.broadcast(values, (size, count, *rest)).reshape((size * count, *rest))


def mapped_knn(
    arrays: Any, search: Search, size: int, knn: Callable[..., Any], queries: Array, corpus: Array, *lengths: Array
) -> tuple[Array, Array]:
    """`knn(queries, corpus, *lengths)`, mapped. A corpus that is not mapped stays one, and gets more queries."""
    (count, items, n, d), batch, (query_lengths, corpus_lengths) = queries.shape, corpus.shape[1], lengths
    if search.excludes_self or any(one is not None and one.shape[0] != 1 for one in (corpus, corpus_lengths)):
        sides = arrays.broadcast(queries, (count, batch, n, d)), corpus, *lengths
        values, indices = knn(*(merged(arrays, one, size) for one in sides))
        shape = size, batch, *values.shape[1:]
        return values.reshape(shape), indices.reshape(shape)
    swap = 1, 0, 2, 3
    rows = arrays.permute(queries, swap).reshape((items, count * n, d))
    found = knn(rows, corpus[0], None, None if corpus_lengths is None else corpus_lengths[0])
    values, indices = (arrays.permute(one.reshape((batch, count, n, one.shape[-1])), swap) for one in found)
    if query_lengths is None:
        return values, indices
    is_real = arrays.arange(rows, n)[:, None] < query_lengths[:, :, None, None]
    worst = -math.inf if search.metric.is_similarity else math.inf
    return arrays.where(is_real, values, worst), arrays.where(is_real, indices, -1)
