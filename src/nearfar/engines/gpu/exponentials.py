"""The kernels of log-sum-exp: each row's sum of exponentials, and each pair's share of its gradient.

A warp keeps a few *own* rows for each thread and passes over the other rows. Where own rows are few,
the warp shares them, and its threads lie across the other rows. Blocks are (threads, own rows, other
rows), laid out as in `direct`. Short rows are measured as they pass. The values of long ones are read
from a block that the kernels over all pairs have made.

Both passes get an exponent from `_terms`, so they get the same bits.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton.language as tl

from nearfar.engines.gpu import arithmetic
from nearfar.engines.gpu.coordinates import each_item
from nearfar.engines.gpu.language import (
    LAST_REGISTER_AXIS,
    THREAD_AXIS,
    Block,
    Blocks,
    along,
    jit,
    offset_of,
    registers,
    threads,
)
from nearfar.engines.gpu.sums import (
    Rows,
    Walk,
    carry_each,
    evaluate,
    joined,
    load_coordinates,
    repeated,
    sweep,
    unit_scales,
    working_params,
)
from nearfar.engines.gpu.tiles import item_start

WARP = tl.constexpr(32)
# A sum's peak follows only an exponent that passes it by this much. What was summed before then shrinks
# so far that the roundings of many such moves cannot add up.
_MARGIN = tl.constexpr(4.0)
# Steps between carries: within the 167 roundings that a float32 value may be off, and the 1,677 of a gradient.
SUM_STEPS = 64
SHARE_STEPS = 1024


@dataclass(frozen=True)
class Tile:
    own: int  # rows of a thread
    others: int  # that a thread takes at a step
    is_across: bool
    steps: int  # between carries
    walk: Walk | None  # None where the values are given
    unroll: int = 1

    @property
    def rows(self) -> int:
        return self.own * (1 if self.is_across else WARP.value)

    @property
    def step(self) -> int:
        return self.others * (WARP.value if self.is_across else 1)


class Steps(NamedTuple):
    """The strides of each input, with None for those that it lacks or that are known."""

    x: Any
    y: Any
    block: Any  # of the values
    scale: Any
    bias: Any
    grad: Any


@jit
def _largest(like: Block) -> Block:
    return arithmetic.constant(like, (2 - 2.0**-23) * 2.0**127, (2 - 2.0**-52) * 2.0**1023)


@jit
def _exp(value: Block) -> Block:
    """In float32 one product and one instruction, which flushes a subnormal result."""
    return tl.exp(value) if value.dtype == tl.float64 else tl.exp2(value * 1.4426950408889634)


@jit
def _place(program: Block, items: Block, own_count: Block, TILE: tl.constexpr) -> Blocks:
    """A program's batch item, its split of the other rows, its own rows, and the other rows within a step."""
    tiles = tl.cdiv(own_count, TILE.rows).to(tl.int32)
    top = (program % tiles).to(own_count.dtype) * TILE.rows
    own, others = registers(TILE.own, 0, 3), registers(TILE.others, 1, 3)
    if TILE.is_across:
        others = others * WARP + threads(WARP, 3)
    else:
        own = own * WARP + threads(WARP, 3)
    return program // tiles % items, program // tiles // items, top + own.to(tl.int64), others.to(tl.int64)


@jit
def _rows(
    matrix: Block, strides: Blocks, item: Block, row: Block, exists: Block, sizes: Blocks, TILE: tl.constexpr
) -> Blocks:
    """Without a stride, rows follow each other, and a step's loads differ only in their immediate offsets."""
    offset = row * TILE.walk.length if strides.row is None else row * strides.row
    return Rows(item_start(matrix, strides, item, sizes) + offset, exists, (strides.column,))


@jit
def _terms(
    inputs: Blocks,
    item: Block,
    i: Block,
    j: Block,
    scale: Block,
    params: Blocks,
    METRIC: tl.constexpr,
    TILE: tl.constexpr,
    KEEP: tl.constexpr,
) -> Blocks:
    """Each pair's exponent, whether it counts, its value and, where that is measured here, its rows and state.

    The exponent of a pair that does not count is -inf or NaN.
    """
    x, y, values, bias, steps, sizes = inputs
    is_row, is_column = i.to(sizes.n.dtype) < sizes.n, j.to(sizes.m.dtype) < sizes.m
    offset = tl.where(is_column, tl.zeros((), METRIC.dtype), float("-inf"))
    if bias is not None:
        offset = tl.load(item_start(bias, steps.bias, item, sizes) + j * steps.bias.column, is_column, float("-inf"))
    counts = offset != float("-inf")
    measured: Blocks = ()
    if values is not None:
        values = item_start(values, steps.block, item, sizes)
        value = tl.load(values + i * steps.block.row + j, is_row & is_column, 0.0)
    else:
        x_rows = _rows(x, steps.x, item, i, is_row, sizes, TILE)
        pair = (x_rows, _rows(y, steps.y, item, j, is_column, sizes, TILE), (sizes.d,))
        if METRIC.is_sum_of_squares:
            # What underflow takes from so few squares is within the tolerance, even times the largest scale.
            scales = unit_scales(METRIC)
            totals = sweep(pair, 0, sizes.d, scales, params, METRIC, TILE.walk, True, False)[0]
            value = METRIC.finish(totals, scales, params)
        else:
            value, totals, scales = evaluate(pair, sizes.d, counts & is_row, params, METRIC, TILE.walk, KEEP)
        measured = (pair, totals, scales)
    return arithmetic.fma(value, scale, offset), counts, value, measured


