"""The one nearest row for each of many short queries, as in k-means and the Chamfer distance.

There `ranking` would spend a warp on a few dozen instructions' worth of rows. Here a thread serves
a query and keeps its best in registers. It takes the same walk along the coordinates, and so gives the same bits.
"""

import triton.language as tl

from nearfar.engines.gpu.language import Block, Blocks, jit, registers, threads
from nearfar.engines.gpu.layouts import ceil_div
from nearfar.engines.gpu.search import keys, measuring
from nearfar.engines.gpu.search.ranking import Outputs
from nearfar.engines.gpu.search.tasks import Task, length_of
from nearfar.engines.gpu.sums import Rows, evaluate, working_params
from nearfar.engines.gpu.tiles import item_start

# One warp, which needs no barriers, and the rows that each of its threads measures at once.
_QUERIES = tl.constexpr(32)
_ROWS = tl.constexpr(8)


@jit
def find_nearest(
    x: Block,
    y: Block,
    x_lengths: Block,
    y_lengths: Block,
    values: Block,
    indices: Block,
    x_strides: Blocks,
    y_strides: Blocks,
    sizes: Blocks,
    params: Blocks,
    METRIC: tl.constexpr,
    ORDER: tl.constexpr,
    WALK: tl.constexpr,
    EXCLUDES_SELF: tl.constexpr,
) -> None:
    tiles = tl.cdiv(sizes.n, _QUERIES)
    item = tl.program_id(0) // tiles
    i = tl.program_id(0) % tiles * _QUERIES + threads(_QUERIES, 2)
    lanes = registers(_ROWS, 0, 2)
    ACROSS: tl.constexpr = 1 if lanes.shape[1] > 1 else 0
    exists, length = i < length_of(x_lengths, item, sizes.n), length_of(y_lengths, item, sizes.m)
    queries = Rows(item_start(x, x_strides, item, sizes) + i.to(tl.int64) * x_strides.row, exists, (x_strides.column,))
    y = item_start(y, y_strides, item, sizes)
    params = working_params(params, METRIC)
    best = keys.no_rows((i + lanes).shape, tl.int64 if METRIC.dtype == tl.float64 else tl.int32)
    label = tl.full(best.shape, -1, sizes.m.dtype)
    for first in range(0, length, _ROWS):
        j = first + lanes
        is_live = exists & (j < length)
        if EXCLUDES_SELF:
            is_live &= i != j
        rows = Rows(y + j.to(tl.int64) * y_strides.row, j < length, (y_strides.column,))
        key = keys.to_key(
            evaluate((queries, rows, (sizes.d,)), sizes.d, is_live, params, METRIC, WALK, False)[0], ORDER
        )
        is_better = is_live & (key < best)
        best, label = tl.where(is_better, key, best), tl.where(is_better, j, label)
    least = tl.min(best, ACROSS, keep_dims=True)
    label = tl.min(tl.where(best == least, label, keys.highest(label)), ACROSS, keep_dims=True)
    place = item.to(tl.int64) * sizes.n + i
    tl.store(values + place, keys.to_value(least, ORDER), i < sizes.n)
    tl.store(indices + place, label, i < sizes.n)


def launch(task: Task, out: Outputs) -> None:
    pairs = task.pairs
    task.program.launch(
        find_nearest,
        pairs.items * ceil_div(pairs.sizes.n, _QUERIES.value),
        (pairs.x.buffer, pairs.y.buffer, task.x_lengths, task.y_lengths, out.values, out.indices),
        *(pairs.x.strides, pairs.y.strides, pairs.sizes, pairs.job.params),
        *(pairs.formula(), task.order, measuring.ranking_walk(task), task.search.excludes_self),
        warps=1,
    )
