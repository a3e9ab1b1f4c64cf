"""Rows that a screen could not drop, and their exact values.

A screen gives each pair a *bound* that its score, which is higher for a nearer row, cannot exceed.
A row whose bound is below its query's threshold is dropped. The others *wait*, and most of them are
dropped later without being read. Those that are left at the end are *ready* to be worked out.

Most rows that are among the k best when they come do not stay there, so their exact values would be
wasted. The screen therefore also gives a *guess*, which the score very probably reaches, and the k-th
best guess serves as the threshold. That is proved afterwards: the exact values of the rows with the
best guesses must give a threshold at least as high. If they do not, the search starts again.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nearfar.engines.bounds import VALUE_TOLERANCE
from nearfar.engines.cpu import host
from nearfar.engines.cpu.direct import Direct
from nearfar.engines.cpu.flow import Variable, loop, repeat_while, when
from nearfar.engines.cpu.folds import CHAIN, Along, Pass, Range, State, add_columns, load_all, store_all, values
from nearfar.engines.cpu.formulas import Formulas
from nearfar.engines.cpu.memory import Pointer, lanes_of
from nearfar.engines.cpu.registers import Operand, Register, least, most, where
from nearfar.engines.cpu.search.order import Entry, widened
from nearfar.engines.cpu.search.selection import Best, Nearest
from nearfar.engines.cpu.shuffles import column_count, columns_within
from nearfar.engines.cpu.tiles import CHUNK
from nearfar.engines.cpu.unit_rows import UnitRows, row_squares

# Cycles to list a candidate, and to work out its value: for the pair, and for each vector of it.
LISTING_CYCLES, PAIR_CYCLES, VECTOR_CYCLES = 60, 60, 14
WAITING_ITEMS = 3


def screening_margin(formulas: Formulas) -> Operand:
    """More than two formulas that each meet the contract can differ by, relative to a distance."""
    p = formulas.params.p
    return 3 * VALUE_TOLERANCE[formulas.working_type] / where((p > 0.0) & (p < 1.0), p, 1.0)


@dataclass(frozen=True)
class _Listed:
    """A `folds.Layout` for one vector of unrelated pairs, which sums exactly as `tiles.Tiles` does."""

    sides: list[list[Pointer]]
    units: list[UnitRows]

    def segment(self, working_type: str) -> int:
        return CHUNK[working_type] * CHAIN[working_type]

    def fold(self, reading: Pass, pairs: Range, coordinates: Range) -> None:
        (start, stop), formulas, width = coordinates, reading.formulas, column_count(self.sides[0][0])
        for first in loop(start, most(stop, start + 1), CHUNK[formulas.working_type]):
            totals, last = reading.running(), least(first + CHUNK[formulas.working_type], stop)
            for k in loop(first, last, width):
                columns = [columns_within([row + k for row in rows], stop - k) for rows in self.sides]
                if self.units:
                    columns = [list(map(unit, side)) for unit, side in zip(self.units, columns, strict=True)]
                add_columns(reading, totals, columns, formulas.unit_scales, stop - k)
            with when(first > start):
                reading.add(totals, load_all(reading.results, 0))
            store_all(reading.results, 0, values(totals))


class _Waiting(NamedTuple):
    """One query's list. An entry is these three side by side, each as wide as the working type."""

    bounds: Pointer
    guesses: Pointer
    rows: Pointer

    def at(self, place: Operand) -> list[Register]:
        return [part[place * WAITING_ITEMS] for part in self]

    def put(self, place: Operand, entry: Sequence[Register]) -> None:
        for part, item in zip(self, entry, strict=True):
            part[place * WAITING_ITEMS] = item


