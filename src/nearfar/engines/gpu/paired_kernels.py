"""Kernels for matched vectors, which are bound by memory and so read each input once.

A tile is rows by coordinates. Triton lays its threads along whichever axis is contiguous, so the
same kernels serve long rows, short rows and a reduced axis that is not the last. Where rows are
too few to fill the card, each is cut into segments, which `merge_segments` puts together.
"""

from typing import Any, NamedTuple

import triton.language as tl

from nearfar.engines.gpu.coordinates import item_slopes
from nearfar.engines.gpu.language import Block, Blocks, along, any_of, jit, offset_of
from nearfar.engines.gpu.sums import (
    Rows,
    evaluate,
    fold_sizes,
    joined,
    load_state,
    needed_scales,
    read_state,
    store_state,
    sum_lanes,
    sweep,
    unit_scales,
    working_params,
)


class Axes(NamedTuple):
    """A group of axes that a kernel counts through as one, with the strides of x and y."""

    total: int
    shape: Any
    x: Any
    y: Any


@jit
def _pair_of_rows(x: Block, y: Block, row: Block, rows: Blocks, depth: Blocks) -> Blocks:
    exists = row < rows.total
    x_rows = Rows(x + offset_of(row, rows.shape, rows.x), exists, depth.x)
    if y is None:
        return x_rows, Rows(x, exists, ()), depth.shape
    else:
        return x_rows, Rows(y + offset_of(row, rows.shape, rows.y), exists, depth.y), depth.shape


