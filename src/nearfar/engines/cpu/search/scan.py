"""The kernels that go through a whole slice of the corpus.

Each starts with its screen, if it has one, and finishes without it once the candidates have cost
more than the screen has saved. Many queries then go on with the direct tile, and a few by working
out every pair.
"""

from typing import Any

from nearfar.engines.cpu.direct import Direct
from nearfar.engines.cpu.flow import Variable, either, loop, repeat_while, true_lanes_of, when
from nearfar.engines.cpu.folds import Range
from nearfar.engines.cpu.kernel import Call
from nearfar.engines.cpu.memory import on_stack
from nearfar.engines.cpu.registers import Register, constant, lane_numbers, least, most, where
from nearfar.engines.cpu.search.candidates import Candidates
from nearfar.engines.cpu.search.order import Entry
from nearfar.engines.cpu.search.quantised import Parts
from nearfar.engines.cpu.search.screens import MOST_QUERIES, STREAMED_ROWS, ByteRows, ByteTiles, Screen, Singly
from nearfar.engines.cpu.search.selection import selection_for
from nearfar.engines.cpu.search.tasks import Context, Task
from nearfar.engines.cpu.team import checkpoint
from nearfar.engines.cpu.tiles import STRIP_ROWS, Panels, Tiles, panel_rows, strip_slots

# Each pass over the corpus takes 2^4 times as many strips as the last.
_PASS_BITS = 4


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
        keys, suspect_key = on_stack(selection.keys.type_name, STRIP_ROWS, lanes), ~selection.keys.missing
        for first in loop(0, task.count, lanes):
            bar = Entry((selection.bars.keys + first).load(), (selection.bars.indices + first).load())
            # A row that ties with the bar comes before it if its whole strip does.
            limit = bar.key + where(bar.row > selection.narrow(top), bar.key.like(1), 0)
            best, best_row = Variable(limit), Variable(bar.row)
            own = selection.narrow(lane_numbers(lanes)) + selection.narrow(
                least(most(task.own_row_of_first + first, -lanes), task.rows)
            )
            for row in loop(top, bottom):
                squares = self.strip.squares[row - top], (self.panels.squares + first).load()
                values, suspect = self.direct.finish((row - top) * pitch + first, *squares)
                key = where(suspect, suspect_key, selection.keys.of(values))
                key = where(own == selection.narrow(row), selection.keys.missing, key)
                (keys + (row - top) * lanes).store(key)
                best_row.value, best.value = (
                    where(key < best.value, selection.narrow(row), best_row.value),
                    least(key, best.value),
                )
            is_settled = selection.keeps_one & ~((best.value == suspect_key) & (best.value < limit)).any()
            with either(is_settled) as (at_once, one_by_one):
                with at_once:
                    (selection.bars.keys + first).store(where(best.value < limit, best.value, bar.key))
                    (selection.bars.indices + first).store(best_row.value)
                with one_by_one, when((best.value < limit).any(), likely=False):
                    for row, lane in true_lanes_of([(keys + row * lanes).load() < limit for row in range(STRIP_ROWS)]):
                        key = keys[row * lanes + lane]
                        with when(top + row < bottom), either(key == suspect_key) as (suspected, trusted):
                            with suspected:
                                candidates.make_ready(first + lane, top + row)
                            with trusted:
                                selection.offer(first + lane, Entry(key, selection.narrow(top + row)))


class _Order:
    """Strips in passes: ..., every 256th, every 16th, and then the rest, which is most of them and nearly in order.

    A pass starts with bars from all over the corpus, so few of its rows beat them even if each beats the last.
    """

    def __init__(self, rows: Register, step: int) -> None:
        self.rows, self.step, self.count = rows, step, (rows + step - 1) // step
        widest = constant(1) << (63 - most(self.count - 1, 1).apply_counting("ctlz")) // _PASS_BITS * _PASS_BITS
        self._strip, self._stride = Variable(0), Variable(where(rows > 0, widest, 0))

    def has_more(self) -> Register:
        more: Register = self._stride.value > 0
        return more

    def take(self) -> Range:
        top, stride = self._strip.value * self.step, self._stride.value
        strip = self._strip.value + stride
        strip += where(strip & ((stride << _PASS_BITS) - 1) == 0, stride, 0)  # an earlier pass has had it
        self._stride.value = where(strip < self.count, stride, stride >> _PASS_BITS)
        self._strip.value = where(strip < self.count, strip, self._stride.value)
        return top, least(top + self.step, self.rows)


def _go_through(candidates: Candidates, step: int, screen: Screen | None, plain: Any, screens: Register) -> Any:
    """Stops early if the screen has misjudged. Returns whether it was given up in the first quarter of the rows."""
    task, order = candidates.task, _Order(candidates.task.rows, step)
    rows_done, is_screening, is_useless = Variable(0), Variable(screens), Variable(task.rows < 0)
    candidates.clear()
    for _ in repeat_while(lambda: order.has_more() & candidates.selection.is_open() & ~candidates.has_misjudged.value):
        rows, gives_up = order.take(), Variable(task.rows < 0)
        rows_done.value += step
        with either(is_screening.value) as (screened, unscreened):
            with screened:
                if screen:
                    checkpoint(task.count * step * candidates.context.sizes.d)
                    screen.sift(candidates, rows)
                    gives_up.value = candidates.is_costing_more(rows_done.value)
            with unscreened:
                plain.sift(candidates, rows)
        candidates.settle(gives_up.value | ~order.has_more())
        is_screening.value &= ~gives_up.value
        is_useless.value |= gives_up.value & (4 * rows_done.value < task.rows)
    return is_useless.value


def _scan(context: Context, step: int, screen_kind: Any, plain_kind: Any) -> None:
    # After one misjudgement a thread's guesses allow for the worst, and after a second it does not screen.
    # Nor does it once the screen has proved useless, since its other tasks' rows are much the same.
    misjudgements = Variable(0)
    for task in context.tasks():
        selection, plain = selection_for(context, task), plain_kind(context, task)
        screen: Screen | None = screen_kind and screen_kind(context, task, lambda: misjudgements.value > 0)
        candidates, is_done = Candidates(selection, screen.threshold if screen else None), Variable(task.rows < 0)
        for _ in repeat_while(lambda is_done=is_done: ~is_done.value):  # type: ignore[misc]
            screens = (context.work.screens != 0) & (misjudgements.value < 2)
            is_useless = _go_through(candidates, step, screen, plain, screens)
            is_done.value = ~candidates.has_misjudged.value
            misjudgements.value += where(is_useless, 2, where(is_done.value, 0, 1))
        selection.close()


def scan_few(call: Call, *variant: Any) -> None:
    _scan(Context(call, variant), STREAMED_ROWS, Singly, _EveryPair)


def scan_few_bytes(call: Call, *variant: Any) -> None:
    _scan(Context(call, variant, Parts), STREAMED_ROWS, ByteRows, _EveryPair)


def scan_many(call: Call, *variant: Any) -> None:
    _scan(Context(call, variant), STRIP_ROWS, None, _DirectTiles)


def scan_many_bytes(call: Call, *variant: Any) -> None:
    _scan(Context(call, variant, Parts), STRIP_ROWS, ByteTiles, _DirectTiles)
