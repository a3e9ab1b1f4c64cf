"""Prepares rows for the tensor cores: centred, split into two halves of 16 bits, and measured.

A packed row is its high halves and then its low halves, each padded with zeros to whole steps of
the product; float64 rows are kept whole. A row that is not finite or is of extreme size is packed
as zeros with a square of NaN, which fails every guard, so that its pairs go to the direct kernels.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton.language as tl

from nearfar.engines.gpu import arithmetic
from nearfar.engines.gpu.direct import PADDED_ROWS, padded_rows
from nearfar.engines.gpu.formulas import bound
from nearfar.engines.gpu.language import Block, Blocks, along, as_bits, jit
from nearfar.engines.gpu.layouts import ceil_div, covering
from nearfar.engines.gpu.programs import Buffer, Length, item_bytes
from nearfar.engines.gpu.sums import working_params
from nearfar.engines.gpu.tiles import Pairs, item_start
from nearfar.metrics import angles

unit_factor = bound(angles.unit_factor)
is_suspect_square = bound(angles.is_suspect_square)

# The mean of this many rows is within a tenth of a deviation of the true one, which is all that a centre needs.
_SAMPLES = tl.constexpr(128)
_CENTRE_DEPTH = tl.constexpr(32)
# Elements in a tile: 8 for each thread.
_TILE = 1024
# A warp's widest read of 16-bit halves.
_MOST_DEPTH = 256
# Each packed row has four numbers, each kind in a plane of its own.
SQUARE = tl.constexpr(0)
FACTOR = tl.constexpr(1)  # takes the packed row back to its size, or to unit length for an angle
IS_SPLIT = tl.constexpr(2)  # whether any low half is not zero
FINGERPRINT = tl.constexpr(3)  # for an angle: bits that equal rows share


class Packed(NamedTuple):
    rows: Buffer
    measures: Buffer


@dataclass(frozen=True)
class _Tile:
    rows: int
    depth: int
    may_be_whole: bool


@jit
def find_centre(y: Block, centre: Block, strides: Blocks, sizes: Blocks) -> None:
    """Any centre is correct, and one near the mean lets the most pairs pass the guard."""
    depth_tiles = tl.cdiv(sizes.d, _CENTRE_DEPTH)
    item = tl.program_id(0) // depth_tiles
    k = tl.program_id(0) % depth_tiles * _CENTRE_DEPTH + along(_CENTRE_DEPTH, 1, 2)
    row = along(_SAMPLES, 0, 2).to(tl.int64) * sizes.m // _SAMPLES
    y = item_start(y, strides, item, sizes) + row * strides.row + k.to(tl.int64) * strides.column
    values = tl.load(y, k < sizes.d, 0).to(centre.dtype.element_ty)
    values = tl.where(tl.abs(values) < arithmetic.constant(values, 2.0**30, 2.0**250), values, 0.0)
    mean = tl.sum(values, 0, keep_dims=True) / _SAMPLES
    if y.dtype.element_ty.primitive_bitwidth <= 16:
        # Narrow values need no low halves until they are centred, so only a real offset is removed.
        variance = tl.sum((values - mean) * (values - mean), 0, keep_dims=True) / _SAMPLES
        mean = tl.where(4.0 * mean * mean > variance, mean.to(y.dtype.element_ty).to(mean.dtype), 0.0)
    tl.store(centre + item.to(tl.int64) * sizes.d + k, mean, k < sizes.d)


@jit
def centred(starts: Block, step: Block, centre: Block, k: Block, exists: Block, d: Block, DTYPE: tl.constexpr) -> Block:
    values = tl.load(starts + k.to(tl.int64) * step, exists & (k < d), 0).to(DTYPE)
    if centre is not None:
        values -= tl.load(centre + k, exists & (k < d), 0.0)
    return values


@jit
def _pack(
    side: Blocks,
    centre: Block,
    tile: Block,
    width: Block,
    sizes: Blocks,
    params: Blocks,
    METRIC: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    matrix, strides, count, packed, measures, plane = side
    HALF: tl.constexpr = packed.dtype.element_ty
    item_tiles = tl.cdiv(count, PADDED_ROWS) * (PADDED_ROWS // TILE.rows)
    item = tile // item_tiles
    row = tile % item_tiles * TILE.rows + along(TILE.rows, 0, 2)
    slot = tile.to(tl.int64) * TILE.rows + along(TILE.rows, 0, 2)
    lanes = along(TILE.depth, 1, 2)
    starts = item_start(matrix, strides, item, sizes) + row.to(tl.int64) * strides.row
    if centre is not None:
        centre += item.to(tl.int64) * sizes.d

    squares = tl.zeros((TILE.rows, TILE.depth), tl.float64)
    fingerprint = as_bits(tl.zeros((TILE.rows, TILE.depth), METRIC.dtype))
    for first in range(0, sizes.d, TILE.depth):
        values = centred(starts, strides.column, centre, first + lanes, row < count, sizes.d, METRIC.dtype)
        # Integer sums do not depend on their order.
        fingerprint += tl.where(values == 0.0, 0, as_bits(values)) * (2 * (first + lanes) + 1)
        squares += values.to(tl.float64) * values.to(tl.float64)
        if METRIC.dtype == tl.float64:
            # A row whose square underflows must not pass for the zero row.
            squares = tl.where(
                (squares == 0.0) & (values != 0.0), arithmetic.constant(squares, 0.0, 2.0**-1000), squares
            )
    wide_square = tl.sum(squares, 1, keep_dims=True)
    is_zero, square = wide_square == 0.0, wide_square.to(METRIC.dtype)
    least = arithmetic.constant(square, 2.0**-60, 2.0**-500)
    is_ordinary = (square >= least) & (square * least <= 1.0)
    factor = tl.full(square.shape, 1.0, METRIC.dtype)
    if METRIC.is_angle:
        is_ordinary &= ~is_suspect_square(square, params)
        factor = tl.where(is_ordinary, unit_factor(square, factor, params), 0.0)
    if tl.float16 == HALF:
        # A power of two that takes the norm to between 2^14 and 2^15, the top of float16's range.
        octaves = ((tl.where(is_ordinary, square, 1.0).to(tl.int32, bitcast=True) >> 23) - 127 >> 1) - 14
        lift = (127 - octaves << 23).to(tl.float32, bitcast=True)
        factor *= (127 + octaves << 23).to(tl.float32, bitcast=True)
    else:
        lift = factor
        factor = tl.full(square.shape, 1.0, METRIC.dtype)

    largest_low = tl.zeros((TILE.rows, TILE.depth), tl.float32)
    packed += slot * width * (1 if tl.float64 == HALF else 2)
    for first in range(0, width, TILE.depth):
        k = first + lanes
        values = centred(starts, strides.column, centre, k, (row < count) & is_ordinary, sizes.d, METRIC.dtype)
        high = (values * lift).to(HALF)
        tl.store(packed + k, high, k < width)
        if tl.float64 != HALF:
            low = values * lift - high.to(tl.float32)
            tl.store(packed + width + k, low.to(HALF), k < width)
            largest_low = tl.maximum(largest_low, tl.abs(low))
    tl.store(measures + SQUARE * plane + slot, tl.where(is_ordinary | is_zero, square, float("nan")))
    tl.store(measures + FACTOR * plane + slot, factor)
    if METRIC.is_angle:
        bits = tl.sum(fingerprint, 1, keep_dims=True)
        tl.store(measures + FINGERPRINT * plane + slot, bits.to(METRIC.dtype, bitcast=True))
    if TILE.may_be_whole:
        tl.store(measures + IS_SPLIT * plane + slot, (tl.max(largest_low, 1, keep_dims=True) > 0.0).to(tl.float32))


@jit
def pack_rows(
    x: Block,
    y: Block,
    centre: Block,
    x_packed: Block,
    x_measures: Block,
    y_packed: Block,
    y_measures: Block,
    counters: Block,
    x_strides: Blocks,
    y_strides: Blocks,
    plane: Block,
    x_tiles: Block,
    width: Block,
    sizes: Blocks,
    params: Blocks,
    METRIC: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    tile = tl.program_id(0)
    params = working_params(params, METRIC)
    if counters is not None:
        tl.store(counters + tl.arange(0, 2), 0, tile == 0)
    if tile < x_tiles:
        _pack((x, x_strides, sizes.n, x_packed, x_measures, plane), centre, tile, width, sizes, params, METRIC, TILE)
    else:
        tile -= x_tiles
        _pack((y, y_strides, sizes.m, y_packed, y_measures, plane), centre, tile, width, sizes, params, METRIC, TILE)


def is_narrow(pairs: Pairs) -> bool:
    """Whether the inputs' values fit the high halves alone, unless they are centred."""
    return max(item_bytes(pairs.x.buffer.type_name), item_bytes(pairs.y.buffer.type_name)) <= 2