@jit
def reduce_rows(
    x: Block,
    y: Block,
    out: Block,
    state: Block,
    rows: Blocks,
    depth: Blocks,
    params: Blocks,
    METRIC: tl.constexpr,
    WALK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(rows.total.dtype) * ROWS + along(ROWS, 0, 2)
    exists = row < rows.total
    pair = _pair_of_rows(x, y, row, rows, depth)
    params = working_params(params, METRIC)
    value, totals, scales = evaluate(pair, depth.total, exists, params, METRIC, WALK, state is not None)
    tl.store(out + row, value, exists)
    if state is not None:
        store_state(state + row, rows.total, joined(totals, scales), exists)


@jit
def reduce_segments(
    x: Block,
    y: Block,
    parts: Block,
    state: Block,
    is_scaled: Block,
    rows: Blocks,
    depth: Blocks,
    segments: Block,
    length: Block,
    params: Blocks,
    METRIC: tl.constexpr,
    WALK: tl.constexpr,
    ROWS: tl.constexpr,
    AGAIN: tl.constexpr,
) -> None:
    """The totals and sizes of each segment or, `AGAIN`, the totals of the rows that need their scales."""
    tiles = tl.cdiv(rows.total, ROWS)
    segment = tl.program_id(0) // tiles
    row = tl.program_id(0) % tiles * ROWS + along(ROWS, 0, 2)
    exists = row < rows.total
    pair = _pair_of_rows(x, y, row, rows, depth)
    params = working_params(params, METRIC)
    start = segment.to(depth.total.dtype) * length
    stop = tl.minimum(start + length, depth.total)
    parts += row * segments + segment
    if AGAIN:
        if any_of(tl.load(is_scaled + row, exists, 0)):
            scales = load_state(state + row, rows.total, exists, METRIC)[1]
            totals = sweep(pair, start, stop, scales, params, METRIC, WALK, True, False)[0]
            store_state(parts, rows.total * segments, totals, exists)
    else:
        scales = unit_scales(METRIC)
        totals, sizes = sweep(pair, start, stop, scales, params, METRIC, WALK, True, METRIC.scale_count > 0)
        store_state(parts, rows.total * segments, joined(totals, sizes), exists)


@jit
def merge_segments(
    parts: Block,
    out: Block,
    state: Block,
    is_scaled: Block,
    count: Block,
    segments: Block,
    params: Blocks,
    METRIC: tl.constexpr,
    ROWS: tl.constexpr,
    SEGMENTS: tl.constexpr,
    AGAIN: tl.constexpr,
) -> None:
    row = tl.program_id(0) * ROWS + along(ROWS, 0, 2)
    segment = along(SEGMENTS, 1, 2)
    exists = row < count
    params = working_params(params, METRIC)
    if AGAIN:
        exists &= tl.load(is_scaled + row, exists, 0) != 0
    is_part = exists & (segment < segments)
    totals, sizes = load_state(parts + row * segments + segment, count * segments, is_part, METRIC)
    totals = [sum_lanes(tl.where(is_part, total, 0.0), METRIC.is_angle) for total in totals]
    scales = ()
    if AGAIN:
        scales = load_state(state + row, count, exists, METRIC)[1]
    elif METRIC.scale_count > 0:
        sizes = [fold_sizes(tl.where(is_part, size, METRIC.no_size), 1, METRIC) for size in sizes]
        is_suspect = exists if METRIC.is_extreme else METRIC.suspect(totals, params)
        scales, needs_scales = needed_scales(is_suspect, sizes, params, METRIC)
        tl.store(is_scaled + row, needs_scales.to(tl.int32), exists)
    tl.store(out + row, METRIC.finish(totals, scales, params), exists)
    # Every thread has read the scales before any writes them back.
    tl.debug_barrier()
    store_state(state + row, count, joined(totals, scales), exists)


class Spread(NamedTuple):
    """A group of axes with the strides of everything that the backward pass touches."""

    total: int
    shape: Any
    x: Any
    y: Any
    dx: Any
    dy: Any
    grad: Any
    state: Any


@jit
def _store_slopes(target: Block, slopes: Block, mask: Block, is_first_copy: Block, IS_SUMMED: tl.constexpr) -> None:
    if IS_SUMMED:
        tl.store(target, tl.sum(slopes, 1, keep_dims=True), is_first_copy)
    else:
        tl.store(target, slopes, mask)


@jit
def spread_gradient(
    x: Block,
    y: Block,
    state: Block,
    grad: Block,
    dx: Block,
    dy: Block,
    rows: Blocks,
    copies: Blocks,
    depth: Blocks,
    params: Blocks,
    METRIC: tl.constexpr,
    ROWS: tl.constexpr,
    COPIES: tl.constexpr,
    DEPTH: tl.constexpr,
    SUMMED: tl.constexpr,
) -> None:
    """`copies` are the axes along which the input named `SUMMED` is broadcast.

    Its gradient is summed over a tile's copies, and gets a whole array for each tile of them.
    """
    program = tl.program_id(0)
    depth_tiles = tl.cdiv(depth.total, DEPTH).to(tl.int32)
    row_tiles = tl.cdiv(rows.total, ROWS).to(tl.int32)
    k = (program % depth_tiles).to(depth.total.dtype) * DEPTH + along(DEPTH, 2, 3)
    row = (program // depth_tiles % row_tiles).to(rows.total.dtype) * ROWS + along(ROWS, 0, 3)
    copy_tile = program // depth_tiles // row_tiles
    copy = copy_tile.to(copies.total.dtype) * COPIES + along(COPIES, 1, 3)
    exists = (row < rows.total) & (copy < copies.total)
    is_coordinate = (row < rows.total) & (k < depth.total)
    mask = exists & is_coordinate
    params = working_params(params, METRIC)

    x += offset_of(row, rows.shape, rows.x) + offset_of(copy, copies.shape, copies.x)
    x_values = tl.load(x + offset_of(k, depth.shape, depth.x), mask, 0).to(METRIC.dtype)
    if y is None:
        y_values = tl.full((), 0.0, METRIC.dtype)
    else:
        y += offset_of(row, rows.shape, rows.y) + offset_of(copy, copies.shape, copies.y)
        y_values = tl.load(y + offset_of(k, depth.shape, depth.y), mask, 0).to(METRIC.dtype)
    grad += offset_of(row, rows.shape, rows.grad) + offset_of(copy, copies.shape, copies.grad)
    upstream = tl.load(grad, exists, 0.0)
    place = offset_of(row, rows.shape, rows.state) + offset_of(copy, copies.shape, copies.state)
    totals, scales = read_state(state, place, rows.total.to(tl.int64) * copies.total, exists, upstream, METRIC)
    slopes = item_slopes(
        x_values, y_values, METRIC.weights(upstream, totals, scales, params), scales, params, METRIC, -1
    )

    whole_array = copy_tile.to(tl.int64) * rows.total * depth.total
    if dx is not None:
        dx += whole_array if SUMMED == "x" else offset_of(copy, copies.shape, copies.dx)
        dx += offset_of(row, rows.shape, rows.dx) + offset_of(k, depth.shape, depth.dx)
        _store_slopes(dx, tl.where(upstream == 0.0, 0.0, slopes[0]), mask, is_coordinate, SUMMED == "x")
    if dy is not None:
        dy += whole_array if SUMMED == "y" else offset_of(copy, copies.shape, copies.dy)
        dy += offset_of(row, rows.shape, rows.dy) + offset_of(k, depth.shape, depth.dy)
        _store_slopes(dy, tl.where(upstream == 0.0, 0.0, slopes[1]), mask, is_coordinate, SUMMED == "y")