class Candidates:
    """`threshold(query, cost)` is the score below which a row is farther than that cost."""

    def __init__(self, selection: Nearest, threshold: Callable[[Register, Register], Register] | None = None) -> None:
        self.selection, self.context, self.task = selection, selection.context, selection.task
        self._threshold, self.thresholds = threshold, self.context.scratch("thresholds")
        self._ready, self._ready_count = self.context.scratch("ready", "int64"), Variable(0)
        self._waiting_counts = self.context.scratch("waiting_counts", "int64")
        # The threshold of a radius never rises, so waiting would gain nothing.
        self._waits = threshold is not None and not self.context.variant.is_radius
        self._guesses = Best(self.context, self.task, True, self.context.offsets.guesses)
        self.cycles = Variable(0)  # spent on candidates so far
        self.has_misjudged = Variable(self.task.count < 0)

    def clear(self) -> None:
        self.selection.clear()
        self.cycles.value, self._ready_count.value, self.has_misjudged.value = 0, 0, self.task.count < 0
        if self._waits:
            self._guesses.clear()
        if self._threshold:
            (self.thresholds + self.task.count).store(self.context.formulas.zero.like(math.inf))
            for query in loop(0, self.task.count):
                self._waiting_counts[query], self.thresholds[query] = 0, self._proved(query)

    def _proved(self, query: Register) -> Register:
        """The threshold that exact values give. Like a guessed one, it may be NaN, which drops nothing."""
        assert self._threshold is not None
        return self._threshold(query, self.selection.keys.cost(self.selection.bars[query].key))

    def _guessed(self, query: Register) -> Register:
        return self._guesses.keys.value(self._guesses.bars[query].key)

    def _raise_threshold(self, query: Register, score: Register) -> None:
        self.thresholds[query] = where(score > self.thresholds[query], score, self.thresholds[query])

    def make_ready(self, query: Operand, row: Operand, if_only: Register | None = None) -> None:
        self._ready[self._ready_count.value] = (query << 32) | row
        self._ready_count.value += 1 if if_only is None else where(if_only, 1, 0)

    def _waiting(self, query: Register) -> _Waiting:
        start = self.context.scratch("waiting") + query * self.context.work.waiting_capacity * WAITING_ITEMS
        return _Waiting(start, start + 1, (start + 2).holding(self.selection.keys.type_name))

    def _thin_out(self, query: Register, ready_guess: Operand, most_left: Operand) -> None:
        """Drop the rows that the threshold has passed. Those with such a guess are ready, or all if too many stay."""
        waiting, left, threshold = self._waiting(query), Variable(0), self.thresholds[query]
        for place in loop(0, self._waiting_counts[query]):
            bound, guess, row = entry = waiting.at(place)
            is_alive, is_ready = ~(bound < threshold), guess >= ready_guess
            waiting.put(left.value, entry)
            left.value += where(is_alive & ~is_ready, 1, 0)
            self.make_ready(query, widened(row), is_alive & is_ready)
        for place in loop(0, where(left.value > most_left, left.value, 0)):
            self.make_ready(query, widened(waiting.at(place)[2]))
        self._waiting_counts[query] = where(left.value > most_left, 0, left.value)

    def add(self, query: Register, row: Register, bound: Register, guess: Register) -> None:
        self.cycles.value += LISTING_CYCLES
        with when(~self.task.is_own(query, row)):
            if not self._waits:
                self.make_ready(query, row)
                return
            count, short_row = self._waiting_counts[query], self.selection.narrow(row)
            self._waiting(query).put(count, (bound, guess, short_row))
            self._waiting_counts[query] = count + 1
            with when(guess > self.thresholds[query]):
                self._guesses.offer(query, Entry(self._guesses.keys.of(guess), short_row))
                self._raise_threshold(query, self._guessed(query))
            with when(count + 1 == self.context.work.waiting_capacity, likely=False):
                self._thin_out(query, math.nan, count - (count >> 2))

    def _exact_values(self, listed: Pointer, count: Register) -> Register:
        formulas, d, task = self.context.formulas, self.context.sizes.d, self.task
        sides: list[Callable[[Operand], Pointer]] = [
            lambda pair: task.queries[listed[pair] >> 32],
            lambda pair: task.corpus[listed[pair] & 0xFFFFFFFF],
        ]
        direct = Direct(formulas, formulas.lanes)
        rows = [[side(least(lane, count - 1)) for lane in range(formulas.lanes)] for side in sides]
        for offset in loop(0, d * rows[1][0].item_bytes, host.CACHE_LINE):
            for row in rows[1]:
                row.moved(offset).prefetch()
        units = [
            UnitRows.in_lanes(row_squares(formulas, side, count, d, formulas.lanes), 0, count)
            for side in sides
            if direct.is_angle
        ]
        direct.state.read(direct.reading, _Listed(rows, units), (0, count), (0, d))
        found, suspect = direct.finish(0, *(unit.square for unit in units))
        result = Variable(found)
        if formulas.metric.scaling and not (direct.is_angle or formulas.value_is_scale):
            with when(suspect.any(), likely=False):
                state = State(formulas, formulas.lanes)
                state.fill(Along(lambda pair: (sides[0](pair), sides[1](pair)), sums=2), count, d)
                result.value = where(suspect, formulas.finish(*state.at(0)), found)
        exact: Register = result.value
        return exact

    def _work_out_ready(self, least_count: Operand) -> None:
        selection, lanes = self.selection, self.context.formulas.lanes
        for _ in repeat_while(lambda: self._ready_count.value >= least_count):
            count = least(self._ready_count.value, lanes)
            self._ready_count.value -= count
            self.cycles.value += count * (PAIR_CYCLES + self.context.sizes.d // lanes * VECTOR_CYCLES)
            listed = self._ready + self._ready_count.value
            keys = lanes_of(selection.keys.of(self._exact_values(listed, count)), selection.keys.type_name)
            for pair in loop(0, count):
                query = listed[pair] >> 32
                selection.offer(query, Entry(keys[pair], selection.narrow(listed[pair] & 0xFFFFFFFF)))
                if self._waits:
                    self._raise_threshold(query, self._proved(query))

    def _choose(self, query: Register, is_first_stage: Register) -> None:
        """First the rows with the best guesses are made ready, and then all that their values leave in doubt."""
        Best(self.context, self.task, True, where(is_first_stage, self.context.offsets.guesses, 0)).tighten(query)
        guessed, proved = self._guessed(query), self._proved(query)
        self.has_misjudged.value |= ~is_first_stage & (guessed > -math.inf) & ~(proved >= guessed)
        self._raise_threshold(query, where(is_first_stage, guessed, proved))
        self._thin_out(query, guessed, where(is_first_stage, self.context.work.waiting_capacity, 0))

    def settle(self, is_final: Register) -> None:
        """Work out the ready rows that fill whole vectors or, at the end of a screen, every candidate."""
        for stage in loop(0, where(is_final, 1 + self._waits, 1)):
            if self._waits:
                for query in loop(0, where(is_final, self.task.count, 0)):
                    self._choose(query, stage == 0)
            self._work_out_ready(where(is_final, 1, self.context.formulas.lanes))

    def is_costing_more(self, rows_done: Register) -> Register:
        """Whether the candidates have cost more than the screen has saved."""
        work = self.context.work
        costs_more: Register = self.cycles.value > self.task.count * (work.credit + (rows_done * work.saving >> 4))
        return costs_more
