"""Splits work into tiles and adds up in a fixed order, both by halving.

No term then passes through more than about 2 log2(length) roundings, and equal vectors give equal
sums whatever their layout, which a library's own `sum` does not promise.
"""

import math
from collections.abc import Callable, Sequence

from nearfar.engines.job import Array, Shape
from nearfar.engines.portable.arrays import Arrays
from nearfar.metrics.definition import Fold, Values


def common_shape(operands: Sequence[Array]) -> Shape:
    """The broadcast shape of arrays of one rank."""
    lengths = zip(*(operand.shape for operand in operands), strict=True)
    return tuple(next((length for length in axis if length != 1), 1) for axis in lengths)


def fold_axis(arrays: Arrays, values: Array, axis: int, fold: Fold = Fold.SUM) -> Array:
    """The values merged along the axis, which keeps length 1."""
    length = values.shape[axis]
    if length == 0:
        return arrays.full(values, (*values.shape[:axis], 1, *values.shape[axis + 1 :]), fold.start)
    if fold is not Fold.SUM:
        return arrays.largest(values, axis) if fold is Fold.LARGEST else arrays.smallest(values, axis)
    if not isinstance(length, int):  # symbolic, in an exported graph
        return arrays.sum(values, axis)
    odd_ones = []
    while length > 1:
        half = length // 2
        if length % 2:
            odd_ones.append(arrays.narrow(values, axis, length - 1, 1))
        values = arrays.narrow(values, axis, 0, half) + arrays.narrow(values, axis, half, half)
        length = half
    return sum(odd_ones, values)


def in_tiles(
    arrays: Arrays,
    limit: int | None,
    axes: Sequence[int],
    compute: Callable[..., Values],
    operands: Values,
    shapes: Sequence[Shape],
    fold: Fold = Fold.SUM,
    unit: int = 1,
) -> Values:
    """`compute(*operands)`, run on pieces of at most `limit` elements as far as halving `axes` allows.

    The operands broadcast. Result i has the shape `shapes[i]`: its pieces are laid side by side
    along the axes that it has, and merged by `fold` along those on which its length is 1. Cuts fall
    on multiples of `unit`.
    """
    if limit is None or not axes:
        return compute(*operands)
    whole = common_shape(operands)
    axis = max(axes, key=whole.__getitem__)
    if math.prod(length or 1 for length in whole) <= limit or whole[axis] <= unit:
        return compute(*operands)

    def piece(start: int, length: int) -> Values:
        parts = tuple(one if one.shape[axis] == 1 else arrays.narrow(one, axis, start, length) for one in operands)
        return in_tiles(arrays, limit, axes, compute, parts, shapes, fold, unit)

    def join(first: Array, second: Array, shape: Shape) -> Array:
        if shape[axis] != 1:
            return arrays.concatenate([first, second], axis)
        if fold is Fold.SUM:
            return first + second
        return arrays.maximum(first, second) if fold is Fold.LARGEST else arrays.minimum(first, second)

    half = whole[axis] // (2 * unit) * unit
    return tuple(map(join, piece(0, half), piece(half, whole[axis] - half), shapes))
