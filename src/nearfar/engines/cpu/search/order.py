"""The order of neighbours: integer keys for values, and slots that keep (key, row) entries in that order."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from nearfar.engines.cpu.flow import Variable, loop, repeat_while, when
from nearfar.engines.cpu.kernel import Call, wait_for
from nearfar.engines.cpu.memory import Pointer, on_stack
from nearfar.engines.cpu.registers import FLOATS, INDEX, Operand, Register, least, shuffle, where
from nearfar.engines.cpu.team import checkpoint

# What moving an entry counts for at a checkpoint.
_ENTRY_WORK = 16
# Up to this many entries, comparing all with all is quicker than partitions, whose branches go astray.
_SHORT_RUN = 32


@dataclass(frozen=True)
class Keys:
    """Signed integers as wide as the working type, the smallest for the nearest."""

    working_type: str
    is_similarity: bool

    @property
    def type_name(self) -> str:
        return self.working_type.replace("float", "int")

    @property
    def missing(self) -> int:
        """The largest key. NaN has the one before it."""
        return (1 << (int(self.working_type[-2:]) - 1)) - 1

    def _flipped(self, bits: Register) -> Register:
        """A negative float's bits run the wrong way."""
        return where(bits < 0, self.missing - bits, bits) if self.is_similarity else bits

    def of(self, value: Register) -> Register:
        cost = 0.0 - value if self.is_similarity else value  # never -0
        return where(cost != cost, self.missing - 1, self._flipped(cost.bits()))

    def cost(self, key: Register) -> Register:
        """The value, negated for a similarity; infinity for a missing one."""
        return where(key == self.missing, math.inf, self._flipped(key).cast("bitcast", FLOATS[self.working_type]))

    def value(self, key: Register) -> Register:
        return 0.0 - self.cost(key) if self.is_similarity else self.cost(key)


class Entry(NamedTuple):
    key: Register
    row: Register  # as wide as the key, or as an index

    def is_before(self, other: "Entry") -> Register:
        if self.key.lanes or other.key.lanes or self.row.element != self.key.element or self.key.element == INDEX:
            before: Register = (self.key < other.key) | ((self.key == other.key) & (self.row < other.row))
        else:  # one comparison is quicker than three
            before = (widened(self.key) << 32) + widened(self.row) < (widened(other.key) << 32) + widened(other.row)
        return before

    def unless(self, condition: Register, other: "Entry") -> "Entry":
        return Entry(where(condition, other.key, self.key), where(condition, other.row, self.row))


def widened(integer: Register) -> Register:
    return integer.cast("sext", INDEX)


