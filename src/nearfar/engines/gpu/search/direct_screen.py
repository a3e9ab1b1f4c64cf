"""Bounds for any metric, from its own formula summed in whatever order is fastest.

It serves metrics that have no product, queries too few to repay packing the corpus, and queries
that the product left open. Its tiles are the wide and deep ones of `gpu.direct`, turned so that a
thread stays with one group: it walks through the group's rows and keeps their lowest key.
"""

from dataclasses import dataclass, replace

import triton.language as tl

from nearfar.engines.gpu import direct
from nearfar.engines.gpu.direct import PADDED_ROWS, Tile, tile_rows
from nearfar.engines.gpu.formulas import Formula, formula
from nearfar.engines.gpu.language import Block, Blocks, along, any_of, jit, registers, threads
from nearfar.engines.gpu.layouts import ceil_div, covering
from nearfar.engines.gpu.programs import VECTOR_BYTES, Buffer, item_bytes
from nearfar.engines.gpu.search import keys
from nearfar.engines.gpu.search.tasks import Chunk, Groups, Space, Task, length_of
from nearfar.engines.gpu.sums import evaluate, walk, working_params
from nearfar.metrics.angles import COSINE_SIMILARITY
from nearfar.metrics.definition import Product

# With fewer queries, most of a wide tile would be padding.
LEAST_WIDE = 32
# A wide tile's threads, by groups and by queries.
_ACROSS = 8
_DOWN = 16
# A deep tile's most queries and lanes, and the rows and steps that it has in flight. One warp needs no barriers.
_DEEP_QUERIES = 4
DEEP_LANES = 128
DEEP_ROWS = 4
DEEP_WARPS = 1
UNROLL = 2
# Three wide programs fit a processor.
REGISTERS = 168
# Where only open queries need a tile, most programs end at once, so each takes this many tiles.
_TILES_IN_TURN = 32


@jit
def _pair_bounds(
    pair: Blocks,
    is_live: Block,
    slack: Block,
    params: Blocks,
    METRIC: tl.constexpr,
    SUMMED: tl.constexpr,
    ORDER: tl.constexpr,
    TILE: tl.constexpr,
) -> Block:
    """A dot product's error depends on the norms, so for it too the cosine's totals are `SUMMED`."""
    value, totals, scales = evaluate(pair, pair[2][0], is_live, params, SUMMED, TILE.walk, SUMMED.is_angle)
    if SUMMED.is_angle:
        is_exact = (totals[1] == 0.0) | (totals[2] == 0.0)
        size = tl.full((), 1.0, METRIC.dtype)
        if not METRIC.is_angle:
            size = METRIC.finish((tl.sqrt(totals[1]) * tl.sqrt(totals[2]),), scales, params)
            value = tl.where(size == float("inf"), size, METRIC.finish((totals[0],), scales, params))
        bound = keys.least_key(value, size, slack, ORDER)
    else:
        is_exact = slack == 0.0
        bound = keys.least_key(value, None, slack, ORDER)
    return tl.where(is_live, tl.where(is_exact, keys.to_key(value, ORDER), bound), keys.highest(bound))


