"""The pairs that a search has found, whose values have the derivatives of the paired formula.

Pairs are listed as `columns` (q, k), the rows of y (-1 for none), against `rows` (q,), the rows of x.
Without `rows`, the i-th k pairs belong to row i of x. Both x and y are matrices: the search's
queries and corpus, with the batch flattened.
"""

from typing import Any

from nearfar.engines.job import Array, Job, Shape
from nearfar.engines.search import Search
from nearfar.frameworks.batching import merged
from nearfar.frameworks.caching import remembered

# A pair's indices take as much room as this many coordinates.
INDEX_SIZE = 4


@remembered
def paired_job(search: Search, x_shape: Shape, y_shape: Shape) -> Job:
    """For gathered rows of the working type, y being (q, k, d)."""
    types = (search.working_type,) * 3
    return Job("paired", search.metric, search.params, tuple(x_shape), tuple(y_shape), *types, tuple(y_shape[:2]), (2,))


def stacked(arrays: Any, rows: Array, count: int) -> Array:
    """Indices into one of several arrays of `count` rows, by their first axis, as indices into all of them."""
    starts = arrays.arange(rows, rows.shape[0]) * count
    return arrays.where(rows >= 0, rows + starts.reshape(-1, *(1,) * (rows.ndim - 1)), -1)


def of_neighbours(arrays: Any, queries: Shape, corpus: Shape, indices: Array) -> tuple[Array | None, Array]:
    """The rows and columns of what `knn` has found, from the shapes of its arrays."""
    batch, m, _ = corpus
    rows = None if queries[0] == batch else merged(arrays, arrays.arange(indices, queries[1])[None], batch)
    return rows, merged(arrays, stacked(arrays, indices, m), batch)


def of_matches(queries: Shape, corpus: Shape, indices: Array, owners: Array) -> tuple[Array, Array]:
    """Likewise for `radius`, given the query of each match."""
    n = max(queries[1], 1)
    return owners if queries[0] == corpus[0] else owners % n, (indices + owners // n * corpus[1])[:, None]


def mapped(arrays: Any, size: int, x: Shape, y: Shape, rows: Array | None, columns: Array) -> tuple[Array, Array]:
    """A batch of lists as one list. Each shape or array has a mapped axis, on which a side that is shared has 1."""

    def into(indices: Array, side: Shape) -> Array:
        indices = arrays.broadcast(indices, (size, *indices.shape[1:]))
        return merged(arrays, indices if side[0] == 1 else stacked(arrays, indices, side[1]), size)

    if rows is None and x[0] != size:
        rows = arrays.arange(columns, x[1])[None]
    return None if rows is None else into(rows, x), into(columns, y)
