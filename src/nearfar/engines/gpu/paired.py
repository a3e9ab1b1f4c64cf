"""The paired pattern: which kernels a job runs, and on which tiles."""

import math
from functools import lru_cache
from typing import NamedTuple

from nearfar.engines.gpu import paired_kernels as kernels
from nearfar.engines.gpu import programs
from nearfar.engines.gpu.formulas import formula
from nearfar.engines.gpu.layouts import Layout, ceil_div, contiguous_strides, covering, dense_strides, layout_of, merged
from nearfar.engines.gpu.partials import add_partials
from nearfar.engines.gpu.programs import Buffer, Length, Program, item_bytes
from nearfar.engines.gpu.sums import walk
from nearfar.engines.job import Array, Job, Shape


class Tile(NamedTuple):
    rows: int
    depth: int


# Bytes of one input in a tile: 64 for each of 128 threads, which keeps enough loads in flight.
TILE_BYTES = 8192
# A warp reads this much of a contiguous axis in one instruction.
WARP_BYTES = 512
# Rows up to this long get a thread each, which spares the sum across threads.
SHORT_ROW = 4
SHORT_ROWS_PER_TILE = 256
# Adjacent rows that fill a cache line.
LEAST_ADJACENT_ROWS = 32
# Programs for each processor that fill the card.
WAVE = 8
# A program that takes this many steps costs about as much as the launches that would share them out.
MOST_STEPS_ALONE = 24
LEAST_SEGMENT_STEPS = 4
# So many are merged in one tile.
MOST_SEGMENTS = 1024
# A broadcast input's gradient shrinks by this much in the tile, before it goes to memory.
LEAST_COPIES = 16


TINY_TILE = Tile(4, 128)
# Steps of a program, and of all programs together, that end before the host has prepared its next call.
MOST_TINY_STEPS = 8
MOST_TINY_TILES = 2048


def _is_tiny(job: Job) -> bool:
    whole = _whole_shape(job)
    steps = ceil_div(math.prod(whole[axis] for axis in job.axes), TINY_TILE.depth)
    return steps <= MOST_TINY_STEPS and steps * ceil_div(math.prod(job.out_shape), TINY_TILE.rows) <= MOST_TINY_TILES


def _whole_shape(job: Job) -> Shape:
    other = job.x_shape if job.y_shape is None else job.y_shape
    rank = max(len(job.x_shape), len(other))
    pairs = zip(_padded(job.x_shape, rank), _padded(other, rank), strict=True)
    return tuple(second if first == 1 else first for first, second in pairs)


