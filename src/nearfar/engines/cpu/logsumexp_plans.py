"""Block sizes, scratch and tasks for the log-sum-exp kernels."""

import math

import numpy as np

from nearfar.engines.cpu import all_pairs_plans, host, threads
from nearfar.engines.cpu.all_pairs_plans import Plan
from nearfar.engines.cpu.kernel import encode_plan
from nearfar.engines.cpu.logsumexp_blocks import ABREAST, Blocking, Inner
from nearfar.engines.cpu.matrices import Sizes
from nearfar.engines.cpu.shares import ceiling, even_share, scratch_offsets
from nearfar.engines.cpu.tiles import STRIP_ROWS, panel_rows
from nearfar.engines.cpu.turns import Grid
from nearfar.engines.job import Job

# A square block packs its rows for a few percent of its cost. Longer rows than fit these bytes make it smaller.
_SIDE, _SIDE_BYTES = 384, 3 << 19
# The side of a thin block: within the L2 cache, and few enough terms to add one after another.
_LONGEST_SIDE, _THIN_BYTES = 1024, 128 << 10
# Blocks for the threads to share, as long as each has this much work and is not mostly packing.
_SHARED_BLOCKS, _LEAST_BLOCK_CYCLES, _LEAST_SIDE = 16, 40_000, 96
_TASKS_PER_THREAD = 6
# Scratch for all threads together, beyond the size of the inputs: enough for 64 unless rows are very long.
_SCRATCH_BYTES = 400 << 20
# Cycles to take a vector of values through the exponential, and for each row of a block.
_VECTOR_CYCLES, _ROW_CYCLES = 8, 40


def forward_cycles(job: Job, sizes: Sizes) -> float:
    row = sizes.m * _VECTOR_CYCLES / host.lane_count(job.working_type) + _ROW_CYCLES
    return float(all_pairs_plans.forward_cycles(job, sizes) + sizes.batches * sizes.n * row)


def backward_cycles(job: Job, sizes: Sizes) -> float:
    return forward_cycles(job, sizes) + all_pairs_plans.backward_cycles(job, sizes)


def block_shape(job: Job, sizes: Sizes) -> tuple[int, int]:
    """It depends on neither the batch nor the threads, which may differ between the two passes."""
    n, m, item = sizes.n, sizes.m, host.ITEM_BYTES[job.working_type]
    row_bytes = max(sizes.d, 1) * item
    side = min(_SIDE, max(_SIDE_BYTES // row_bytes, 2 * STRIP_ROWS))
    longest = max(side, min(_LONGEST_SIDE, _THIN_BYTES // row_bytes))
    count = min(_SHARED_BLOCKS, forward_cycles(job, sizes._replace(batches=1)) // _LEAST_BLOCK_CYCLES)
    shared = max(int(n * m / max(count, 1)), min(n, m, _LEAST_SIDE) * _LEAST_SIDE)
    area = min(shared, side * side)
    columns = min(m, longest, max(area // n, math.isqrt(area)))
    rows = even_share(n, min(longest, area // columns + STRIP_ROWS - 1), STRIP_ROWS)
    width = panel_rows(job.working_type)
    return min(n, rows), min(m, even_share(m, columns + width - 1, width))


def _plan(job: Job, sizes: Sizes, team_size: int, kernels: tuple[int, int], is_backward: bool) -> Plan:
    (rows, columns), item = block_shape(job, sizes), host.ITEM_BYTES[job.working_type]
    grid = Grid.of(sizes.n, sizes.m, rows, columns)
    step, wide = ABREAST * host.lane_count(job.working_type), host.ITEM_BYTES["float64"]
    pitch = (ceiling(columns, step) | 1) * step  # odd, so that rows fall in different cache sets

    inners, plans, start = [], [], 4 * len(Inner._fields)
    for n in (rows, sizes.n - (grid.rows - 1) * rows):
        for m in (columns, sizes.m - (grid.columns - 1) * columns):
            block = sizes._replace(batches=1, n=n, m=m)
            first = all_pairs_plans.plan_forward(job, block, 1)
            # A value that has lost digits is summed again from whole rows, and none is known yet.
            is_cut = all_pairs_plans.may_cut(job, block) and not job.metric.recover
            second = all_pairs_plans.plan_backward(job, block, 1, (0, pitch * item), is_cut) if kernels[1] else first
            assert second.copies == (1, 1)
            inners.append(Inner(start, start + len(first.encoded), second.counters))
            plans += [first, second]
            start += len(first.encoded) + len(second.encoded)

    staged_bytes = sizes.d * item * bool(kernels[1])
    offsets = scratch_offsets(
        (rows * columns + step) * item,
        (columns + step) * item,
        (rows if is_backward else 1) * pitch * item,
        4 * (rows + step) * wide,
        pitch * item,
        rows * staged_bytes + host.VECTOR_BYTES,
        columns * staged_bytes + host.VECTOR_BYTES,
        (threads.COUNTERS + max(plan.counters for plan in plans)) * wide,
        max(plan.scratch_bytes for plan in plans) + host.CACHE_LINE,
    )
    input_bytes = sizes.batches * (sizes.n + sizes.m) * sizes.d * item
    team_size = max(1, min(team_size, (_SCRATCH_BYTES + input_bytes) // offsets[-1]))
    strips = sizes.batches * grid.rows
    if is_backward:
        span_blocks, tasks, counters = 1, strips * grid.columns, sizes.batches * grid.counters
    else:
        span_blocks = ceiling(grid.columns, 1 if team_size == 1 else ceiling(team_size * _TASKS_PER_THREAD, strips))
        tasks = strips * ceiling(grid.columns, span_blocks)
        # After a counter for each strip come the sums that its spans hand on.
        counters = strips * (1 + 2 * (rows + host.lane_count("float64"))) if tasks > strips else 0
    blocking = Blocking(rows, columns, grid.copies()[0], span_blocks, *kernels, pitch, *offsets)
    table = np.concatenate([np.ravel(inners), *(plan.encoded for plan in plans)])
    encoded = encode_plan(tasks, job.params, (*sizes, *blocking, *grid), table)
    return Plan(encoded, min(team_size, tasks), offsets[-1], counters)


def plan_forward(job: Job, sizes: Sizes, team_size: int, kernel: int) -> Plan:
    """`kernel` is the address of the forward kernel for all pairs."""
    return _plan(job, sizes, team_size, (kernel, 0), False)


def plan_backward(job: Job, sizes: Sizes, team_size: int, kernels: tuple[int, int]) -> Plan:
    """`kernels` are the addresses of both kernels for all pairs, with 0 for a backward one that is not needed."""
    return _plan(job, sizes, team_size, kernels, True)
