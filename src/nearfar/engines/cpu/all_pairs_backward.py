"""The backward kernel for all pairs.

A task sums a block's gradients in its own scratch, and then adds them to the result when its turn
has come, so the order of every sum is fixed.
"""

from typing import NamedTuple

from nearfar.engines.cpu.backward_blocks import Block
from nearfar.engines.cpu.backward_sides import Side
from nearfar.engines.cpu.flow import loop
from nearfar.engines.cpu.formulas import Formulas
from nearfar.engines.cpu.kernel import Call, wait_for
from nearfar.engines.cpu.matrices import Entries, Rows, Sizes
from nearfar.engines.cpu.registers import Operand, least, where
from nearfar.engines.cpu.turns import Grid
from nearfar.metrics.definition import Metric


class Blocking(NamedTuple):
    """Offsets and strides are in bytes."""

    grad_batch_stride: Operand
    grad_stride: Operand
    first_way: Operand  # in which a block is tried
    piece_length: Operand  # long rows are cut into pieces, each of which counts as a batch item
    pieces: Operand
    task_batches: Operand
    block_rows: Operand
    block_columns: Operand
    x_slice: Operand  # from one slice of packed x to the next
    y_slice: Operand
    x: Operand
    dx: Operand
    y: Operand
    dy: Operand
    centre: Operand
    scratch_bytes: Operand


def all_pairs_backward(
    call: Call, metric: Metric, working_type: str, x_type: str, y_type: str, needs: tuple[bool, bool]
) -> None:
    """Arrays: x, y, the result's gradient, the result, dx, dy and scratch. dx and dy are (copy, batch, row, d)."""
    formulas = Formulas(metric, working_type, call.params(working_type))
    sizes, blocking, grid, _ = call.fields(Sizes, Blocking, Grid)
    grad, out, *targets = (array.holding(working_type) for array in call.arrays[2:6])
    scratch = call.own_part(call.arrays[6], blocking.scratch_bytes).holding(working_type)
    for task in call.tasks():
        turns, first = grid.turns(task % grid.tasks), task // grid.tasks * blocking.task_batches
        top, left = turns[0].block * blocking.block_rows, turns[1].block * blocking.block_columns
        rows = top, least(top + blocking.block_rows, sizes.n)
        columns = left, least(left + blocking.block_columns, sizes.m)
        last = where(left < sizes.m, least(first + blocking.task_batches, sizes.batches * blocking.pieces), first)
        for item in loop(first, last):
            batch, start = item // blocking.pieces, item % blocking.pieces * blocking.piece_length
            d = least(blocking.piece_length, sizes.d - start)
            sources = sizes.rows(
                call.arrays[0].holding(x_type, working_type) + start,
                call.arrays[1].holding(y_type, working_type) + start,
                batch,
            )
            dx, dy = (
                scratch.moved(offset) if needed else None
                for offset, needed in zip((blocking.dx, blocking.dy), needs, strict=True)
            )
            x = Side(formulas, sources[0], rows, d, scratch.moved(blocking.x), dx, blocking.x_slice)
            y = Side(formulas, sources[1], columns, d, scratch.moved(blocking.y), dy, blocking.y_slice)
            upstream = Entries(grad.moved(batch * blocking.grad_batch_stride), blocking.grad_stride, sizes)
            block = Block(formulas, sizes._replace(d=d), x, y, upstream, sizes.dense(out, batch))
            states, factor = block.sum_slopes(
                blocking.first_way, scratch.moved(blocking.centre), call.guard(working_type)
            )
            for side, state, turn, target, count in zip(
                (x, y), states, turns, targets, (sizes.n, sizes.m), strict=True
            ):
                if side.gradient:
                    counter = call.counters + (item * grid.counters + turn.counter)
                    wait_for(counter, turn.earlier)
                    piece = target + ((turn.copy * sizes.batches + batch) * count * sizes.d + start)
                    side.commit(Rows(piece, sizes.d * piece.item_bytes), turn.is_first, factor, state)
                    counter.fetch_add(1)
