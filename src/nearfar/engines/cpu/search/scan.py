"""The kernels that go through a whole slice of the corpus, in order.

Each starts with its screen, if it has one, and finishes without it once the candidates have cost
more than the screen has saved. Many queries then go on with the direct tile, and a few by working
out every pair.
"""

from collections.abc import Callable
from typing import Any

from nearfar.engines.cpu.direct import Direct
from nearfar.engines.cpu.flow import Variable, either, loop, repeat_while, true_lanes, when
from nearfar.engines.cpu.folds import Range
from nearfar.engines.cpu.kernel import Call
from nearfar.engines.cpu.memory import lanes_of
from nearfar.engines.cpu.registers import Register, lane_numbers, least, most, where, word
from nearfar.engines.cpu.search.candidates import Candidates
from nearfar.engines.cpu.search.order import Entry
from nearfar.engines.cpu.search.quantised import Parts
from nearfar.engines.cpu.search.screens import MOST_QUERIES, STREAMED_ROWS, ByteRows, ByteTiles, Screen, Singly
from nearfar.engines.cpu.search.selection import selection_for
from nearfar.engines.cpu.search.tasks import Context, Task
from nearfar.engines.cpu.tiles import STRIP_ROWS, Panels, Tiles, panel_rows, strip_slots


class _EveryPair:
    def __init__(self, context: Context, task: Task) -> None:
        self.task = task

    def sift(self, candidates: Candidates, rows: Range) -> None:
        for query in loop(0, self.task.count):
            for row in loop(*rows):
                with when(~self.task.is_own(query, row)):
                    candidates.make_ready(query, row)


class _DirectTiles:
    """The queries lie in panels, so that a vector of values meets a vector of bars. Only suspects are candidates."""

    def __init__(self, context: Context, task: Task) -> None:
        formulas, d, squares = context.formulas, context.sizes.d, context.scratch("squares")
        width, slots = panel_rows(formulas.working_type), strip_slots(formulas.working_type)
        self.context, self.task, self.direct = context, task, Direct(formulas, STRIP_ROWS * MOST_QUERIES)
        self.strip = Panels(formulas, context.scratch("strips"), squares, STRIP_ROWS, slots, d)
        self.panels = Panels(formulas, context.scratch("panels"), squares + slots, width, width, d)
        self.is_packed, self.least_query = Variable(task.count < 0), Variable(formulas.zero)

    def _pack(self, rows: Range) -> None:
        task, count = self.task, rows[1] - rows[0]
        with when(~self.is_packed.value):
            self.panels.pack(task.queries, task.count, None)
            self.is_packed.value = task.count >= 0
            if self.direct.suspects_zeros:
                self.least_query.value = self.panels.least_magnitude(task.count)
        self.strip.pack(task.corpus.starting(rows[0]), count, None)
        if self.direct.suspects_zeros:
            self.direct.note_least_magnitudes(self.strip.least_magnitude(count), self.least_query.value)

    def sift(self, candidates: Candidates, rows: Range) -> None:
        task, selection, d, (top, bottom) = self.task, candidates.selection, self.context.sizes.d, rows
        lanes, pitch = self.context.formulas.lanes, (task.count + self.panels.rows - 1) & -self.panels.rows
        self._pack(rows)
        tiles = Tiles(self.strip.data, bottom - top, self.panels.data, (0, task.count), pitch, d)
        self.direct.state.read(self.direct.reading, tiles, (0, STRIP_ROWS * pitch), (0, d))
        for row in loop(top, bottom):
            own, index = word(least(most(row - task.own_row_of_first, -1), task.count)), selection.narrow(row)
            for first in loop(0, task.count, lanes):
                squares = self.strip.squares[row - top], (self.panels.squares + first).load()
                values, suspect = self.direct.finish((row - top) * pitch + first, *squares)
                queries = lane_numbers(lanes) + word(first)
                is_real, keys = (queries < word(task.count)) & (queries != own), selection.keys.of(values)
                bar_keys, bar_rows = selection.bar_keys + first, selection.bar_rows + first
                # Rows come in order, so one that ties with the bar comes after it.
                is_better = (keys < bar_keys.load()) & is_real & ~suspect
                with either(selection.keeps_one) as (at_once, one_by_one):
                    with at_once:
                        bar_keys.store(where(is_better, keys, bar_keys.load()))
                        bar_rows.store(where(is_better, index, bar_rows.load()))
                    with one_by_one, when(is_better.any(), likely=False):
                        each = lanes_of(keys, selection.keys.type_name)
                        for lane in true_lanes(is_better):
                            selection.offer(first + lane, Entry(each[lane], index))
                for lane in true_lanes(suspect & is_real):
                    candidates.make_ready(first + lane, row)


def _scan(context: Context, step: int, screen_kind: Any, plain_kind: Any) -> None:
    for task in context.tasks():
        selection, plain = selection_for(context, task), plain_kind(context, task)
        screen: Screen | None = screen_kind and screen_kind(context, task)
        candidates = Candidates(selection, screen.threshold if screen else None)
        top, is_screening = Variable(0), Variable(context.work.screens != 0)
        for _ in repeat_while(_more_rows(top, task, candidates)):
            rows, gives_up = (top.value, least(top.value + step, task.rows)), Variable(task.rows < 0)
            with either(is_screening.value) as (screened, unscreened):
                with screened:
                    if screen:
                        screen.sift(candidates, rows)
                        gives_up.value = candidates.is_costing_more(rows[1])
                with unscreened:
                    plain.sift(candidates, rows)
            candidates.settle(gives_up.value | (rows[1] == task.rows))
            top.value, is_screening.value = rows[1], is_screening.value & ~gives_up.value
        selection.close()


def _more_rows(top: Variable, task: Task, candidates: Candidates) -> Callable[[], Register]:
    return lambda: (top.value < task.rows) & candidates.selection.is_open()


def scan_few(call: Call, *variant: Any) -> None:
    _scan(Context(call, variant), STREAMED_ROWS, Singly, _EveryPair)


def scan_few_bytes(call: Call, *variant: Any) -> None:
    _scan(Context(call, variant, Parts), STREAMED_ROWS, ByteRows, _EveryPair)


def scan_many(call: Call, *variant: Any) -> None:
    _scan(Context(call, variant), STRIP_ROWS, None, _DirectTiles)


def scan_many_bytes(call: Call, *variant: Any) -> None:
    _scan(Context(call, variant, Parts), STRIP_ROWS, ByteTiles, _DirectTiles)