@jit
def sum_exponentials(
    x: Block,
    y: Block,
    values: Block,
    scale: Block,
    bias: Block,
    partials: Block,
    steps: Blocks,
    items: Block,
    length: Block,
    sizes: Blocks,
    params: Blocks,
    METRIC: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Each split of `length` rows of y gives every row of x a peak and a total."""
    item, split, i, others = _place(tl.program_id(0), items, sizes.n, TILE)
    inputs, params = (x, y, values, bias, steps, sizes), working_params(params, METRIC)
    factor = tl.load(scale + offset_of(item, sizes.batch, steps.scale))
    start = split.to(sizes.m.dtype) * length
    stop = tl.minimum(start + length, sizes.m)
    total = tl.zeros((i + threads(WARP, 3)).shape, tl.float64)
    peak = tl.broadcast_to(-_largest(factor), total.shape)
    for chunk in range(start, stop, TILE.step * TILE.steps):
        part, first_peak = tl.zeros_like(peak), peak
        for first in range(chunk, tl.minimum(chunk + TILE.step * TILE.steps, stop), TILE.step):
            exponent, counts = _terms(inputs, item, i, first + others, factor, params, METRIC, TILE, False)[:2]
            # The compiler would turn an `if` into selections, which cost every pair an instruction.
            for _ in range(tl.sum((~counts).to(tl.int32))):
                exponent = tl.where(counts, exponent, float("-inf"))
            highest = tl.max(exponent, LAST_REGISTER_AXIS, keep_dims=True)
            raised = tl.where(highest > peak + _MARGIN, tl.minimum(highest, _largest(peak)), peak)
            terms = _exp(exponent - raised)
            part, peak = part * _exp(peak - raised) + tl.sum(terms, LAST_REGISTER_AXIS, keep_dims=True), raised
        total = total * _exp(first_peak - peak) + part
    if TILE.is_across:
        own_peak, peak = peak, tl.max(peak, THREAD_AXIS, keep_dims=True)
        total = tl.sum(total * _exp(own_peak - peak), THREAD_AXIS, keep_dims=True)
    partials += (split.to(tl.int64) * 2 * items + item) * sizes.n + i
    tl.store(partials, peak, i < sizes.n)
    tl.store(partials + items.to(tl.int64) * sizes.n, total, i < sizes.n)


@jit
def merge_sums(
    partials: Block, out: Block, merged: Block, size: Block, count: Block, AT_ONCE: tl.constexpr, ROWS: tl.constexpr
) -> None:
    """From `count` arrays of peaks and totals to one, and to the result."""
    row = tl.program_id(0).to(size.dtype) * ROWS + along(ROWS, 1, 2)
    peaks = tl.full((AT_ONCE, ROWS), float("-inf"), partials.dtype.element_ty)
    for first in range(0, count, AT_ONCE):
        partial = first + along(AT_ONCE, 0, 2)
        mask = (row < size) & (partial < count)
        peaks = tl.maximum(peaks, tl.load(partials + partial.to(tl.int64) * 2 * size + row, mask, float("-inf")))
    peak = tl.max(peaks, 0, keep_dims=True)
    totals = tl.zeros((AT_ONCE, ROWS), tl.float64)
    for first in range(0, count, AT_ONCE):
        partial = first + along(AT_ONCE, 0, 2)
        mask, places = (row < size) & (partial < count), partials + partial.to(tl.int64) * 2 * size + row
        totals += tl.load(places + size, mask, 0.0) * _exp(tl.load(places, mask, float("-inf")) - peak)
    total = tl.sum(totals, 0, keep_dims=True)
    tl.store(out + row, peak + tl.log(total), row < size)
    if merged is not None:
        tl.store(merged + row, peak, row < size)
        tl.store(merged + size + row, total, row < size)


@jit
def _slopes(
    share: Block, measured: Blocks, params: Blocks, METRIC: tl.constexpr, TILE: tl.constexpr, SIDE: tl.constexpr
) -> Blocks:
    """By each item of x or of y, as `SIDE` is 0 or 1."""
    pair, totals, scales = measured
    weights = METRIC.weights(share, totals, scales, params)
    slopes: Blocks = ()
    for first in tl.static_range(0, TILE.walk.length, METRIC.width):
        k = tl.full((), first, tl.int32)
        x = load_coordinates(pair[0], k, True, pair[2], METRIC, 1)
        y = load_coordinates(pair[1], k, True, pair[2], METRIC, 1)
        slopes = joined(slopes, each_item(METRIC.slopes(x, y, weights, scales, params)[SIDE], METRIC))
    return slopes


@jit
def spread_shares(
    x: Block,
    y: Block,
    values: Block,
    scale: Block,
    bias: Block,
    residual: Block,
    grad: Block,
    shares: Block,
    gradient: Block,
    dscale: Block,
    dbias: Block,
    steps: Blocks,
    items: Block,
    length: Block,
    sizes: Blocks,
    params: Blocks,
    METRIC: tl.constexpr,
    TILE: tl.constexpr,
    SIDE: tl.constexpr,
) -> None:
    """The own rows are those of x or of y, as `SIDE` is 0 or 1. Each split gets partial gradients of its own.

    It writes only what it has a buffer for: the `shares` themselves, where another kernel is to turn them
    into gradients; the own rows' `gradient`; one number of `dscale`; and for y, `dbias`.
    """
    own_count, other_count = (sizes.m, sizes.n) if SIDE == 1 else (sizes.n, sizes.m)
    item, split, own, others = _place(tl.program_id(0), items, own_count, TILE)
    inputs, params = (x, y, values, bias, steps, sizes), working_params(params, METRIC)
    factor = tl.load(scale + offset_of(item, sizes.batch, steps.scale))
    grad, residual = item_start(grad, steps.grad, item, sizes), residual + item.to(tl.int64) * sizes.n
    start = split.to(other_count.dtype) * length
    stop = tl.minimum(start + length, other_count)
    D: tl.constexpr = 0 if gradient is None else TILE.walk.length
    # Of the shares, of their products with the values, and of the slopes. The compiler drops those that are not stored.
    sums = repeated(tl.zeros((own + others).shape, METRIC.dtype), 2 + D)
    parts = sums
    for chunk in range(start, stop, TILE.step * TILE.steps):
        end = tl.minimum(chunk + TILE.step * TILE.steps, stop)
        for first in tl.range(chunk, end, TILE.step, loop_unroll_factor=TILE.unroll):
            i, j = (first + others, own) if SIDE == 1 else (own, first + others)
            exponent, counts, value, measured = _terms(
                inputs, item, i, j, factor, params, METRIC, TILE, METRIC.reads_state
            )
            is_row = i.to(sizes.n.dtype) < sizes.n
            upstream, peak = tl.load(grad + i * steps.grad.column, is_row, 0.0), tl.load(residual + i, is_row, 0.0)
            total = tl.load(residual + items.to(tl.int64) * sizes.n + i, is_row, 1.0)
            share = upstream / total * _exp(exponent - peak)
            # A subnormal share would send its pair from the product to the direct kernel.
            is_nothing = (tl.abs(share) < arithmetic.constant(share, 2.0**-126, 2.0**-1022)) | (
                exponent == float("-inf")
            )
            is_used = counts & (upstream != 0.0) & ~is_nothing
            if shares is not None:
                place = (item.to(tl.int64) * sizes.n + i) * sizes.m + j
                tl.store(shares + place, tl.where(is_used, share, 0.0), is_row & (j < sizes.m))
            terms = (share, share * value)
            if gradient is not None:
                terms = joined(terms, _slopes(share, measured, params, METRIC, TILE, SIDE))
            added: Blocks = ()
            for k in tl.static_range(2 + D):
                added += (tl.where(is_used, parts[k] + terms[k], parts[k]),)
            parts = added
        sums, parts = carry_each(sums, parts)
    if TILE.is_across:
        sums = [tl.sum(one, THREAD_AXIS, keep_dims=True) for one in sums]

    slot = (split.to(tl.int64) * items + item) * own_count + own
    for k in tl.static_range(D):
        # Scaling the shares instead could take them out of range.
        tl.store(gradient + slot * D + k, tl.where(sums[2 + k] == 0.0, 0.0, sums[2 + k] * factor), own < own_count)
    if dbias is not None:
        tl.store(dbias + slot, sums[0], own < own_count)
    if dscale is not None:
        tiles = tl.cdiv(own_count, TILE.rows)
        tl.store(dscale + (split.to(tl.int64) * tiles + tl.program_id(0) % tiles) * items + item, tl.sum(sums[1]))
