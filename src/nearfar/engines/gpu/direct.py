"""Any metric over all pairs, by its definition.

A *wide* tile gives each thread a small square of pairs in registers, so that a coordinate loaded
once serves several. Its blocks are (threads, row groups, rows, column groups, columns). Triton
keeps all axes but the threads' in registers, so nothing passes between threads. For large jobs
the inputs are first transposed into panels, where one load brings a coordinate of four rows.

A *deep* tile lays its threads along the coordinates. It reads the inputs where they lie, which
suits jobs that are too small or too narrow to repay a transposition.
"""

from dataclasses import dataclass, replace

import triton.language as tl

from nearfar.engines.gpu.language import Block, Blocks, along, jit, registers, threads
from nearfar.engines.gpu.layouts import ceil_div, covering, rounded_up
from nearfar.engines.gpu.programs import VECTOR_BYTES, Buffer, item_bytes
from nearfar.engines.gpu.sums import Rows, Walk, evaluate, joined, walk, working_params
from nearfar.engines.gpu.tiles import (
    Matrix,
    Pairs,
    is_computed,
    item_start,
    locate,
    result_size,
    store_pairs,
    store_tile,
)

# Rows in a panel. Being a constant, it turns the step to the next coordinate into an immediate offset.
PANEL = tl.constexpr(64)
# Inputs are padded to whole tiles of the largest size.
PADDED_ROWS = tl.constexpr(128)
THREADS = 128
# Threads across a tile: those that read one panel, or those that write whole sectors of the result.
PANEL_THREADS = 16
SECTOR_THREADS = 8
# Pairs that a thread holds. A metric with scales needs registers to redo them, and float64 takes two each.
PLAIN_SQUARE = (8, 8)
SCALED_SQUARE = (8, 4)
SMALL_SQUARE = (4, 4)
# Terms of a thread in one turn of the loop: enough to hide a load behind, and few enough for the instruction cache.
UNROLLED_TERMS = 128
# Rows up to this length are unrolled whole, at the cost of a binary for each length.
LONGEST_UNROLLED = 4
# Four programs fit a processor. What then spills belongs to the rare paths and to the outer sums.
REGISTERS = 128
# Up to this length rows are read in place, as a cache line holds several.
SHORT_ROW = 8
# Below this many terms, one more launch costs more than panels save.
LEAST_PANEL_WORK = 2**25
# A warp needs this many coordinates to be busy along them, and this many rows on both sides to be busy across.
LEAST_DEEP = 32
LEAST_WIDE = 16
# Of a deep tile, whose threads each hold four coordinates of every pair.
DEEP_PAIRS = 16
# Rows, columns and coordinates.
TINY_TILE = (4, 8, 32)


@dataclass(frozen=True)
class Tile:
    rows: int
    columns: int
    walk: Walk
    warps: int
    thread_rows: int = 0  # 0 for a deep tile
    thread_columns: int = 0
    vector: int = 1  # how many of a thread's rows or columns are adjacent
    reads_panels: bool = False
    registers: int | None = None


@jit
def tile_rows(
    matrix: Block, strides: Blocks, item: Block, row: Block, count: Block, sizes: Blocks, TILE: tl.constexpr
) -> Blocks:
    if TILE.reads_panels:
        first = item.to(tl.int64) * (tl.cdiv(count, PADDED_ROWS) * PADDED_ROWS) + row // PANEL * PANEL
        return Rows(matrix + first * sizes.d + row % PANEL, True, (PANEL,))
    else:
        starts = item_start(matrix, strides, item, sizes) + row.to(tl.int64) * strides.row
        return Rows(starts, row < count, (strides.column,))


