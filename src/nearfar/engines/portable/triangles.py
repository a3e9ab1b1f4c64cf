"""Rows against themselves, as a symmetric matrix or as its entries above the diagonal.

`points` is (d, ..., n). A *strip* is the first `count` points against all n. Its entries above the
diagonal are a run of the condensed result, and the next strip is one of the remaining points.
"""

import math
from collections.abc import Callable

from nearfar.engines.job import Array
from nearfar.engines.portable.arrays import Arrays
from nearfar.engines.portable.pairs import Pairs
from nearfar.metrics.definition import Values

Block = Callable[[Array, Array], Array]


def crossed(x: Array, y: Array) -> tuple[Array, Array]:
    """(d, ..., n) and (d, ..., m) in shapes that broadcast to (d, ..., n, m)."""
    return x.reshape((*x.shape, 1)), y.reshape((*y.shape[:-1], 1, y.shape[-1]))


def _first(arrays: Arrays, values: Array, count: int) -> Array:
    return arrays.narrow(values, len(values.shape) - 1, 0, count)


def _after(arrays: Arrays, values: Array, count: int) -> Array:
    return arrays.narrow(values, len(values.shape) - 1, count, values.shape[-1] - count)


def _transposed(arrays: Arrays, matrix: Array) -> Array:
    last = len(matrix.shape) - 1
    return arrays.permute(matrix, (*range(last - 1), last, last - 1))


def _entries_before(row: Array, n: int) -> Array:
    return row * (2 * n - row - 1) // 2


def _is_one_strip(pairs: Pairs, points: Array, count: int) -> bool:
    return pairs.limit is None or count <= 1 or count * math.prod(points.shape[1:]) <= pairs.limit


def mirrored(pairs: Pairs, block: Block, points: Array) -> Array:
    """Each pair appears twice with the same bits, which a library's `power` would not ensure."""
    arrays, n = pairs.arrays, points.shape[-1]
    if pairs.limit is None or n <= 1 or n * math.prod(points.shape) <= pairs.limit:
        square = block(points, points)
        row, column = crossed(arrays.arange(points, n), arrays.arange(points, n))
        return arrays.where(row <= column, square, _transposed(arrays, square))
    first, second = _first(arrays, points, n // 2), _after(arrays, points, n // 2)
    corner = block(first, second)
    top = arrays.concatenate([mirrored(pairs, block, first), corner], -1)
    bottom = arrays.concatenate([_transposed(arrays, corner), mirrored(pairs, block, second)], -1)
    return arrays.concatenate([top, bottom], -2)


def places_above_diagonal(arrays: Arrays, like: Array, count: int, n: int) -> Array:
    """Where they are in the flattened strip. Nothing here has a size that depends on data."""
    entry = arrays.arange(like, _entries_before(count, n))
    # The last r rows hold r (r - 1) / 2 entries. Inverting that in float32 misses by at most one row.
    remaining = arrays.cast(_entries_before(n, n) - entry, "float32")
    row = n - 1 - arrays.cast(arrays.sqrt(remaining * 2.0) + 0.5, "int64")
    row = arrays.where(_entries_before(row, n) > entry, row - 1, row)
    row = arrays.where(_entries_before(row + 1, n) <= entry, row + 1, row)
    return entry + (row + 1) * (row + 2) // 2


def condensed(pairs: Pairs, block: Block, points: Array, count: int) -> Array:
    arrays, n = pairs.arrays, points.shape[-1]
    if _is_one_strip(pairs, points, count):
        strip = block(_first(arrays, points, count), points)
        flat = strip.reshape((*strip.shape[:-2], count * n))
        return arrays.take(flat, places_above_diagonal(arrays, points, count, n))
    half = count // 2
    rest = _after(arrays, points, half)
    return arrays.concatenate([condensed(pairs, block, points, half), condensed(pairs, block, rest, count - half)], -1)


def _added_at_end(arrays: Arrays, whole: Array, end: Array) -> Array:
    start = whole.shape[-1] - end.shape[-1]
    return arrays.concatenate([_first(arrays, whole, start), _after(arrays, whole, start) + end], -1)


def strip_gradient(pairs: Pairs, points: Array, count: int, upstream: Values) -> Array:
    """The points' gradient from a strip. `upstream` is the strip's gradient and, if kept, its value."""
    arrays = pairs.arrays
    first = _first(arrays, points, count)
    as_rows, as_columns = pairs.gradients(*crossed(first, points), upstream[0], upstream[1:], (True, True))
    as_columns = as_columns.reshape(points.shape)
    both = as_rows.reshape(first.shape) + _first(arrays, as_columns, count)
    return arrays.concatenate([both, _after(arrays, as_columns, count)], -1)


def condensed_gradient(pairs: Pairs, points: Array, count: int, upstream: Values) -> Array:
    arrays, n = pairs.arrays, points.shape[-1]
    if upstream[0].shape[-1] == 0:
        return arrays.full(upstream[0], points.shape, 0.0)
    if _is_one_strip(pairs, points, count):
        row, column = crossed(arrays.arange(points, count), arrays.arange(points, n))
        is_above = column > row
        entry = ((_entries_before(row, n) + column - row - 1) * is_above).reshape((count * n,))
        grad, *kept = (arrays.take(one, entry).reshape((*one.shape[:-1], count, n)) for one in upstream)
        return strip_gradient(pairs, points, count, (arrays.where(is_above, grad, 0.0), *kept))
    half = count // 2
    split = _entries_before(half, n)
    first = condensed_gradient(pairs, points, half, tuple(_first(arrays, one, split) for one in upstream))
    later = tuple(_after(arrays, one, split) for one in upstream)
    return _added_at_end(arrays, first, condensed_gradient(pairs, _after(arrays, points, half), count - half, later))