def _padded(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


def _broadcast_strides(shape: Shape | None, strides: Shape, whole: Shape) -> Shape:
    if shape is None:
        return (0,) * len(whole)
    pairs = zip(_padded(shape, len(whole)), _padded(strides, len(whole)), strict=True)
    return tuple(0 if length == 1 else stride for length, stride in pairs)


def _elements(job: Job) -> tuple[int, int]:
    """How many make a tile, and how many a warp reads at once. Narrow types widen in registers."""
    return TILE_BYTES // item_bytes(job.working_type), WARP_BYTES // max(item_bytes(job.x_type), 2)


def _tile(job: Job, count: int, d: int, rows_are_adjacent: bool, wave: int) -> Tile:
    size, run = _elements(job)
    if rows_are_adjacent:
        rows = covering(count, run, least=4)
        # Narrower tiles make more and shorter programs, which leave less of the card idle at the end.
        while rows > LEAST_ADJACENT_ROWS and count < rows * wave * 4 and d > size // rows:
            rows //= 2
        return Tile(rows, covering(d, size // rows, least=1))
    if d <= SHORT_ROW:
        return Tile(SHORT_ROWS_PER_TILE, 1)
    depth = covering(d, run, least=8)
    # With few rows, longer steps make more programs and shorter loops.
    while depth < min(d, size) and count * depth < wave * size:
        depth *= 2
    return Tile(size // depth, depth)


def _are_adjacent(rows: kernels.Axes | kernels.Spread, depth: kernels.Axes | kernels.Spread) -> bool:
    """Whether the next row is nearer in memory than the next coordinate."""
    row_step, depth_step = max(rows.x[-1], rows.y[-1]), max(depth.x[-1], depth.y[-1])
    return bool(rows.total > 1 and depth.total > 1 and 0 < row_step < depth_step)


def _inputs(program: Program, job: Job, x: Layout, y: Layout) -> tuple[Buffer, Buffer | None]:
    x_buffer, y_buffer = program.given(job.x_type, x[1]), program.given(job.y_type or job.x_type, y[1])
    return x_buffer, None if job.y_shape is None else y_buffer


@lru_cache(maxsize=1024)
def forward_program(job: Job, ordinal: int, x: Layout, y: Layout, keep: bool) -> Program:
    program = Program(programs.card(ordinal), _is_tiny(job))
    inputs = _inputs(program, job, x, y)
    out = program.result(job.out_shape, job.working_type)
    state = program.result(job.residual_shape, job.working_type) if keep and job.residual_shape else None

    whole = _whole_shape(job)
    strides = _broadcast_strides(job.x_shape, x[0], whole), _broadcast_strides(job.y_shape, y[0], whole)
    kept = [axis for axis in range(len(whole)) if axis not in job.axes]
    # The order of a sum is free, so it follows memory.
    reduced = sorted(job.axes, key=lambda axis: -strides[0][axis])
    rows, depth = (
        kernels.Axes(Length(math.prod(whole[axis] for axis in axes)), *merged(whole, axes, *strides))
        for axes in (kept, reduced)
    )
    wave = WAVE * program.card.processors
    tile = TINY_TILE if program.is_tiny else _tile(job, rows.total, depth.total, _are_adjacent(rows, depth), wave)
    tiles, steps = ceil_div(rows.total, tile.rows), ceil_div(depth.total, tile.depth)
    if 0 < 4 * tiles <= wave and steps > MOST_STEPS_ALONE:
        segments = min(wave // tiles, steps // LEAST_SEGMENT_STEPS, MOST_SEGMENTS)
        _reduce_in_segments(program, job, inputs, out, state, rows, depth, tile, ceil_div(steps, segments) * tile.depth)
    else:
        constants = formula(job.metric, job.working_type), walk(job, depth.total, tile.depth, 1), tile.rows
        program.launch(kernels.reduce_rows, tiles, (*inputs, out, state), rows, depth, job.params, *constants)
    return program


def _reduce_in_segments(
    program: Program,
    job: Job,
    inputs: tuple[Buffer, Buffer | None],
    out: Buffer,
    state: Buffer | None,
    rows: kernels.Axes,
    depth: kernels.Axes,
    tile: Tile,
    length: int,
) -> None:
    """A second round, in which programs mostly leave at once, redoes the rows that need scales."""
    metric, count, segments = job.metric, rows.total, ceil_div(depth.total, length)
    compiled = formula(metric, job.working_type)
    has_second_round = metric.scaling is not None and (state is not None or not compiled.is_extreme)
    state = state or program.scratch(metric.state_count * count, job.working_type)
    parts = program.scratch(metric.state_count * count * segments, job.working_type)
    is_scaled = program.scratch(count, "int32")
    lanes = 32 if segments <= 32 else MOST_SEGMENTS
    merged_rows = MOST_SEGMENTS // lanes
    for again in (False, True)[: 1 + has_second_round]:
        program.launch(
            kernels.reduce_segments,
            ceil_div(count, tile.rows) * segments,
            (*inputs, parts, state, is_scaled),
            *(rows, depth, segments, Length(length), job.params),
            *(compiled, walk(job, length, tile.depth, 1), tile.rows, again),
        )
        program.launch(
            kernels.merge_segments,
            ceil_div(count, merged_rows),
            (parts, out, state, is_scaled),
            *(count, segments, job.params, compiled, merged_rows, lanes, again),
        )


def _spread_axes(job: Job, x: Layout, y: Layout, grad: Layout) -> tuple[str, list[kernels.Spread]]:
    """Which input is broadcast, and the axes of the rows, of its copies and of the coordinates."""
    whole = _whole_shape(job)
    x_shape, y_shape = _padded(job.x_shape, len(whole)), _padded(job.y_shape or (), len(whole))
    summed = "x" if x_shape != whole else "y" if job.y_shape is not None and y_shape != whole else ""
    smaller = {"x": x_shape, "y": y_shape, "": whole}[summed]
    kept = [axis for axis in range(len(whole)) if axis not in job.axes]
    out_shape = tuple(1 if axis in job.axes else length for axis, length in enumerate(whole))
    by_axis = dict(zip(range(len(whole)) if len(grad[0]) == len(whole) else kept, grad[0], strict=True))
    strides = (
        _broadcast_strides(job.x_shape, x[0], whole),
        _broadcast_strides(job.y_shape, y[0], whole),
        _broadcast_strides(job.x_shape, dense_strides(job.x_shape, x[0]), whole),
        _broadcast_strides(job.y_shape, dense_strides(job.y_shape or (), y[0]), whole),
        tuple(by_axis[axis] if axis in kept else 0 for axis in range(len(whole))),
        _broadcast_strides(out_shape, contiguous_strides(out_shape), whole),
    )
    shared = [axis for axis in kept if smaller[axis] == whole[axis]]
    reduced = sorted(job.axes, key=lambda axis: -strides[0][axis])
    groups = shared, [axis for axis in kept if axis not in shared], reduced
    return summed, [
        kernels.Spread(Length(math.prod(whole[axis] for axis in axes)), *merged(whole, axes, *strides))
        for axes in groups
    ]


def _spread_tile(job: Job, rows: kernels.Spread, copies: kernels.Spread, depth: kernels.Spread) -> tuple[int, int, int]:
    size, run = _elements(job)
    copy_tile = covering(copies.total, LEAST_COPIES)
    if _are_adjacent(rows, depth):
        row_tile = covering(rows.total, min(run, size // copy_tile // job.metric.width))
        depth_tile = covering(depth.total, size // copy_tile // row_tile)
    else:
        depth_tile = covering(depth.total, min(run if depth.total % (2 * run) else 2 * run, size // copy_tile))
        depth_tile = covering(depth.total, size // copy_tile) if rows.total == 1 else depth_tile
        row_tile = covering(rows.total, size // copy_tile // depth_tile)
    copy_tile = covering(copies.total, size // row_tile // depth_tile)
    return row_tile, copy_tile, depth_tile


@lru_cache(maxsize=1024)
def backward_program(job: Job, ordinal: int, x: Layout, y: Layout, grad: Layout, needs: tuple[bool, bool]) -> Program:
    program = Program(programs.card(ordinal), _is_tiny(job))
    inputs = _inputs(program, job, x, y)
    state = program.given(job.working_type, False)
    upstream = program.given(job.working_type, grad[1])
    summed, (rows, copies, depth) = _spread_axes(job, x, y, grad)

    tiny_tile = (1, TINY_TILE.rows, TINY_TILE.depth) if summed else (TINY_TILE.rows, 1, TINY_TILE.depth)
    row_tile, copy_tile, depth_tile = tiny_tile if program.is_tiny else _spread_tile(job, rows, copies, depth)
    copy_tiles = max(ceil_div(copies.total, copy_tile), bool(summed))

    targets: list[Buffer | None] = []
    pending = None
    sides = ("x", job.x_shape, job.x_type, x[0]), ("y", job.y_shape or (), job.y_type or job.x_type, y[0])
    for (name, shape, type_name, strides), is_needed in zip(sides, needs, strict=True):
        # A gradient follows its input's memory order, so that both are read and written in whole lines.
        order = dense_strides(shape, strides)
        is_reordered = order != contiguous_strides(shape)
        target = program.result(shape, type_name, order if is_reordered else None) if is_needed else None
        if target and name == summed and copy_tiles > 1:
            pending = program.scratch(copy_tiles * rows.total * depth.total, job.working_type), target
            target = pending[0]
        targets.append(target)
    program.launch(
        kernels.spread_gradient,
        ceil_div(rows.total, row_tile) * copy_tiles * ceil_div(depth.total, depth_tile),
        (*inputs, state if job.residual_shape else None, upstream, *targets),
        *(rows, copies, depth, job.params),
        *(formula(job.metric, job.working_type), row_tile, copy_tile, depth_tile, summed),
    )
    if pending:
        add_partials(program, *pending, rows.total * depth.total, copy_tiles)
    return program


def forward(job: Job, x: Array, y: Array | None, keep: bool) -> tuple[Array, Array | None]:
    y = x if y is None else y
    results = forward_program(job, x.get_device(), layout_of(x), layout_of(y), keep)(x, y)
    return results[0], results[1] if len(results) > 1 else None


def backward(
    job: Job, x: Array, y: Array | None, residual: Array | None, grad: Array, needs: tuple[bool, bool]
) -> tuple[Array | None, Array | None]:
    needs = needs[0], needs[1] and y is not None
    y = x if y is None else y
    program = backward_program(job, x.get_device(), layout_of(x), layout_of(y), layout_of(grad), needs)
    results = program(x, y, grad if residual is None else residual.contiguous(), grad)
    return results[0] if needs[0] else None, results[-1] if needs[1] else None