@jit
def screen_directly(
    x: Block,
    y: Block,
    x_lengths: Block,
    y_lengths: Block,
    is_open: Block,
    bounds: Block,
    x_strides: Blocks,
    y_strides: Blocks,
    sizes: Blocks,
    chunk: Blocks,
    groups: Blocks,
    splits: Block,
    slack: Block,
    params: Blocks,
    METRIC: tl.constexpr,
    SUMMED: tl.constexpr,
    ORDER: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A tile has `TILE.columns` groups, and takes `TILE.thread_columns` rows of each at a step."""
    row_tiles = tl.cdiv(chunk.rows, TILE.rows)
    top = tl.program_id(0) % row_tiles * TILE.rows
    split = tl.program_id(0) // row_tiles % splits
    own_item = tl.program_id(0) // row_tiles // splits
    if TILE.thread_rows == 0:
        across = along(TILE.columns, 0, 4)
        # Each group loads the queries for itself, or Triton would pass them through shared memory.
        own_row = top + along(TILE.rows, 1, 4) + tl.zeros_like(across)
        within = along(TILE.thread_columns, 2, 4)
    else:
        DOWN: tl.constexpr = TILE.rows // TILE.thread_rows
        thread = threads(TILE.columns * DOWN, 4)
        own_row = registers(TILE.thread_rows // TILE.vector, 0, 4) * DOWN + thread // TILE.columns
        own_row = top + own_row * TILE.vector + registers(TILE.vector, 2, 4)
        across = thread % TILE.columns
        within = registers(TILE.thread_columns, 1, 4)
    WITHIN: tl.constexpr = 1 if within.shape[1] > 1 else 2
    slot = own_item.to(tl.int64) * chunk.rows + own_row
    if is_open is not None:  # noqa: SIM102  The first test is made at compile time.
        if any_of(tl.load(is_open + slot, own_row < chunk.rows, 0)) == 0:
            return
    item = chunk.first_item + own_item
    i = chunk.skipped.to(sizes.n.dtype) * PADDED_ROWS + own_row
    n, m = length_of(x_lengths, item, sizes.n), length_of(y_lengths, item, sizes.m)
    x_rows = tile_rows(x, x_strides, item, i, sizes.n, sizes, TILE)
    params = working_params(params, METRIC)
    steps = (1 << groups.shift) // TILE.thread_columns
    count = (m + (1 << groups.shift) - 1) >> groups.shift
    for left in range(split * TILE.columns, count, splits * TILE.columns):
        group = left + across
        best = keys.no_rows((slot + group).shape, bounds.dtype.element_ty)
        for step in range(steps):
            # Panels are read without a mask, so a tile that overhangs the corpus reads its last rows again.
            start = tl.minimum(group * steps + step, (sizes.m - 1) // TILE.thread_columns)
            j = start * TILE.thread_columns + within
            pair = (x_rows, tile_rows(y, y_strides, item, j, sizes.m, sizes, TILE), (sizes.d,))
            bound = _pair_bounds(pair, (i < n) & (j < m), slack, params, METRIC, SUMMED, ORDER, TILE)
            best = tl.minimum(best, tl.min(bound, WITHIN, keep_dims=True))
        tl.store(bounds + slot * groups.stride + group, best, (own_row < chunk.rows) & (group < count))


@dataclass(frozen=True)
class DirectScreen:
    task: Task
    groups: Groups
    summed: Formula
    tile: Tile
    panels: tuple[Buffer, Buffer] | None

    def launch(self, chunk: Chunk, space: Space) -> None:
        """Where `space` has flags, the device decides which tiles run, and whether the panels are made."""
        task, pairs, tile = self.task, self.task.pairs, self.tile
        if self.panels and (space.is_any_open or chunk.first_item == chunk.skipped == 0):
            direct.launch_panels(pairs, self.panels, space.is_any_open)
        row_tiles = chunk.items * ceil_div(chunk.rows, tile.rows)
        splits = ceil_div(self.groups.stride, tile.columns)
        if space.is_open:
            enough = ceil_div(16 * task.program.card.processors, row_tiles)
            splits = min(splits, max(enough, splits // _TILES_IN_TURN))
        # Told that the bounds are aligned, Triton would lay out the loads to suit a wide store.
        groups = self.groups._replace(stride=int(self.groups.stride))
        task.program.launch(
            screen_directly,
            row_tiles * splits,
            (
                *(self.panels or (pairs.x.buffer, pairs.y.buffer)),
                task.x_lengths,
                task.y_lengths,
                space.is_open,
                space.bounds,
            ),
            *((None, None) if self.panels else (pairs.x.strides, pairs.y.strides)),
            *(pairs.sizes, chunk, groups, splits, task.slack, pairs.job.params),
            *(pairs.formula(), self.summed, task.order, tile),
            warps=tile.warps,
            registers=tile.registers,
        )


def plan(task: Task, groups: Groups, copied_bytes: int) -> DirectScreen:
    """`copied_bytes` are those that another copy of the corpus already takes."""
    pairs, job, (_, n, _, d) = task.pairs, task.pairs.job, task.pairs.sizes
    summed = formula(COSINE_SIMILARITY, job.working_type) if job.metric.product is Product.INNER else pairs.formula()
    is_light = job.working_type == "float32" and not summed.is_heavy
    unroll = 1 if summed.is_costly else UNROLL
    if n < LEAST_WIDE:
        lanes = covering(d, DEEP_LANES, least=4)
        queries = covering(n, _DEEP_QUERIES if is_light else _DEEP_QUERIES // 2)
        steps = replace(walk(job, d, lanes, 3), unroll=unroll)
        tile = Tile(queries, DEEP_WARPS * max(128 // lanes, 1), steps, DEEP_WARPS, 0, DEEP_ROWS)
        return DirectScreen(task, groups, summed, tile, None)
    value_bytes = item_bytes(job.working_type)
    counts = [rows * d for rows in direct.padded_rows(pairs)]
    panels = None
    if d > direct.SHORT_ROW and task.has_room(copied_bytes + sum(counts) * value_bytes):
        panels = task.program.scratch(counts[0], job.working_type), task.program.scratch(counts[1], job.working_type)
    vector, rows = VECTOR_BYTES // value_bytes, 8 if is_light else 4
    steps = walk(job, d, 1, 0)
    if panels:
        unroll = 1 if summed.is_costly else min(direct.UNROLLED_TERMS // (rows * vector), 4)
        steps = replace(steps, unroll=unroll, reads_ahead=True)
    tile = Tile(_DOWN * rows, _ACROSS, steps, _DOWN * _ACROSS // 32, rows, vector, vector, bool(panels), REGISTERS)
    return DirectScreen(task, groups, summed, tile, panels)