@jit
def direct_tile(
    inputs: Blocks,
    out: Block,
    plane: Block,
    corner: Blocks,
    sizes: Blocks,
    params: Blocks,
    METRIC: tl.constexpr,
    TILE: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    """Writes one tile's values or, given the distance `plane` from one part to the next, its state."""
    x, x_strides, y, y_strides = inputs
    item, top, left = corner
    if TILE.thread_rows == 0:
        i = top + along(TILE.rows, 0, 3)
        j = left + along(TILE.columns, 1, 3)
    else:
        ACROSS: tl.constexpr = TILE.columns // TILE.thread_columns
        DOWN: tl.constexpr = TILE.rows // TILE.thread_rows
        thread = threads(ACROSS * DOWN, 5)
        i = registers(TILE.thread_rows // TILE.vector, 0, 5) * DOWN + thread // ACROSS
        j = registers(TILE.thread_columns // TILE.vector, 2, 5) * ACROSS + thread % ACROSS
        i = top + i * TILE.vector + registers(TILE.vector, 1, 5)
        j = left + j * TILE.vector + registers(TILE.vector, 3, 5)
    x_rows = tile_rows(x, x_strides, item, i, sizes.n, sizes, TILE)
    y_rows = tile_rows(y, y_strides, item, j, sizes.m, sizes, TILE)
    is_live = is_computed(i, j, sizes, FORM)
    value, totals, scales = evaluate(
        (x_rows, y_rows, (sizes.d,)), sizes.d, is_live, params, METRIC, TILE.walk, plane is not None
    )
    out += item * result_size(sizes, FORM)
    if plane is None and FORM == "mirrored" and TILE.thread_rows == 0:
        # For a store in another layout Triton may compute the value again, and round it differently.
        store_pairs(out, i, j, value, is_live, sizes, "full")
        tl.debug_barrier()
        store_pairs(out, j, i, tl.load(out + i.to(tl.int64) * sizes.m + j, is_live), is_live & (i < j), sizes, "full")
    elif plane is None:
        store_tile(out, i, j, value, left >= top + TILE.rows, sizes, FORM)
    else:
        state = joined(totals, scales)
        for place in tl.static_range(len(state)):
            store_tile(out + place * plane.to(tl.int64), i, j, state[place], left >= top + TILE.rows, sizes, FORM)


@jit
def direct_pairs(
    x: Block,
    y: Block,
    out: Block,
    x_strides: Blocks,
    y_strides: Blocks,
    plane: Block,
    sizes: Blocks,
    params: Blocks,
    METRIC: tl.constexpr,
    TILE: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    item, top, left = locate(tl.program_id(0), sizes, TILE.rows, TILE.columns)
    params = working_params(params, METRIC)
    if FORM == "full" or left + TILE.columns > top:
        direct_tile((x, x_strides, y, y_strides), out, plane, (item, top, left), sizes, params, METRIC, TILE, FORM)


@jit
def _transpose(matrix: Block, strides: Blocks, panels: Block, count: Block, tile: Block, sizes: Blocks) -> None:
    depth_tiles = tl.cdiv(sizes.d, PANEL).to(tl.int32)
    panel_count = (tl.cdiv(count, PADDED_ROWS) * (PADDED_ROWS // PANEL)).to(tl.int32)
    panel = tile // depth_tiles
    k = (tile % depth_tiles).to(sizes.d.dtype) * PANEL + along(PANEL, 1, 2)
    row = (panel % panel_count).to(count.dtype) * PANEL + along(PANEL, 0, 2)
    matrix = item_start(matrix, strides, panel // panel_count, sizes)
    matrix += row.to(tl.int64) * strides.row + k.to(tl.int64) * strides.column
    values = tl.load(matrix, (row < count) & (k < sizes.d), 0)
    tl.store(panels + (panel.to(tl.int64) * sizes.d + k) * PANEL + along(PANEL, 0, 2), values, k < sizes.d)


@jit
def make_panels(
    x: Block,
    y: Block,
    x_panels: Block,
    y_panels: Block,
    is_wanted: Block,
    x_strides: Blocks,
    y_strides: Blocks,
    x_tiles: Block,
    all_tiles: Block,
    sizes: Blocks,
) -> None:
    stop = all_tiles if is_wanted is None else all_tiles * tl.load(is_wanted)
    for tile in range(tl.program_id(0), stop, tl.num_programs(0)):
        if tile < x_tiles:
            _transpose(x, x_strides, x_panels, sizes.n, tile, sizes)
        else:
            _transpose(y, y_strides, y_panels, sizes.m, tile - x_tiles, sizes)


def padded_rows(pairs: Pairs) -> tuple[int, int]:
    """How many rows a copy of x and of y has, in the whole batch. Against itself, y needs no copy."""
    n, m = (pairs.items * rounded_up(count, PADDED_ROWS.value) for count in pairs.sizes[1:3])
    return n, m if pairs.form == "full" else 0


def launch_panels(pairs: Pairs, panels: tuple[Buffer, Buffer], is_wanted: Buffer | None = None) -> None:
    """With `is_wanted`, the device decides whether they are made."""
    tiles = [rows // PANEL.value * ceil_div(pairs.sizes.d, PANEL.value) for rows in padded_rows(pairs)]
    pairs.program.launch(
        make_panels,
        min(sum(tiles), 8 * pairs.program.card.processors),
        (pairs.x.buffer, pairs.y.buffer, *panels, is_wanted),
        *(pairs.x.strides, pairs.y.strides, tiles[0], sum(tiles), pairs.sizes),
    )


def wide_tile(pairs: Pairs, reads_panels: bool, keeps_state: bool = False) -> Tile:
    job, (_, n, m, d) = pairs.job, pairs.sizes
    metric = pairs.formula()
    is_plain = not metric.scale_count or (metric.is_extreme and not keeps_state)
    rows, columns = PLAIN_SQUARE if is_plain else SCALED_SQUARE
    is_small = pairs.items * n * m < rows * columns * THREADS * pairs.program.card.processors
    if is_small or metric.is_heavy or job.working_type == "float64":
        rows, columns = SMALL_SQUARE
    vector = VECTOR_BYTES // item_bytes(job.working_type)
    steps = walk(job, d, 1, 0)
    # Without a loop, the compiler would fuse the products of an angle's three totals in different ways.
    if 0 < d <= LONGEST_UNROLLED and not (metric.is_costly or metric.is_angle):
        steps = replace(steps, length=int(d), unroll=d // metric.width)
    elif reads_panels:
        unroll = 1 if metric.is_costly else UNROLLED_TERMS // (rows * columns * metric.width)
        steps = replace(steps, unroll=unroll, reads_ahead=True)
    across = PANEL_THREADS
    if not reads_panels:
        # A short side takes no more of the tile than it can fill.
        rows, columns = covering(n, rows), covering(m, columns)
        across = max(covering(ceil_div(m, columns), SECTOR_THREADS), THREADS // covering(ceil_div(n, rows), THREADS))
        vector = vector if m % 4 == 0 and min(rows, columns) >= vector and not job.condensed else 1
    down = THREADS // across
    return Tile(down * rows, across * columns, steps, THREADS // 32, rows, columns, vector, reads_panels, REGISTERS)


def _deep_tile(pairs: Pairs) -> Tile:
    job, (_, n, m, d) = pairs.job, pairs.sizes
    count = DEEP_PAIRS * 4 // item_bytes(job.working_type) // (2 if job.metric.total_count > 1 else 1)
    if pairs.program.is_tiny:
        return Tile(*TINY_TILE[:2], walk(job, d, TINY_TILE[2], 2), 4)
    short = covering(min(n, m), 4 if count > 8 else 2)
    rows, columns = (short, min(count // short, 8)) if n <= m else (min(count // short, 8), short)
    # Only where tiles are too few to fill the card do more warps share one.
    warps = 8 if d >= 2048 and pairs.tile_count(rows, columns) < 4 * pairs.program.card.processors else 1
    return Tile(rows, columns, walk(job, d, covering(d, 128 * warps, least=32), 2), warps)


def launch_direct(pairs: Pairs, out: Buffer, plane: int | None = None) -> None:
    """Writes the result to `out` or, given a `plane`, each pair's state."""
    program, (_, n, m, d) = pairs.program, pairs.sizes
    x, y = pairs.x, pairs.y
    reads_panels = pairs.work >= LEAST_PANEL_WORK and min(n, m) >= (LEAST_WIDE if d > SHORT_ROW else PADDED_ROWS.value)
    if reads_panels:
        before = program.mark()
        x_panels, y_panels = (program.scratch(rows * d, pairs.job.working_type) for rows in padded_rows(pairs))
        reads_panels = pairs.has_room()
        if reads_panels:
            launch_panels(pairs, (x_panels, y_panels))
            x, y = Matrix(x_panels, x.strides), Matrix(y_panels if pairs.form == "full" else x_panels, y.strides)
        else:
            program.rewind(before)
    is_deep = program.is_tiny or (d >= LEAST_DEEP and not reads_panels)
    tile = _deep_tile(pairs) if is_deep else wide_tile(pairs, reads_panels, plane is not None)
    program.launch(
        direct_pairs,
        pairs.tile_count(tile.rows, tile.columns),
        (x.buffer, y.buffer, out),
        *((None, None) if reads_panels else (x.strides, y.strides)),
        *(plane, pairs.sizes, pairs.job.params, pairs.formula(), tile, pairs.form),
        warps=tile.warps,
        registers=tile.registers,
    )
