"""The kernels of a log-sum-exp. They know no metric, for each block calls the all-pairs kernels.

Forward, a task takes a block of rows through a *span* of column blocks. Spans join their rows'
running peaks and totals in turn, and the last writes the result. Backward, a task is one block.
"""

from typing import NamedTuple

from nearfar.engines.cpu.flow import Variable, either, loop, vectors, when
from nearfar.engines.cpu.formulas import LaneOps
from nearfar.engines.cpu.kernel import Call
from nearfar.engines.cpu.logsumexp_blocks import Blocks, largest_finite
from nearfar.engines.cpu.memory import Pointer, pointer_at
from nearfar.engines.cpu.power import log, small_exp
from nearfar.engines.cpu.registers import Operand, Register, least, where
from nearfar.engines.cpu.team import wait_for
from nearfar.engines.cpu.turns import Turn
from nearfar.engines.job import Needs


class _Sums(NamedTuple):
    """Each row's peak and total in float64, in which any number of blocks add up accurately."""

    peaks: Pointer
    totals: Pointer

    def merge(self, other: "_Sums", count: Register) -> None:
        for row in loop(0, count, self.peaks.lanes):
            ours, theirs = (self.peaks + row).load(), (other.peaks + row).load()
            factor = small_exp(-LaneOps.abs(ours - theirs))
            first, second = (self.totals + row).load(), (other.totals + row).load()
            (self.totals + row).store(where(ours > theirs, second * factor + first, first * factor + second))
            (self.peaks + row).store(where(ours > theirs, ours, theirs))

    def copy_to(self, other: "_Sums", count: Register) -> None:
        for source, target in zip(self, other, strict=True):
            for row in loop(0, count, source.lanes):
                (target + row).store((source + row).load())


def logsumexp_forward(call: Call, working_type: str) -> None:
    """Arrays: x, y, scale, bias, the result, the residual (bias and residual may be null), and scratch."""
    scale, bias, out, residual = (array.holding(working_type) for array in call.arrays[2:6])
    blocks = Blocks(call, call.arrays[6], working_type)
    sizes, blocking, grid = blocks.sizes, blocks.blocking, blocks.grid
    running, latest = (_Sums(*(blocks.row_items(first + i, "float64") for i in (0, 1))) for first in (0, 2))
    strips = sizes.batches * grid.rows
    for task in call.tasks():
        span, strip = task // strips, task % strips
        first = span * blocking.span_blocks
        last = least(first + blocking.span_blocks, grid.columns)
        top = strip % grid.rows * blocking.block_rows
        count, start = least(blocking.block_rows, sizes.n - top), strip // grid.rows * sizes.n + top
        for row in loop(0, count, running.peaks.lanes):
            for sums in (running, latest):  # stale bits could be subnormal, and slow
                (sums.peaks + row).store(sums.peaks.zero().like(-largest_finite(working_type)))
                (sums.totals + row).store(sums.totals.zero())
        for column_block in loop(first, last):
            blocks.place(strip // grid.rows, strip % grid.rows, column_block)
            blocks.find_values(scale, bias)
            blocks.sum_rows(*latest)
            running.merge(latest, count)
        length = blocking.block_rows + running.peaks.lanes
        shared = _Sums(*(call.counters.holding("float64") + (strips + (2 * strip + i) * length) for i in (0, 1)))
        with when(span > 0):
            wait_for(call.counters + strip, span)
            running.merge(shared, count)
        with either(last < grid.columns) as (handing_on, finishing):
            with handing_on:
                running.copy_to(shared, count)
                (call.counters + strip).fetch_add(1)
            with finishing:
                for row, mask in vectors(0, count, running.peaks.lanes):
                    peak, total = ((part + row).load() for part in running)
                    (out + (start + row)).store(peak + log(total), mask)
                    with when(residual.as_integer() != 0):
                        (residual + (start + row)).store(peak, mask)
                        (residual + (sizes.batches * sizes.n + start + row)).store(total, mask)


def _add(target: Pointer, source: Pointer, count: Operand, turn: Turn, factor: Register | None = None) -> None:
    for place, mask in vectors(0, count, source.lanes):
        part = Variable((source + place).load())
        if factor is not None:
            part.value = where(part.value == 0.0, 0.0, part.value * factor)
        with when(~turn.is_first):
            part.value += (target + place).load(mask)
        (target + place).store(part.value, mask)


def logsumexp_backward(call: Call, working_type: str, types: tuple[str, str], needs: Needs) -> None:
    """Arrays: x, y, the addresses of (scale, bias, residual, grad), dx, dy, sums, and scratch.

    dx and dy are (copy, batch, row, d), of the two `types`. `needs` says whether they and the sums
    are wanted. Those are each row's part of dscale, (copy, batch, n), and then dbias, (copy, batch, m).
    """
    scale, bias, residual, grad = (pointer_at(call.arrays[2][i]).holding(working_type) for i in range(4))
    blocks = Blocks(call, call.arrays[6], working_type)
    sizes, blocking, grid, scratch = blocks.sizes, blocks.blocking, blocks.grid, blocks.scratch
    gradients = [array.holding(name, working_type) for array, name in zip(call.arrays[3:5], types, strict=True)]
    staged = [scratch.moved(at) if need else None for at, need in zip((blocking.dx, blocking.dy), needs, strict=False)]
    own_sums = blocks.row_items(2, working_type), scratch.moved(blocking.column_sums)
    sums = [
        call.arrays[5].holding(working_type) + start for start in (0, blocking.row_copies * sizes.batches * sizes.n)
    ]
    for task in call.tasks():
        batch, turns = task // grid.tasks, grid.turns(task % grid.tasks)
        blocks.place(batch, turns[0].block, turns[1].block)
        blocks.find_values(scale, bias)
        start = batch * sizes.n + blocks.top
        kept = residual + start, residual + (sizes.batches * sizes.n + start)
        blocks.weigh(*kept, grad + start, own_sums if needs[2] else None)
        if any(staged):
            blocks.run(blocking.backward_kernel, blocks.inner.backward_plan, blocks.weights, blocks.values, *staged)
        extents = (sizes.n, blocks.top, blocks.rows), (sizes.m, blocks.left, blocks.columns)
        for side, (turn, (length, first, count)) in enumerate(zip(turns, extents, strict=True)):
            source, counter = staged[side], call.counters + (batch * grid.counters + turn.counter)
            if source or needs[2]:
                wait_for(counter, turn.earlier)
                row = (turn.copy * sizes.batches + batch) * length + first
                if source:  # scaling the weights instead could take them out of range
                    _add(gradients[side] + row * sizes.d, source, count * sizes.d, turn, blocks.scale)
                if needs[2]:
                    _add(sums[side] + row, own_sums[side], count, turn)
                counter.fetch_add(1)
