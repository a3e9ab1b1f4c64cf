"""The order of neighbours: integer keys for values, and slots that keep (key, row) entries in that order."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from nearfar.engines.cpu.flow import Variable, loop, repeat_while, when
from nearfar.engines.cpu.kernel import Call, wait_for
from nearfar.engines.cpu.memory import Pointer
from nearfar.engines.cpu.registers import FLOATS, INDEX, Operand, Register, least, shuffle, where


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
        else:  # one comparison shortens a heap's chain of dependent steps
            before = (widened(self.key) << 32) + widened(self.row) < (widened(other.key) << 32) + widened(other.row)
        return before

    def unless(self, condition: Register, other: "Entry") -> "Entry":
        return Entry(where(condition, other.key, self.key), where(condition, other.row, self.row))


def widened(integer: Register) -> Register:
    return integer.cast("sext", INDEX)


@dataclass(frozen=True)
class Slots:
    """Entries in memory: either sorted, or a heap with the last one on top."""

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

    def sink(self, entry: Entry, start: Operand, size: Operand) -> None:
        """Put `entry` in place of the one in slot `start`, and let it sink to where it belongs."""
        hole, child = Variable(start), Variable(2 * start + 1)
        for _ in repeat_while(lambda: child.value < size):
            left, right = child.value, least(child.value + 1, size - 1)
            takes_right = self[left].is_before(self[right])
            later, child.value = self[left].unless(takes_right, self[right]), size
            with when(entry.is_before(later)):
                self[hole.value] = later
                hole.value = where(takes_right, right, left)
                child.value = 2 * hole.value + 1
        self[hole.value] = entry

    def sort(self, size: Operand) -> None:
        for done in loop(1, size):
            last = self[size - done]
            self[size - done] = self[0]
            self.sink(last, 0, size - done)


class Rows(NamedTuple):
    count: Operand
    task_rows: Operand
    loose: Operand  # entries that are still to be put in their rows


def sort_rows(call: Call, working_type: str, is_similarity: bool) -> None:
    """Arrays: values, indices and offsets; then any loose values, indices and rows, and a copy of the offsets."""
    keys, (rows, _) = Keys(working_type, is_similarity), call.fields(Rows)
    values, indices, offsets = call.arrays[0].holding(working_type), *call.arrays[1:3]
    loose_values, loose_indices, loose_rows, places = call.arrays[3].holding(working_type), *call.arrays[4:]
    for task in call.tasks():
        with when(task == 0):
            for entry in loop(0, rows.loose):
                place = places[loose_rows[entry]]
                values[place], indices[place] = loose_values[entry], loose_indices[entry]
                places[loose_rows[entry]] = place + 1
            call.counters.fetch_add(1)
        wait_for(call.counters, 1)
        for row in loop(task * rows.task_rows, least((task + 1) * rows.task_rows, rows.count)):
            start, size = offsets[row], offsets[row + 1] - offsets[row]
            heap = Slots((values + start).holding(keys.type_name), indices + start)
            for slot in loop(0, size):
                heap.keys[slot] = where(heap.indices[slot] < 0, keys.missing, keys.of(values[start + slot]))
            for done in loop(0, size >> 1):
                slot = (size >> 1) - 1 - done
                heap.sink(heap[slot], slot, size)
            heap.sort(size)
            for slot in loop(0, size):
                values[start + slot] = keys.value(heap.keys[slot])
