"""The forward kernel for all pairs.

A task packs its columns (rows of y) once, and its rows of x a block at a time. A block meets one
*run* of columns after another, a run being as many panels as stay in the L2 cache. Each strip's
totals for a run are finished from a small buffer, and those that cannot be trusted are listed and
redone *singly*, by the formula for matched vectors.

A metric with a product form starts each task with it, and changes to the direct tile once redoing
entries has cost more than the product saves. With very few rows, every pair is done singly.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from nearfar.engines.cpu.direct import Direct
from nearfar.engines.cpu.flow import Variable, blocks, either, loop, repeat_while, true_lanes, when
from nearfar.engines.cpu.folds import Along, Pass, Range, State
from nearfar.engines.cpu.formulas import Formulas
from nearfar.engines.cpu.kernel import Call
from nearfar.engines.cpu.matrices import FULL, MIRRORED, Entries, Rows, Sizes, copy_transposed
from nearfar.engines.cpu.memory import stack_rows
from nearfar.engines.cpu.registers import Operand, Register, first_lanes, least, most, where
from nearfar.engines.cpu.tiles import STRIP_ROWS, Panels, Tiles, find_centre, panel_rows, plain_readers, strip_slots
from nearfar.metrics.definition import Metric, Product

# The most columns in a run: a strip's totals then take a third of the L1 cache.
LONGEST_RUN = 3072 // STRIP_ROWS
SINGLY, DIRECT, PRODUCT = 0, 1, 2
# Pairs redone together; few, so that their rows stay cached if they need scaling.
_SINGLES = 64
# What redoing a pair costs beyond reading it, as a number of vectors read.
SINGLE_OVERHEAD = 24
# Redoing entries may take this share of the cost of reading each pair once.
_REDO_SHARE = 16


class Blocking(NamedTuple):
    """The fields from `centre` on are byte offsets into a thread's scratch."""

    method: Operand  # with which each task starts
    task_batches: Operand
    task_rows: Operand
    task_columns: Operand
    row_tasks: Operand
    column_tasks: Operand
    block_rows: Operand
    run_columns: Operand
    centre: Operand
    strips: Operand
    strip_squares: Operand
    panels: Operand
    panel_squares: Operand
    suspects: Operand
    scratch_bytes: Operand


@dataclass(frozen=True)
class _Strip:
    rows: Range
    run: Range
    block_start: Register
    task_start: Register  # the first of the packed columns


# (place among the totals, row in the block, column in the task) -> values, and which to redo.
_Finisher = Callable[[Register, Register, Register], tuple[Register, Register]]


