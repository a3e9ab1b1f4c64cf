"""The lazy form of each operator that has one. Its schema checks a call at once, and gives the result's type."""

import math
from collections.abc import Callable, Hashable
from typing import Any

import dask.array as da
import numpy as np

from nearfar.engines.job import Array
from nearfar.frameworks import numpy
from nearfar.operators.all_pairs import cdist as _cdist
from nearfar.operators.dask import tasks
from nearfar.operators.dask.layouts import Chunks, Labelled, adopted, bounded_chunks, mapped
from nearfar.operators.dask.tasks import task
from nearfar.operators.measures import named_measure, norm_measure
from nearfar.operators.paired import paired as _paired
from nearfar.operators.paired import vector_norm as _vector_norm
from nearfar.operators.plans import aligned, normalized_axes
from nearfar.operators.prepared_rows import preparer
from nearfar.operators.schema import schema
from nearfar.operators.search import knn as _knn
from nearfar.operators.search_calls import Neighbours, adopt_lengths
from nearfar.operators.search_plans import neighbour_count

# Results that one task of a tree merges.
_BRANCHES = 8


def _labelled(array: Array, rank: int, *last: Hashable) -> Labelled:
    """Its leading axes are numbered as the last of `rank` broadcast ones."""
    return Labelled(array, (*range(rank - array.ndim + len(last), rank), *last))


