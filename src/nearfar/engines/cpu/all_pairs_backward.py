"""The backward kernel for all pairs.

A task sums a block's gradients in its own scratch, and then adds them to the result when the plan
says that its turn has come, so the order of every sum is fixed.
"""

from typing import NamedTuple

from nearfar.engines.cpu.backward_blocks import Block
from nearfar.engines.cpu.backward_sides import Side
from nearfar.engines.cpu.flow import loop
from nearfar.engines.cpu.formulas import Formulas
from nearfar.engines.cpu.kernel import Call, wait_for
from nearfar.engines.cpu.matrices import Entries, Rows, Sizes
from nearfar.engines.cpu.registers import Operand, least
from nearfar.metrics.definition import Metric


class Blocking(NamedTuple):
    """The plan's table has two `Turn`s for each block of one batch item. Offsets and strides are in bytes."""

    grad_batch_stride: Operand
    grad_stride: Operand
    first_way: Operand  # in which a block is tried
    piece_length: Operand  # long rows are cut into pieces, each of which counts as a batch item
    pieces: Operand
    task_batches: Operand
    item_tasks: Operand
    item_counters: Operand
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


class Turn(NamedTuple):
    """Where one side of a block goes: after `earlier` others on `counter`, into copy `copy` of the gradient."""

    start: Operand
    counter: Operand
    earlier: Operand
    copy: Operand
    is_first: Operand


def all_pairs_backward(
    call: Call, metric: Metric, working_type: str, x_type: str, y_type: str, needs: tuple[bool, bool]
) -> None:
    """Arrays: x, y, the result's gradient, the result, dx, dy and scratch. dx and dy are (copy, batch, row, d)."""
    formulas = Formulas(metric, working_type, call.params(working_type))
    sizes, blocking, table = call.fields(Sizes, Blocking)
    grad, out, *targets = (array.holding(working_type) for array in call.arrays[2:6])
    scratch = call.own_part(call.arrays[6], blocking.scratch_bytes).holding(working_type)
    turn_length = len(Turn._fields)
    for task in call.tasks():
        entry, first = (
            table + task % blocking.item_tasks * (2 * turn_length),
            task // blocking.item_tasks * blocking.task_batches,
        )
        turns = [Turn(*(entry[side * turn_length + i] for i in range(turn_length))) for side in (0, 1)]
        rows = turns[0].start, least(turns[0].start + blocking.block_rows, sizes.n)
        columns = turns[1].start, least(turns[1].start + blocking.block_columns, sizes.m)
        for item in loop(first, least(first + blocking.task_batches, sizes.batches * blocking.pieces)):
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
                    counter = call.counters + (item * blocking.item_counters + turn.counter)
                    wait_for(counter, turn.earlier)
                    piece = target + ((turn.copy * sizes.batches + batch) * count * sizes.d + start)
                    side.commit(Rows(piece, sizes.d * piece.item_bytes), turn.is_first, factor, state)
                    counter.fetch_add(1)