def measure_plane(pairs: Pairs) -> Length:
    return Length(sum(padded_rows(pairs)))


def launch_centre(pairs: Pairs, centre: Buffer) -> None:
    """Of y, for each batch item."""
    count = pairs.items * ceil_div(pairs.sizes.d, _CENTRE_DEPTH.value)
    pairs.program.launch(find_centre, count, (pairs.y.buffer, centre), pairs.y.strides, pairs.sizes)


def launch_packing(pairs: Pairs, half_type: str, width: int, counters: Buffer | None = None) -> tuple[Packed, Packed]:
    """Packs x and y into rows of `width` coordinates. It also clears two `counters`, which spares a launch."""
    program, job, d = pairs.program, pairs.job, pairs.sizes.d
    centre = None
    if pairs.formula().is_gap:
        centre = program.scratch(pairs.items * d, job.working_type)
        launch_centre(pairs, centre)

    x_rows, y_rows = padded_rows(pairs)
    type_name, halves = ("float64", 1) if job.working_type == "float64" else (half_type, 2)
    measures = program.scratch(4 * measure_plane(pairs), job.working_type)
    x = y = Packed(program.scratch(x_rows * width * halves, type_name), measures)
    if y_rows:
        y = Packed(program.scratch(y_rows * width * halves, type_name), measures.after(x_rows))
    depth = covering(width, _MOST_DEPTH if width % _MOST_DEPTH == 0 else _MOST_DEPTH // 2, least=32)
    tile = _Tile(_TILE // depth // (3 - halves), depth, type_name == "float16" and is_narrow(pairs))
    program.launch(
        pack_rows,
        (x_rows + y_rows) // tile.rows,
        (pairs.x.buffer, pairs.y.buffer, centre, *x, *y, counters),
        *(pairs.x.strides, pairs.y.strides, measure_plane(pairs), x_rows // tile.rows, Length(width)),
        *(pairs.sizes, job.params, pairs.formula(), tile),
    )
    return x, y