def _result(operator: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    return schema(operator).infer(*arguments, **keywords)[0]


def _fixed(params: dict[str, Any]) -> dict[str, Any]:
    """Array parameters are copied, so that a later write changes no result."""
    arrays = {name: value for name, value in params.items() if not (value is None or np.isscalar(value))}
    return params | {name: numpy.adopt(value, name).copy() for name, value in arrays.items()}


def _prepares_rows(metric: str | None, params: dict[str, Any], d: int) -> bool:
    """If so, its parameter is checked now, and not first on a worker."""
    measure = named_measure(metric, params)
    if measure.preparation is None:
        return False
    parameter = measure.preparation.parameter
    if parameter and params.get(parameter.name) is None:
        raise TypeError(
            f"metric {metric!r} needs {parameter.name} for Dask arrays, since no block can estimate it for all the "
            f"rows: compute it first, and pass {parameter.name}="
        )
    preparer(numpy, measure, params, np.empty((0, d)), "float64")
    return True


def _reduced(chunks: Chunks, axes: tuple[int, ...], keepdims: bool) -> Chunks:
    kept = [axis for axis in range(len(chunks)) if keepdims or axis not in axes]
    return {axis: (1,) * len(chunks[axis]) if axis in axes else chunks[axis] for axis in kept}


def _tree(name: str, parts: Array, merge: Any, finish: Any, dtype: Any, rank: int, **keywords: Any) -> Array:
    meta = np.empty((0,) * rank, dtype)
    return da.reduction(
        parts,
        tasks.unchanged,
        finish,
        combine=merge,
        dtype=dtype,
        meta=meta,
        name=name,
        split_every=_BRANCHES,
        **keywords,
    )


def paired(x: Any, y: Any, metric: str | None, axis: Any, keepdims: bool, dtype: Any, params: dict[str, Any]) -> Array:
    """Each vector is gathered into one block."""
    x, y = adopted(x, "x"), adopted(y, "y")
    keywords = {"metric": metric, "axis": axis, "keepdims": keepdims, "dtype": dtype, **_fixed(params)}
    result, rank = _result(_paired, x, y, **keywords), max(x.ndim, y.ndim)
    axes, sides = normalized_axes(axis, rank), [_labelled(x, rank), _labelled(y, rank)]
    kept = tuple(one for one in range(rank) if one not in axes)
    d = math.prod(aligned(x.shape, y.shape)[0][one] for one in axes)
    chunks = bounded_chunks(sides, axes, kept, result.dtype.itemsize, _prepares_rows(metric, params, d))
    return mapped("paired", task(_paired, **keywords), sides, chunks, _reduced(chunks, axes, keepdims), result.dtype)


def vector_norm(x: Any, p: float, axis: Any, keepdims: bool, dtype: Any) -> Array:
    """A norm is the same norm of its parts' norms, except that counts add up."""
    x = adopted(x, "x")
    result = _result(_vector_norm, x, p, axis, keepdims=keepdims, dtype=dtype)
    axes, sides, p = normalized_axes(axis, x.ndim), [_labelled(x, x.ndim)], norm_measure(p).params.p
    chunks = bounded_chunks(sides, (), (), 1)
    if all(len(chunks[one]) == 1 for one in axes):
        norm = task(_vector_norm, p=p, axis=axes, keepdims=keepdims, dtype=dtype)
        return mapped("vector_norm", norm, sides, chunks, _reduced(chunks, axes, keepdims), result.dtype)
    # Such a norm is below every modulus, so it may fit where a whole block's moduli do not. Their halves do.
    halves = p < 0 and x.dtype.name == "complex128"
    first = task(tasks.partial_norm, p=p, axes=axes, halves=halves)
    parts = mapped("partial_norm", first, sides, chunks, _reduced(chunks, axes, True), np.float64)
    merge = task(_vector_norm, p=p or 1)
    finish = task(tasks.whole_norm, p=p or 1, factor=2.0 if halves else 1.0, result=result.dtype)
    return _tree("vector_norm", parts, merge, finish, result.dtype, len(result.shape), axis=axes, keepdims=keepdims)


def _sets(x: Array, y: Array) -> tuple[list[Labelled], tuple[int, ...]]:
    """Two sets of rows, and their batch axes."""
    rank = max(x.ndim, y.ndim) - 2
    return [_labelled(x, rank, "n", "d"), _labelled(y, rank, "m", "d")], tuple(range(rank))


def cdist(x: Any, y: Any, metric: str | None, dtype: Any, params: dict[str, Any]) -> Array:
    """Without `y`, a block below the diagonal is the transpose of one above, whichever machines compute them."""
    x, y = adopted(x, "x"), None if y is None or y is x else adopted(y, "y")
    keywords = {"metric": metric, "dtype": dtype, **_fixed(params)}
    dtype = _result(_cdist, x, y, **keywords).dtype
    sides, batch = _sets(x, x if y is None else y)
    labels = (*batch, "n", "m")
    chunks = bounded_chunks(sides, ("d",), labels, dtype.itemsize, _prepares_rows(metric, params, x.shape[-1]))
    if y is None:
        chunks["n"] = chunks["m"] = min(chunks["n"], chunks["m"], key=max)
    result = {label: chunks[label] for label in labels}
    if y is not None:
        return mapped("cdist", task(_cdist, **keywords), sides, chunks, result, dtype)
    upper = mapped("upper_cdist", task(tasks.upper_block, **keywords), sides, chunks, result, dtype, ("n", "m"))
    both = [Labelled(upper, labels), Labelled(upper, (*batch, "m", "n"))]
    return mapped("cdist", tasks.mirrored_block, both, chunks, result, dtype, ("n", "m"))


def knn(
    queries: Any, corpus: Any, metric: str | None, k: int, lengths: dict[str, Any], progress: bool, params: Any
) -> Neighbours:
    """Every block of queries meets every block of the corpus, and a tree merges their neighbours."""
    if progress:
        raise ValueError("progress must be False for Dask arrays, whose results are lazy: use Dask's own progress bar")
    queries, corpus = adopted(queries, "queries"), None if corpus is None else adopted(corpus, "corpus")
    keywords = {"metric": metric, "k": neighbour_count(k), **_fixed(params)}
    values = _result(_knn, queries, corpus, **lengths, **keywords)
    sides, batch = _sets(queries, queries if corpus is None else corpus)
    if corpus is None:
        lengths = dict.fromkeys(lengths, lengths["query_lengths"])
    given = {
        name: _labelled(adopt_lengths(numpy, counts, name, side.array), len(batch))
        for (name, counts), side in zip(lengths.items(), sides, strict=True)
        if counts is not None
    }
    records, k = tasks.record_type(values.dtype), keywords["k"]
    are_prepared = _prepares_rows(metric, params, queries.shape[-1])
    chunks = bounded_chunks(sides, ("d",), (*batch, "n"), _BRANCHES * k * records.itemsize, are_prepared)
    result: Chunks = {label: chunks[label] for label in (*batch, "n")} | {"m": (k,) * len(chunks["m"])}
    order = {"is_similarity": named_measure(metric, params).metric.is_similarity}
    search = task(tasks.block_neighbours, length_names=tuple(given), excludes_self=corpus is None, **order, **keywords)
    found = mapped("block_knn", search, [*sides, *given.values()], chunks, result, records, ("n", "m"))
    if len(chunks["m"]) > 1:
        merge = task(tasks.nearest_records, k=k, **order)
        found = _tree("knn", found, merge, merge, records, found.ndim, axis=-1, keepdims=True, output_size=k)
    metas = {name: np.empty((0,) * found.ndim, records[name]) for name in Neighbours._fields}
    return Neighbours(*(found.map_blocks(tasks.field, name, meta=meta) for name, meta in metas.items()))