@dataclass(frozen=True)
class Slots:
    """Entries in memory, no two of them equal."""

    keys: Pointer
    indices: Pointer

    def __getitem__(self, slot: Operand) -> Entry:
        return Entry(self.keys[slot], self.indices[slot])

    def __setitem__(self, slot: Operand, entry: Entry) -> None:
        self.keys[slot], self.indices[slot] = entry

    def insert(self, entry: Entry, size: Operand) -> None:
        """Into sorted slots. Those after it move up in registers: a load across two fresh stores would stall."""
        lanes = self.keys.lanes
        carried = [Variable(part.spread(lanes)) for part in entry]
        for slot in loop(0, size, lanes):
            places = self.keys + slot, self.indices + slot
            here = Entry(*(place.load() for place in places))
            moves = entry.is_before(here)
            for place, old, later, below in zip(places, here, entry.unless(moves, here), carried, strict=True):
                place.store(where(moves, shuffle(below.value, later, range(lanes - 1, 2 * lanes - 1)), old))
                below.value = later

    def _partition(self, start: Register, stop: Register) -> Register:
        """Around the median of three scattered entries, with no branch in the loop. Returns where that ends up."""
        seed, slots = start * 31 + stop, []
        for _ in range(3):
            seed = seed * 6364136223846793005 + 1442695040888963407
            slots.append(start + (((seed >> 33) & 0x7FFFFFFF) * (stop - start) >> 31))
        first, second, third = (self[slot] for slot in slots)
        rises = first.is_before(second)
        middle = where(
            rises == second.is_before(third), slots[1], where(rises == third.is_before(first), slots[0], slots[2])
        )
        pivot, smaller = self[middle], Variable(start)
        self[middle] = self[stop - 1]
        for slot in loop(start, stop - 1):
            entry = self[slot]
            self[slot], self[smaller.value] = self[smaller.value], entry
            smaller.value += entry.is_before(pivot).cast("zext", INDEX)
        self[stop - 1], self[smaller.value] = self[smaller.value], pivot
        place: Register = smaller.value
        return place

    def _sort_short(self, start: Register, count: Register) -> None:
        """Each entry goes after as many as are before it, which a vector counts for all its lanes without a branch."""
        lanes, places = self.keys.lanes, on_stack(self.keys.stored_type, _SHORT_RUN)
        copy = Slots(*(on_stack(part.stored_type, _SHORT_RUN) for part in (self.keys, self.indices)))
        for slot in loop(0, count):
            copy[slot] = self[start + slot]
        for first in loop(0, count, lanes):
            here = Entry(*((part + first).load(lanes=lanes) for part in (copy.keys, copy.indices)))
            before = Variable(here.key.like(0))
            for slot in loop(0, count):
                before.value -= copy[slot].is_before(here).cast("sext", here.key.element)
            (places + first).store(before.value)
        for slot in loop(0, count):
            self[start + widened(places[slot])] = copy[slot]

    def arrange(self, among: tuple[Operand, Operand], wanted: tuple[Operand, Operand], is_sort: bool = False) -> None:
        """Quicksort, but only until the `wanted` slots hold what a full sort would put there. A sort wants many."""
        stack, depth = on_stack("int64", 2 * 64), Variable(2)
        stack[0], stack[1] = among
        for _ in repeat_while(lambda: depth.value > 0):
            depth.value -= 2
            start, stop = stack[depth.value], stack[depth.value + 1]
            if is_sort:
                with when(stop - start <= _SHORT_RUN):
                    self._sort_short(start, stop - start)
            with when(stop - start > (_SHORT_RUN if is_sort else 1)):
                checkpoint((stop - start) * _ENTRY_WORK)
                place = self._partition(start, stop)
                # The shorter side goes on top, which bounds the depth.
                is_low_longer = place - start > stop - place
                for takes_low in (is_low_longer, ~is_low_longer):
                    first, last = where(takes_low, start, place + 1), where(takes_low, place, stop)
                    stack[depth.value], stack[depth.value + 1] = first, last
                    depth.value += where((last - first > 1) & (first < wanted[1]) & (last > wanted[0]), 2, 0)


class Rows(NamedTuple):
    count: Operand
    task_rows: Operand
    wanted: Operand  # at the start of each row; the rest is left as rubbish
    loose: Operand  # entries that are still to be put in their rows


def sort_rows(call: Call, working_type: str, is_similarity: bool) -> None:
    """Arrays: values, indices and offsets; then any loose values, indices and rows, and then the offsets are all 0."""
    keys, (rows, _) = Keys(working_type, is_similarity), call.fields(Rows)
    values, indices, offsets = call.arrays[0].holding(working_type), *call.arrays[1:3]
    loose_values, loose_indices, loose_rows = call.arrays[3].holding(working_type), *call.arrays[4:6]
    for task in call.tasks():
        with when(task == 0):
            ends, total = offsets + 1, Variable(0)
            for entry in loop(0, rows.loose):
                checkpoint()
                ends[loose_rows[entry]] += 1
            for row in loop(0, where(rows.loose > 0, rows.count, 0)):  # each row is empty, at its start
                ends[row], total.value = total.value, total.value + ends[row]
            for entry in loop(0, rows.loose):
                checkpoint()
                place = ends[loose_rows[entry]]
                values[place], indices[place] = loose_values[entry], loose_indices[entry]
                ends[loose_rows[entry]] = place + 1
            call.counters.fetch_add(1)
        wait_for(call.counters, 1)
        for row in loop(task * rows.task_rows, least((task + 1) * rows.task_rows, rows.count)):
            start, size = offsets[row], offsets[row + 1] - offsets[row]
            slots = Slots((values + start).holding(keys.type_name), indices + start)
            for slot in loop(0, size):
                is_missing = slots.indices[slot] < 0
                slots[slot] = Entry(
                    where(is_missing, keys.missing, keys.of(values[start + slot])),
                    where(is_missing, slot, slots.indices[slot]),
                )
            slots.arrange((0, size), (0, least(size, rows.wanted)), is_sort=True)
            for slot in loop(0, least(size, rows.wanted)):
                key, index = slots[slot]
                values[start + slot], slots.indices[slot] = keys.value(key), where(key == keys.missing, -1, index)
