"""Between a row's items, which kernels load and store, and the coordinates that a metric takes.

They differ only for a metric of width 2. Sizes, strides and tiles all count items, so a kernel needs
nothing more than whole coordinates along one of the last two axes of its blocks, `AXIS`.
"""

import triton.language as tl

from nearfar.engines.gpu.language import Block, Blocks, jit


@jit
def _turned(block: Block, AXIS: tl.constexpr) -> Block:
    """With that axis last. It is its own inverse."""
    if AXIS == -1:
        return block
    else:
        return tl.trans(block, 0, 1, 3, 2)


@jit
def as_coordinates(items: Block, METRIC: tl.constexpr, AXIS: tl.constexpr) -> Block:
    if METRIC.width == 1:
        return items
    else:
        turned = _turned(items, AXIS)
        first, second = tl.split(tl.reshape(turned, turned.shape[:-1] + [turned.shape[-1] // 2, 2]))  # noqa: RUF005
        return _turned(first, AXIS), _turned(second, AXIS)


@jit
def each_item(coordinate: Block, METRIC: tl.constexpr) -> Blocks:
    if METRIC.width == 1:
        return (coordinate,)
    else:
        return coordinate


@jit
def _as_items(coordinates: Blocks, AXIS: tl.constexpr) -> Block:
    first, second = tl.broadcast(coordinates[0], coordinates[1])
    return _turned(tl.interleave(_turned(first, AXIS), _turned(second, AXIS)), AXIS)


@jit
def item_slopes(
    x: Block, y: Block, weights: Blocks, scales: Blocks, params: Blocks, METRIC: tl.constexpr, AXIS: tl.constexpr
) -> Blocks:
    """The metric's `slopes`, of blocks of items and as blocks of items."""
    slopes = METRIC.slopes(as_coordinates(x, METRIC, AXIS), as_coordinates(y, METRIC, AXIS), weights, scales, params)
    if METRIC.width == 1:
        return slopes
    else:
        return _as_items(slopes[0], AXIS), _as_items(slopes[1], AXIS)