class _Forward:
    def __init__(self, call: Call, formulas: Formulas) -> None:
        self.formulas, self.guard, working_type = formulas, call.guard(formulas.working_type), formulas.working_type
        self.sizes, self.blocking, _ = call.fields(Sizes, Blocking)
        blocking, d = self.blocking, self.sizes.d
        scratch = call.own_part(call.arrays[3], blocking.scratch_bytes).holding(working_type)
        self.centre, self.suspects = scratch.moved(blocking.centre), scratch.moved(blocking.suspects).holding("int64")
        width, slots = panel_rows(working_type), strip_slots(working_type)
        self.strips = Panels(
            formulas, scratch.moved(blocking.strips), scratch.moved(blocking.strip_squares), STRIP_ROWS, slots, d
        )
        self.panels = Panels(
            formulas, scratch.moved(blocking.panels), scratch.moved(blocking.panel_squares), width, width, d
        )
        self.direct = Direct(formulas, STRIP_ROWS * LONGEST_RUN)
        self.state = self.direct.state
        self.has_product = formulas.metric.product in (Product.SQUARED_GAP, Product.ANGLE)
        self.method, self.debt, self.suspect_count, self.packed = Variable(0), Variable(0), Variable(0), Variable(-1)
        self.least_column, self.spilling_stop = Variable(formulas.zero), Variable(0)

    def _finish_product(self, place: Register, row: Register, column: Register) -> tuple[Register, Register]:
        formulas, dot = self.formulas, (self.state.totals[0] + place).load()
        if formulas.metric.product is Product.ANGLE:
            return self.direct.cosines(dot), dot > self.guard
        squares = (self.panels.squares + column).load() + self.strips.squares[row]
        totals = (squares - 2.0 * dot,)
        suspect = ~(totals[0] > self.guard * squares) | formulas.suspect(totals)
        return formulas.finish(totals, formulas.unit_scales), suspect

    def _finish_direct(self, place: Register, row: Register, column: Register) -> tuple[Register, Register]:
        return self.direct.finish(place, self.strips.squares[row], (self.panels.squares + column).load())

    def _note_suspect(self, row: Register, column: Register) -> None:
        self.suspects[2 * self.suspect_count.value], self.suspects[2 * self.suspect_count.value + 1] = row, column
        self.suspect_count.value += 1

    def _tile(self, reading: Pass, finisher: _Finisher, strip: _Strip, out: Entries) -> None:
        lanes, pitch, d = self.formulas.lanes, self.blocking.run_columns, self.sizes.d
        (top, bottom), (left, right) = strip.rows, strip.run
        skipped = (self.sizes.first_column(top, left) - left) & -self.panels.rows
        tiles = Tiles(
            self.strips.panel(top - strip.block_start),
            bottom - top,
            self.panels.panel(left - strip.task_start),
            (skipped, right - left),
            pitch,
            d,
            Rows(out[top] + left, (out[top + 1].as_integer() - out[top].as_integer())),
        )
        self.state.read(reading, tiles, (0, STRIP_ROWS * pitch), (0, d))
        for row in loop(top, bottom):
            start, target, found = self.sizes.first_column(row, left), out[row], Variable(self.formulas.zero != 0.0)

            def finish(column: Register, row: Register = row) -> tuple[Register, Register]:
                place = (row - top) * pitch + column - left
                return finisher(place, row - strip.block_start, column - strip.task_start)

            # A masked store is slow on AMD, so the last vector overlaps the one before it or the rows after it.
            for column in loop(start, right - lanes, lanes):
                value, suspect = finish(column)
                (target + column).store(value)
                found.value |= suspect
            last, mask = most(right - lanes, start), first_lanes(right - start, lanes)
            value, suspect = finish(last)
            with either((right - start >= lanes) | (row < self.spilling_stop.value)) as (whole, part):
                with whole:
                    (target + last).store(value)
                with part:
                    (target + last).store(value, mask)
            with when((found.value | (suspect & mask)).any(), likely=False):
                for column in loop(start, right, lanes):
                    for lane in true_lanes(finish(column)[1] & first_lanes(right - column, lanes)):
                        self._note_suspect(row, column + lane)

    def _redo_suspects(self, x: Rows, y: Rows, out: Entries) -> None:
        state, listed = State(self.formulas, _SINGLES), Variable(0)
        (results,) = stack_rows(self.formulas.working_type, 1, _SINGLES)

        def rows(pair: Register) -> tuple[Register, Register]:
            return self.suspects[2 * (listed.value + pair)], self.suspects[2 * (listed.value + pair) + 1]

        for listed.value, last in blocks(0, self.suspect_count.value, _SINGLES):
            count = last - listed.value
            state.fill(Along(lambda pair: (x[rows(pair)[0]], y[rows(pair)[1]])), count, self.sizes.d)
            for pair in loop(0, count, self.formulas.lanes):
                (results + pair).store(self.formulas.finish(*state.at(pair)))
            for pair in loop(0, count):
                row, column = rows(pair)
                out[row][column] = results[pair]

    def _charge_product(self, strip: _Strip) -> None:
        """Give the product up if its suspects cost too much. A strip's own diagonal is on credit."""
        vectors = self.sizes.d // self.formulas.lanes + 1
        pairs = (strip.rows[1] - strip.rows[0]) * (strip.run[1] - strip.run[0])
        self.debt.value += self.suspect_count.value * (vectors + SINGLE_OVERHEAD) - pairs * vectors // _REDO_SHARE
        with when(self.debt.value > 4 * STRIP_ROWS * (vectors + SINGLE_OVERHEAD)):
            self.method.value, self.suspect_count.value = DIRECT, 0

    def _strip(self, strip: _Strip, x: Rows, y: Rows, out: Entries) -> None:
        method, self.suspect_count.value = self.method.value, 0
        with when(method == SINGLY):
            for column in loop(*strip.run):
                for row in loop(*strip.rows):
                    with when(column >= self.sizes.first_column(row, 0)):
                        self._note_suspect(row, column)
        with when(method == DIRECT):
            self._tile(self.direct.reading, self._finish_direct, strip, out)
        if self.has_product:
            with when(method == PRODUCT):
                self._tile(self.direct.pass_of("dot"), self._finish_product, strip, out)
                self._charge_product(strip)
        self._redo_suspects(x, y, out)

    def _pack(self, key: Register, x: Rows, rows: Range, y: Rows, columns: Range) -> None:
        method, centre = self.method.value, self.centre if self.formulas.metric.product is Product.SQUARED_GAP else None
        with when(self.packed.value != 3 * key + method):
            self.packed.value, count, source = 3 * key + method, columns[1] - columns[0], y.starting(columns[0])
            if centre:  # the direct tile's is zero
                find_centre(
                    centre,
                    plain_readers(source),
                    where(method == PRODUCT, count, 0),
                    self.sizes.d,
                )
            self.panels.pack(source, count, centre)
            if self.direct.suspects_zeros:
                with when(method == DIRECT):
                    self.least_column.value = self.panels.least_magnitude(count)
        self.strips.pack(x.starting(rows[0]), rows[1] - rows[0], centre)
        if self.direct.suspects_zeros:
            with when(method == DIRECT):
                self.direct.note_least_magnitudes(
                    self.strips.least_magnitude(rows[1] - rows[0]), self.least_column.value
                )

    def task(self, key: Register, x: Rows, rows: Range, y: Rows, columns: Range, out: Entries) -> None:
        """`key` tells these columns from any others, so that a thread can keep them packed."""
        sizes, blocking = self.sizes, self.blocking
        self.method.value, self.debt.value = blocking.method, 0
        is_narrow = (sizes.entries == FULL) & (sizes.m < self.formulas.lanes)
        self.spilling_stop.value = where(is_narrow, rows[1] - (sizes.m + self.formulas.lanes - 1) // sizes.m, 0)
        top, stop = Variable(rows[0]), where(sizes.entries == FULL, rows[1], least(rows[1], columns[1]))
        for _ in repeat_while(lambda: top.value < stop):
            block, method = (top.value, least(top.value + blocking.block_rows, stop)), self.method.value
            with when(method != SINGLY):
                self._pack(key, x, block, y, columns)
            for run in blocks(*columns, blocking.run_columns):
                for strip in blocks(*block, STRIP_ROWS):
                    with when((self.method.value == method) & (sizes.first_column(strip[0], 0) < run[1])):
                        self._strip(_Strip(strip, run, block[0], columns[0]), x, y, out)
            with when(self.method.value == method):  # otherwise the block starts again
                top.value = block[1]
                with when(sizes.entries == MIRRORED):
                    square = Rows(out.first, out.stride)
                    copy_transposed(square, square, block, (most(columns[0], block[0]), columns[1]), lambda i, j: j > i)


def all_pairs_forward(call: Call, metric: Metric, working_type: str, x_type: str, y_type: str) -> None:
    """Arrays: x, y, the result, and scratch."""
    forward = _Forward(call, Formulas(metric, working_type, call.params(working_type)))
    sizes, blocking = forward.sizes, forward.blocking
    for task in call.tasks():
        top, rest = task % blocking.row_tasks * blocking.task_rows, task // blocking.row_tasks
        left, first = (
            rest % blocking.column_tasks * blocking.task_columns,
            rest // blocking.column_tasks * blocking.task_batches,
        )
        rows, columns = (
            (top, least(top + blocking.task_rows, sizes.n)),
            (left, least(left + blocking.task_columns, sizes.m)),
        )
        for batch in loop(first, least(first + blocking.task_batches, sizes.batches)):
            x, y = sizes.rows(
                call.arrays[0].holding(x_type, working_type), call.arrays[1].holding(y_type, working_type), batch
            )
            forward.task(
                batch * sizes.m + left, x, rows, y, columns, sizes.dense(call.arrays[2].holding(working_type), batch)
            )
