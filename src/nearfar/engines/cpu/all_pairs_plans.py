"""Block sizes, scratch and the order of tasks for the all-pairs kernels."""

import math
from typing import Any, NamedTuple

from nearfar.engines import bounds
from nearfar.engines.cpu import all_pairs_backward as backward
from nearfar.engines.cpu import all_pairs_forward as forward
from nearfar.engines.cpu import backward_blocks, host
from nearfar.engines.cpu.backward_sides import MOST_BLOCK_ROWS
from nearfar.engines.cpu.costs import cycles_per_vector
from nearfar.engines.cpu.kernel import encode_plan
from nearfar.engines.cpu.matrices import FULL, Sizes
from nearfar.engines.cpu.shares import ceiling, even_share, rounded, scratch_offsets
from nearfar.engines.cpu.tiles import STRIP_ROWS, panel_rows, product_roundings, strip_slots
from nearfar.engines.cpu.turns import Grid
from nearfar.engines.job import Job
from nearfar.metrics.definition import Product

# Scratch for all threads together, and the most that one thread's packed columns take of the L3 cache.
_SCRATCH_BYTES, _COLUMN_BYTES = 40 << 20, 4 << 20
# A run of columns takes half of the smallest usual L2 cache.
_RUN_BYTES = 256 << 10
# Rows that meet a run while it is cached, and the fewest for which packing columns again pays.
_BLOCK_ROWS = 96
# Tasks for each thread, so that they finish together; and the work that hides claiming one.
_TASKS_PER_THREAD, _LEAST_TASK_CYCLES = 6, 10_000
# Below this d, finishing a product costs more than the subtractions that it saves.
_LEAST_PRODUCT_LENGTH = 24
# A guard above this would fail even unrelated rows.
_LARGEST_GUARD = 0.8
# Cycles to pack one vector, and to finish and store one.
_PACK_CYCLES, _FINISH_CYCLES = 4, 8
# In backward, a few rows of this length stay in the L2 cache with their gradients.
_PIECE_LENGTH = 1024


class Plan(NamedTuple):
    encoded: Any
    team_size: int
    scratch_bytes: int
    counters: int = 0
    copies: tuple[int, int] = (1, 1)  # of each gradient, to be summed


def _pair_count(sizes: Sizes) -> float:
    return float(sizes.n * sizes.m / (1 if sizes.entries == FULL else 2))


def _item_cycles(job: Job, sizes: Sizes) -> tuple[float, float]:
    """What one batch item costs in tiles, and singly."""
    lanes, width = host.lane_count(job.working_type), panel_rows(job.working_type)
    each = 0.5 if job.metric.product else cycles_per_vector(job.metric)
    padded = _pair_count(sizes._replace(n=rounded(sizes.n, STRIP_ROWS), m=rounded(sizes.m, width)))
    vectors = ceiling(sizes.d, lanes)
    tiled = padded / lanes * (sizes.d * each + _FINISH_CYCLES) + (sizes.n + sizes.m) * vectors * _PACK_CYCLES
    return tiled, _pair_count(sizes) * (vectors * max(each, 1) + forward.SINGLE_OVERHEAD / 2)


def forward_cycles(job: Job, sizes: Sizes) -> float:
    return float(sizes.batches * min(_item_cycles(job, sizes)))


def _guard(job: Job, d: int) -> float:
    if job.metric.product is Product.ANGLE:
        return bounds.largest_trusted_cosine(job.working_type)
    dot_error, square_error = (
        count * bounds.UNIT_ROUNDOFF[job.working_type] for count in product_roundings(job.working_type, d)
    )
    return bounds.least_trusted_gap(job.working_type, dot_error, square_error, job.metric.degree or 1)


