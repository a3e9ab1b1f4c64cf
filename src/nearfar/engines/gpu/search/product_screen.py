"""Bounds for Euclidean, cosine and dot from one float16 product on the tensor cores.

Rows are packed once: lifted into float16's range, centred for a gap, made unit length for an angle.
Let v be a row after those steps in exact arithmetic, h its float16 copy, r >= |v - h| its measured
*residual*, and N >= |v|, |h| its *norm*. The tensor cores give P, within g |hx||hy| of hx.hy.
With e bounding the relative error of a float32 sum of squares and of the few steps after it:

    gap     |hx - hy|^2 >= (1 - g - e)(|hx|^2 + |hy|^2) - 2 P,   |vx - vy| >= |hx - hy| - rx - ry
    angle   the cosine is 1 - |vx - vy|^2 / 2, where a zero row is a unit vector on an axis of its own
    inner   vx.vy <= P + rx Ny + Nx ry + (g + e) Nx Ny

Each row has a *bias*, (1 - g - e) |h|^2 / 2 or 0, so a pair costs one subtraction and one minimum.
The rest is done once for a group, with the largest r and N among its rows, and `keys.least_key`
then allows for the ranking formula's own error. A row that float16 cannot hold has a bias of
-inf, so its group is always measured. One with NaN, which ranks last, has +inf.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import triton.language as tl

from nearfar.engines import bounds as rounding
from nearfar.engines.gpu import arithmetic
from nearfar.engines.gpu.direct import PADDED_ROWS
from nearfar.engines.gpu.language import Block, Blocks, along, jit
from nearfar.engines.gpu.layouts import ceil_div, covering, rounded_up
from nearfar.engines.gpu.packing import centred, is_suspect_square, unit_factor
from nearfar.engines.gpu.programs import Buffer, Length
from nearfar.engines.gpu.search import frames, keys
from nearfar.engines.gpu.search.frames import Frame
from nearfar.engines.gpu.search.tasks import Chunk, Groups, Provider, Space, Task, length_of
from nearfar.engines.gpu.sums import working_params
from nearfar.engines.gpu.tiles import Sizes, item_start, locate

# Up to this length g and e are below 1%, so 2% more covers the terms of higher order.
LONGEST_ROW = 2**16
_HIGHER_ORDERS = 1.02
# Rows that are packed together. In the corpus they share their largest residual and norm.
_BLOCK = tl.constexpr(16)
_STEP = 64  # coordinates: one cache line of halves
_UNIT_LIFT = tl.constexpr(2.0**14)
# A product with a subnormal factor might be aligned as if it were larger, so those join the residual.
_SMALLEST_HALF = tl.constexpr(2.0**-14)
_LARGEST_HALF = tl.constexpr(65504.0)
# More than underflow can hide of a residual.
_LEAST_RESIDUAL = tl.constexpr(2.0**-40)
_COLUMNS = tl.constexpr(128)


@dataclass(frozen=True)
class Tile:
    rows: int
    depth: int
    warps: int
    stages: int
    span: int = 1  # how many tiles of columns a program takes
    is_resident: bool = False  # whether one step is a whole row, so that the queries are loaded once
    group: int = 0
    registers: int | None = None


# Two programs fit a processor, so one's minima overlap the other's product.
STEPPING_TILE = Tile(128, 64, 4, 3)
RESIDENT_TILE = Tile(128, 128, 4, 2, span=8, is_resident=True)
# For few queries, where reading the corpus is all that counts.
FLAT_TILE = Tile(16, 64, 4, 4)


class Errors(NamedTuple):
    sums: float  # e
    product: float  # g + e
    steps: float  # |v - the row before it is rounded to float16| / |v|


class Packed(NamedTuple):
    halves: Buffer
    numbers: Buffer  # three planes: bias, residual and norm


@jit
def _row_factor(source: Blocks, d: Block, params: Blocks, METRIC: tl.constexpr, DEPTH: tl.constexpr) -> Blocks:
    """What takes a row to the lifted unit length, and whether it is zero. A row of extreme size is left to overflow."""
    starts, step, exists = source
    squares = tl.zeros((_BLOCK, DEPTH), METRIC.dtype)
    has_value = tl.zeros((_BLOCK, DEPTH), tl.int32)
    for first in range(0, d, DEPTH):
        values = centred(starts, step, None, first + along(DEPTH, 1, 2), exists, d, METRIC.dtype)
        squares += values * values
        has_value |= (values != 0.0).to(tl.int32)
    square = tl.sum(squares, 1, keep_dims=True)
    is_zero = tl.max(has_value, 1, keep_dims=True) == 0
    is_extreme = is_suspect_square(square, params) & ~is_zero
    factor = unit_factor(square, tl.full((), 1.0, METRIC.dtype), params) * _UNIT_LIFT
    return tl.where(is_extreme, 1.0, factor), is_zero, is_extreme


@jit
def pack_halves(
    matrix: Block,
    lengths: Block,
    centre: Block,
    lift: Block,
    halves: Block,
    numbers: Block,
    strides: Blocks,
    sizes: Blocks,
    chunk: Blocks,
    padded: Block,
    width: Block,
    errors: Blocks,
    is_shared: Block,
    params: Blocks,
    METRIC: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Packs a chunk of the `sizes.n` rows into `padded` rows of `width` halves for each item."""
    slot = tl.program_id(0).to(tl.int64) * _BLOCK + along(_BLOCK, 0, 2)
    item = chunk.first_item + tl.program_id(0) // (padded // _BLOCK)
    row = tl.program_id(0) % (padded // _BLOCK) * _BLOCK + along(_BLOCK, 0, 2)
    row += chunk.skipped.to(sizes.n.dtype) * PADDED_ROWS
    exists = row < length_of(lengths, item, sizes.n)
    starts = item_start(matrix, strides, item, sizes) + row.to(tl.int64) * strides.row
    if centre is not None:
        centre += item.to(tl.int64) * sizes.d
    if METRIC.is_angle:
        params = working_params(params, METRIC)
        factor, is_zero, is_extreme = _row_factor((starts, strides.column, exists), sizes.d, params, METRIC, DEPTH)
    else:
        factor = tl.load(lift + item)

    squares = tl.zeros((_BLOCK, DEPTH), tl.float32)
    losses = tl.zeros((_BLOCK, DEPTH), tl.float32)
    for first in range(0, width, DEPTH):
        k = first + along(DEPTH, 1, 2)
        values = (centred(starts, strides.column, centre, k, exists, sizes.d, METRIC.dtype) * factor).to(tl.float32)
        size = tl.abs(values)
        half = tl.where((size >= _SMALLEST_HALF) & (size <= _LARGEST_HALF), values, 0.0).to(tl.float16)
        tl.store(halves + slot * width + k, half)
        rounded = half.to(tl.float32)
        squares += rounded * rounded
        losses += (values - rounded) * (values - rounded)

    square, loss = tl.sum(squares, 1, keep_dims=True), tl.sum(losses, 1, keep_dims=True)
    is_last, is_wild = (loss != loss) | ~exists, loss > _LARGEST_HALF * _LARGEST_HALF / 2
    if METRIC.is_angle:
        is_wild |= is_extreme
        square = tl.where(is_zero, _UNIT_LIFT * _UNIT_LIFT, square)
    widened = 1.0 + tl.full((), errors.sums, tl.float32)
    residual = tl.sqrt(loss) * widened + _LEAST_RESIDUAL
    residual += (tl.sqrt(square) + residual) * tl.full((), errors.steps, tl.float32)
    norm = tl.where(is_last | is_wild, 0.0, (tl.sqrt(square) + residual) * widened)
    residual = tl.where(is_last | is_wild, 0.0, residual)
    bias = square * (0.5 - 0.5 * tl.full((), errors.product, tl.float32)) if METRIC.is_gap or METRIC.is_angle else 0.0
    plane = chunk.items.to(tl.int64) * padded
    tl.store(numbers + slot, tl.where(is_last, float("inf"), tl.where(is_wild, float("-inf"), bias)))
    tl.store(numbers + plane + slot, tl.where(is_shared != 0, tl.max(residual), residual))
    tl.store(numbers + 2 * plane + slot, tl.where(is_shared != 0, tl.max(norm), norm))


@jit
def _largest_shared(plane: Block, first_rows: Block, GROUP: tl.constexpr) -> Block:
    largest = tl.load(plane + first_rows)
    for row in tl.static_range(_BLOCK, GROUP, _BLOCK):
        largest = tl.maximum(largest, tl.load(plane + first_rows + row))
    return largest


@jit
def _group_bounds(
    best: Block, query: Blocks, group: Blocks, known: Blocks, METRIC: tl.constexpr, ORDER: tl.constexpr
) -> Block:
    """The module's inequalities, from the least bias - P in each group."""
    DTYPE: tl.constexpr = METRIC.dtype
    x_bias, x_residual, x_norm = query
    y_residual, y_norm = group
    scale, errors, slack, params = known
    score = best + x_bias
    one = tl.full((), 1.0, DTYPE)
    if METRIC.is_gap or METRIC.is_angle:
        # The factor covers the roundings of the root and of the subtraction.
        gap = tl.sqrt(tl.where(score > 0.0, score, 0.0)) * (2.0**0.5 * (1.0 - 2.0**-20)) - (x_residual + y_residual)
        gap = tl.where(gap > 0.0, gap, 0.0).to(DTYPE)
        if METRIC.is_angle:
            cosine = 1.0 - gap * gap * (0.5 / (_UNIT_LIFT * _UNIT_LIFT))
            key = keys.least_key(METRIC.finish((cosine, one, one), (one, one), params), one, slack, ORDER)
        else:
            key = keys.least_key(METRIC.finish((gap * gap,), (scale,), params), None, slack, ORDER)
    else:
        norms = x_norm * y_norm
        total = x_residual * y_norm + x_norm * y_residual + norms * tl.full((), errors.product, tl.float32) - score
        size = METRIC.finish((norms.to(DTYPE),), (scale, scale), params)
        key = keys.least_key(METRIC.finish((total.to(DTYPE),), (scale, scale), params), size, slack, ORDER)
    return tl.where((best == float("inf")) | (x_bias == float("inf")), keys.highest(key) - 1, key)


@jit
def screen_by_product(
    x: Block,
    x_numbers: Block,
    y: Block,
    y_numbers: Block,
    lift: Block,
    bounds: Block,
    is_any_open: Block,
    padded: Blocks,
    items: Block,
    chunk: Blocks,
    stride: Block,
    errors: Blocks,
    slack: Block,
    params: Blocks,
    METRIC: tl.constexpr,
    ORDER: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """`padded` holds the sizes of the packed rows. It also clears `is_any_open`, which spares a launch."""
    tl.store(is_any_open, 0, tl.program_id(0) == 0)
    own_item, top, start = locate(tl.program_id(0), padded, TILE.rows, _COLUMNS * TILE.span)
    item = (chunk.first_item + own_item).to(tl.int64)
    i = top + along(TILE.rows, 0, 2)
    x_slot = own_item.to(tl.int64) * padded.n + i
    x_plane, y_plane = chunk.items.to(tl.int64) * padded.n, items.to(tl.int64) * padded.m
    query = (
        tl.load(x_numbers + x_slot),
        tl.load(x_numbers + x_plane + x_slot),
        tl.load(x_numbers + 2 * x_plane + x_slot),
    )
    scale = tl.full((), 1.0, METRIC.dtype)
    if lift is not None:
        scale = arithmetic.divide(scale, tl.load(lift + item))
    known = (scale, errors, slack, working_params(params, METRIC))
    bounds += (own_item.to(tl.int64) * chunk.rows + i) * stride

    # The tensor cores give a thread two columns of every eight. In this order those are 32 adjacent rows.
    column = along(_COLUMNS, 1, 2)
    width = TILE.depth if TILE.is_resident else padded.d
    x += x_slot * width + along(TILE.depth, 1, 2)
    y += item * padded.m * width
    row = column // 2 % 4 * 32 + column // 8 * 2 + column % 2
    y_offsets = row * width + along(TILE.depth, 0, 2)
    y_numbers += item * padded.m
    if TILE.is_resident:
        x_halves = tl.load(x)
    stop = tl.minimum(start + _COLUMNS * TILE.span, padded.m) if TILE.span > 1 else start + _COLUMNS
    for left in range(start, stop, _COLUMNS):
        y_tile = y + tl.cast(left, tl.int64) * width + y_offsets
        bias = tl.load(y_numbers + left + row)
        if TILE.is_resident:
            products = tl.dot(x_halves, tl.load(y_tile))
        else:
            products = tl.zeros((TILE.rows, _COLUMNS), tl.float32)
            for first in range(0, width, TILE.depth):
                products = tl.dot(tl.load(x + first), tl.load(y_tile + first), products)
        scores = tl.permute(tl.reshape(products - bias, (TILE.rows, _COLUMNS // 8, 4, 2)), (0, 2, 1, 3))
        best = -tl.max(tl.reshape(scores, (TILE.rows, _COLUMNS // TILE.group, TILE.group)), 2)
        group = left // TILE.group + along(_COLUMNS // TILE.group, 1, 2)
        residual = _largest_shared(y_numbers + y_plane, group * TILE.group, TILE.group)
        norm = _largest_shared(y_numbers + 2 * y_plane, group * TILE.group, TILE.group)
        key = _group_bounds(best, query, (residual, norm), known, METRIC, ORDER)
        tl.store(bounds + group, key, (i < chunk.rows) & (group < stride))


def packed_width(d: int) -> int:
    return rounded_up(d, covering(d, _STEP, least=16))


def packed_bytes(rows: int, d: int) -> int:
    """Of one batch item, at most."""
    return rounded_up(rows, _COLUMNS.value) * (2 * packed_width(d) + 3 * 4)


def _errors(task: Task) -> Errors:
    """A sum of squares rounds a term at most width / 16 + 6 times, and a bias and a score cost 10 more.

    An angle's rows are scaled by the root of such a sum. Other rows are only centred and made float32.
    """
    unit, width = rounding.UNIT_ROUNDOFF["float32"], packed_width(task.pairs.sizes.d)
    sums = _HIGHER_ORDERS * (width / 16 + 16) * unit
    product = _HIGHER_ORDERS * width / 16 * rounding.tensor_core_step_error(task.program.card.capability)
    return Errors(sums, product + sums, sums if task.pairs.formula().is_angle else 4 * unit)


def _packed(task: Task, provider: Provider, items: int, rows: int) -> Packed:
    return Packed(
        provider((items, rows, packed_width(task.pairs.sizes.d)), "float16"), provider((3, items, rows), "float32")
    )


def provide(task: Task, provider: Provider) -> tuple[Frame, Packed]:
    """The prepared corpus."""
    metric = task.pairs.formula()
    frame = Frame(None, None) if metric.is_angle else frames.provide(task, provider, metric.is_gap)
    return frame, _packed(task, provider, task.pairs.items, rounded_up(task.pairs.sizes.m, _COLUMNS.value))


def _launch_packing(task: Task, frame: Frame, chunk: Chunk, padded: int, out: Packed, is_corpus: bool) -> None:
    """A program that prepares a corpus takes it as x too."""
    pairs, width = task.pairs, packed_width(task.pairs.sizes.d)
    task.program.launch(
        pack_halves,
        chunk.items * padded // _BLOCK.value,
        (pairs.x.buffer, task.x_lengths, *frame, *out),
        *(pairs.x.strides, pairs.sizes, chunk, padded, Length(width), _errors(task), int(is_corpus)),
        *(pairs.job.params, pairs.formula(), min(width, _STEP)),
    )


def launch_preparation(task: Task) -> None:
    frame, packed = provide(task, task.program.result)
    if frame.lift:
        frames.launch_frame(task, frame)
    m = task.pairs.sizes.m
    _launch_packing(task, frame, Chunk(0, task.pairs.items, 0, m), rounded_up(m, _COLUMNS.value), packed, True)


def _tile(task: Task, groups: Groups) -> Tile:
    _, n, _, d = task.pairs.sizes
    width = packed_width(d)
    tile = FLAT_TILE if n <= 2 * FLAT_TILE.rows else STEPPING_TILE
    if tile is STEPPING_TILE and width <= RESIDENT_TILE.depth:
        tile = RESIDENT_TILE
    return replace(tile, depth=min(tile.depth, width), group=1 << groups.shift)


@dataclass(frozen=True)
class ProductScreen:
    task: Task
    groups: Groups
    frame: Frame
    corpus: Packed
    queries: Packed
    tile: Tile

    def launch(self, chunk: Chunk, space: Space) -> None:
        task, pairs, tile = self.task, self.task.pairs, self.tile
        n, m = rounded_up(chunk.rows, tile.rows), rounded_up(pairs.sizes.m, _COLUMNS.value)
        _launch_packing(task, self.frame, chunk, n, self.queries, False)
        padded = Sizes((chunk.items,), Length(n), Length(m), Length(packed_width(pairs.sizes.d)))
        task.program.launch(
            screen_by_product,
            chunk.items * (n // tile.rows) * ceil_div(m, _COLUMNS.value * tile.span),
            (*self.queries, *self.corpus, self.frame.lift, space.bounds, space.is_any_open),
            *(padded, pairs.items, chunk, self.groups.stride, _errors(task), task.slack, pairs.job.params),
            *(pairs.formula(is_quick=True), task.order, tile),
            warps=tile.warps,
            stages=tile.stages,
            registers=tile.registers,
        )


def plan(task: Task, groups: Groups, prepared: tuple[Frame, Packed], largest: Chunk) -> ProductScreen:
    tile = _tile(task, groups)
    queries = _packed(task, task.scratch, largest.items, rounded_up(largest.rows, tile.rows))
    return ProductScreen(task, groups, *prepared, queries, tile)