def _tasks_per_item(sizes: Sizes, team_size: int, cycles: float) -> tuple[int, int]:
    """How many batch items go to a task, and how many tasks to an item. One of them is 1."""
    tasks = (
        1 if team_size == 1 else max(team_size, min(team_size * _TASKS_PER_THREAD, int(cycles // _LEAST_TASK_CYCLES)))
    )
    return max(sizes.batches // tasks, 1), ceiling(tasks, sizes.batches)


def plan_forward(job: Job, sizes: Sizes, team_size: int) -> Plan:
    item, lanes = host.ITEM_BYTES[job.working_type], host.lane_count(job.working_type)
    width, slots, n, m = panel_rows(job.working_type), strip_slots(job.working_type), sizes.n, sizes.m
    row_bytes, share, guard = max(sizes.d, 1) * item, _SCRATCH_BYTES // team_size, _guard(job, sizes.d)
    tiled, singly = _item_cycles(job, sizes)
    if singly < tiled or (width + slots + 1) * row_bytes > share:
        method = forward.SINGLY
    elif job.metric.product is Product.SQUARED_GAP:
        method = forward.PRODUCT if sizes.d >= _LEAST_PRODUCT_LENGTH and guard < _LARGEST_GUARD else forward.DIRECT
    else:
        method = forward.PRODUCT if job.metric.product is Product.ANGLE else forward.DIRECT

    task_batches, item_tasks = _tasks_per_item(sizes, team_size, forward_cycles(job, sizes))
    if sizes.entries != FULL and item_tasks > 1:
        item_tasks *= 2  # half of them lie below the diagonal
    # A thread that stays with one set of columns packs least when its share of the result is square.
    column_tasks = min(
        max(
            round(math.sqrt(item_tasks / _TASKS_PER_THREAD * m / n)),
            1,
            ceiling(item_tasks, ceiling(n, _BLOCK_ROWS // 4)),
        ),
        item_tasks,
    )
    most_columns = min(ceiling(m, column_tasks) + width - 1, min(_COLUMN_BYTES, share // 2) // row_bytes)
    if n <= _BLOCK_ROWS:  # the columns are used once, so they should still be in the L2 cache
        most_columns = min(most_columns, _RUN_BYTES // row_bytes)
    unit = 1 if method == forward.SINGLY else width
    task_columns = even_share(m, most_columns, unit)
    column_tasks = ceiling(m, task_columns)
    task_rows = rounded(ceiling(n, ceiling(item_tasks, column_tasks)), 1 if method == forward.SINGLY else STRIP_ROWS)
    run_columns = even_share(task_columns, min(_RUN_BYTES // row_bytes, forward.LONGEST_RUN), unit)
    block_rows = even_share(task_rows, min(_BLOCK_ROWS, share // 3 // row_bytes), STRIP_ROWS)
    if run_columns == task_columns and sizes.entries == FULL:  # each strip is used once, from the L1 cache
        block_rows = even_share(block_rows, (16 << 10) // row_bytes, STRIP_ROWS)

    packed_row = 0 if method == forward.SINGLY else row_bytes
    overrun = lanes * width * item
    offsets = scratch_offsets(
        packed_row + overrun,
        block_rows // STRIP_ROWS * slots * packed_row + overrun,
        (block_rows + slots) * item,
        task_columns * packed_row + overrun,
        (task_columns + lanes) * item,
        STRIP_ROWS * (run_columns + lanes) * 16,
    )
    row_tasks = ceiling(n, task_rows)
    blocking = forward.Blocking(
        method, task_batches, task_rows, task_columns, row_tasks, column_tasks, block_rows, run_columns, *offsets
    )
    tasks = ceiling(sizes.batches, task_batches) * row_tasks * column_tasks
    return Plan(encode_plan(tasks, job.params, (*sizes, *blocking), guard=guard), min(team_size, tasks), offsets[-1])


def backward_cycles(job: Job, sizes: Sizes) -> float:
    vectors = ceiling(sizes.d, host.lane_count(job.working_type))
    per_pair = vectors * 2 * (0.5 if job.metric.product else cycles_per_vector(job.metric)) + 1
    return float(sizes.batches * (_pair_count(sizes) * per_pair + (sizes.n + sizes.m) * vectors * 2 * _PACK_CYCLES))


def may_cut(job: Job, sizes: Sizes) -> bool:
    """Whether backward is better off with the rows in pieces, and the metric can do without whole ones."""
    longest = _PIECE_LENGTH * (1 if min(sizes.n, sizes.m) < _BLOCK_ROWS else 4)
    return bool(sizes.d > longest) and not backward_blocks.reads_whole_rows(job.metric)


def plan_backward(job: Job, sizes: Sizes, team_size: int, grad_strides: tuple[int, ...], is_cut: bool) -> Plan:
    whole, short = sizes, min(sizes.n, sizes.m)
    pieces = ceiling(sizes.d, _PIECE_LENGTH) if is_cut else 1
    sizes = sizes._replace(batches=sizes.batches * pieces, d=_PIECE_LENGTH if is_cut else sizes.d)
    slices = ceiling(sizes.d, host.lane_count(job.working_type))
    row_bytes, tile = 2 * slices * host.VECTOR_BYTES, backward_blocks.TILE_ROWS
    team_size = max(1, min(team_size, _SCRATCH_BYTES // (2 * tile * row_bytes)))
    most = min(MOST_BLOCK_ROWS, min(_SCRATCH_BYTES // team_size, _COLUMN_BYTES) // (2 * row_bytes))
    if min(sizes.n, sizes.m) < _BLOCK_ROWS:  # packing is much of the work, and should stay in the L2 cache
        most = min(most, max(_RUN_BYTES // row_bytes, min(sizes.n, sizes.m)))
    task_batches, item_tasks = _tasks_per_item(sizes, team_size, backward_cycles(job, sizes))
    even = (
        max(math.sqrt(_pair_count(sizes) / item_tasks), _pair_count(sizes) / item_tasks / short)
        if item_tasks > 1
        else most
    )
    most = min(most, max(rounded(int(even), tile), 4 * tile))
    # A tile of very long whole rows would be out of proportion to an input that has fewer.
    is_bare = sizes.n < tile and tile * row_bytes > _SCRATCH_BYTES
    block_rows = sizes.n if is_bare else even_share(sizes.n, most, tile)
    block_columns = even_share(sizes.m, most, 1) if sizes.entries == FULL else block_rows

    grid = Grid.of(sizes.n, sizes.m, block_rows, block_columns, sizes.entries != FULL)
    # An odd number of cache lines, so that a row's slices fall in different cache sets.
    x_slice, y_slice = (
        count * host.VECTOR_BYTES
        if is_bare
        else (ceiling(count * host.VECTOR_BYTES, host.CACHE_LINE) | 1) * host.CACHE_LINE
        for count in (block_rows, min(block_columns, sizes.m))
    )
    centre_bytes = slices * host.VECTOR_BYTES if backward_blocks.has_product(job.metric) else 0
    offsets = scratch_offsets(*[slices * x_slice] * 2, *[slices * y_slice] * 2, centre_bytes)
    tries_product = (
        backward_blocks.has_product(job.metric)
        and sizes.d >= _LEAST_PRODUCT_LENGTH
        and short >= _BLOCK_ROWS
        and not is_cut
    )
    blocking = backward.Blocking(
        grad_strides[0],
        grad_strides[1],
        backward_blocks.PRODUCT if tries_product else backward_blocks.CAREFUL if is_bare else backward_blocks.FAST,
        sizes.d,
        pieces,
        task_batches,
        block_rows,
        block_columns,
        x_slice,
        y_slice,
        *offsets,
    )
    groups = ceiling(sizes.batches, task_batches)
    later_roundings = MOST_BLOCK_ROWS + grid.longest_turns
    guard = bounds.least_trusted_summed_gap(job.working_type, backward_blocks.product_roundings(), later_roundings)
    encoded = encode_plan(groups * grid.tasks, job.params, (*whole, *blocking, *grid), guard=guard)
    return Plan(
        encoded, min(team_size, groups * grid.block_count()), offsets[-1], sizes.batches * grid.counters, grid.copies()
    )
