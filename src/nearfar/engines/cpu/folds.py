"""The state (totals, then scales) of a run of pairs, each read straight from its two vectors.

A layout folds one segment of coordinates, in blocks short enough that no term passes through more
than about 70 roundings in float32 (2100 in float64). Segments then merge in float64, so the error
does not grow with d. Results go to buffers with one item for each pair.
"""

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce
from typing import Protocol, TypeAlias

from nearfar.engines.cpu import host
from nearfar.engines.cpu.flow import Variable, blocks, either, loop, vectors, when
from nearfar.engines.cpu.formulas import MERGES, Formulas
from nearfar.engines.cpu.memory import Pointer, on_stack, stack_rows
from nearfar.engines.cpu.registers import Operand, Register, first_lanes, least, most, unify, where
from nearfar.engines.cpu.shuffles import fold_each
from nearfar.metrics.definition import Fold, Values

# The most terms that are added one after another.
CHAIN = {"float32": 32, "float64": 1024}
# Independent sums along a row, to cover the latency of an addition.
_ALONG_SUMS = 4
# Coordinates read side by side across pairs: few enough streams for the hardware to prefetch.
ACROSS_DEPTH = 8

Range: TypeAlias = tuple[Operand, Operand]
Locate: TypeAlias = Callable[[Register], tuple[Pointer, Pointer | None]]


@dataclass(frozen=True)
class Pass:
    """One reading of the coordinates: what is folded, how, and where the results go."""

    formulas: Formulas
    terms: Callable[[Register, Register, Values], Values]
    fold: Fold
    results: list[Pointer]
    scales: list[Pointer] | None = None  # None for scales of 1
    is_rare: bool = False  # and so better small than fast

    @property
    def start(self) -> Register:
        return self.formulas.zero.like(self.fold.start)

    def running(self) -> list[Variable]:
        return [Variable(self.start) for _ in self.results]

    def read(self, x: Pointer, y: Pointer | None, scales: Values, mask: Register | None) -> Values:
        terms = self.terms(x.load(mask), self.formulas.zero if y is None else y.load(mask), scales)
        return terms if mask is None else tuple(where(mask, term, self.start) for term in terms)

    def add(self, running: list[Variable], terms: Values) -> None:
        for total, term in zip(running, terms, strict=True):
            total.value = MERGES[self.fold](total.value, term)


def values(variables: list[Variable]) -> Values:
    return tuple(variable.value for variable in variables)


def load_all(buffers: list[Pointer], index: Operand) -> Values:
    return tuple((buffer + index).load() for buffer in buffers)


def store_all(buffers: list[Pointer], index: Operand, items: Values) -> None:
    for buffer, item in zip(buffers, items, strict=True):
        (buffer + index).store(item)


class Layout(Protocol):
    def segment(self, working_type: str) -> Operand:
        """The most coordinates that `fold` takes at once."""

    def fold(self, reading: Pass, pairs: Range, coordinates: Range) -> None:
        """Write each pair's results. The range of pairs starts at a multiple of the lane count."""


@dataclass(frozen=True)
class Along:
    """Each vector is contiguous, and the lanes run along it. A group of rows folds its lanes together."""

    locate: Locate
    sums: int = _ALONG_SUMS

    def segment(self, working_type: str) -> int:
        return CHAIN[working_type] ** 2 * host.lane_count(working_type)

    def fold(self, reading: Pass, pairs: Range, coordinates: Range) -> None:
        lanes, (start, stop) = reading.formulas.lanes, coordinates
        unfolded = [on_stack(reading.formulas.working_type, lanes, lanes) for _ in reading.results]

        def rows(first: Register, last: Register) -> Iterator[tuple[Register, Callable[..., Values]]]:
            for pair in loop(first, last):
                x, y = self.locate(pair)
                scales = reading.formulas.unit_scales
                if reading.scales is not None:
                    scales = tuple(scale[pair].spread(lanes) for scale in reading.scales)
                yield (
                    (pair - first) * lanes,
                    lambda k, mask, x=x, y=y, scales=scales: reading.read(x + k, y and y + k, scales, mask),
                )

        for first, last in blocks(*pairs, lanes):
            with when(last - first < lanes):  # leftover bits could be subnormal, and so slow
                for slot in loop((last - first) * lanes, lanes * lanes, lanes):
                    store_all(unfolded, slot, (reading.start,) * len(unfolded))
            if reading.is_rare:
                for slot, read in rows(first, last):
                    store_all(unfolded, slot, _fold_row(reading, read, start, stop, 1))
            else:
                with either(stop - start <= lanes) as (short, long):
                    with short:
                        mask = first_lanes(stop - start, lanes)
                        for slot, read in rows(first, last):
                            store_all(unfolded, slot, read(start, mask))
                    with long:
                        for slot, read in rows(first, last):
                            store_all(unfolded, slot, _fold_row(reading, read, start, stop, self.sums))
            for result, square in zip(reading.results, unfolded, strict=True):
                each = [(square + row * lanes).load() for row in range(lanes)]
                (result + first).store(fold_each(each, MERGES[reading.fold]))


def _fold_row(reading: Pass, read: Callable[..., Values], start: Operand, stop: Operand, sums: int) -> Values:
    lanes = reading.formulas.lanes
    sums = max(1, min(sums, 6 // len(reading.results)))  # more would not fit 16 registers
    width = sums * lanes
    whole_stop = stop - (stop - start) % width
    totals = reading.running()
    for first, last in blocks(start, whole_stop, CHAIN[reading.formulas.working_type] * width):
        parts = [reading.running() for _ in range(sums)]
        for k in loop(first, last, width):
            for i, part in enumerate(parts):
                reading.add(part, read(k + i * lanes, None))
        for part in parts[1:]:
            reading.add(parts[0], values(part))
        reading.add(totals, values(parts[0]))
    for k in loop(whole_stop, stop, lanes):
        reading.add(totals, read(k, first_lanes(stop - k, lanes)))
    return values(totals)


@dataclass(frozen=True)
class Across:
    """Neighbouring pairs are contiguous, and each lane follows one pair. Steps are bytes per coordinate."""

    locate: Locate
    x_step: Register
    y_step: Register

    def segment(self, working_type: str) -> int:
        return 2 * CHAIN[working_type] * ACROSS_DEPTH

    def at(self, pair: Register, k: Register) -> tuple[Pointer, Pointer | None]:
        x, y = self.locate(pair)
        return x.moved(k * self.x_step), y and y.moved(k * self.y_step)

    def fold(self, reading: Pass, pairs: Range, coordinates: Range) -> None:
        lanes = reading.formulas.lanes
        for pair in loop(*pairs, lanes):
            store_all(reading.results, pair, (reading.start,) * len(reading.results))
        for first, last in blocks(*coordinates, ACROSS_DEPTH):
            masked = ((pair, first_lanes(pairs[1] - pair, lanes)) for pair in loop(*pairs, lanes))
            for pair, mask in masked if reading.is_rare else vectors(*pairs, lanes):
                scales = reading.formulas.unit_scales if reading.scales is None else load_all(reading.scales, pair)
                totals = reading.running()
                for k in loop(first, last):
                    reading.add(totals, reading.read(*self.at(pair, k), scales, mask))
                reading.add(totals, load_all(reading.results, pair))
                store_all(reading.results, pair, values(totals))


def merging_wide(
    reading: Pass, pairs: Range, capacity: int, start: Operand, stop: Operand, step: Operand
) -> Iterator[Range]:
    """Yields each step's range, for which the caller fills `reading.results`; leaves their merge there.

    An empty range is yielded once, so that the results are those of folding nothing.
    """
    lanes, merge = reading.formulas.lanes, MERGES[reading.fold]
    wide = stack_rows("float64", len(reading.results), capacity)
    for first in loop(start, most(stop, start + 1), step):
        yield first, least(first + step, stop)
        with when(stop - start > step, likely=False):
            for pair in loop(*pairs, lanes):
                for total, result in zip(wide, reading.results, strict=True):
                    part = (result + pair).load().to("float64")
                    merged = where(first == start, part, merge((total + pair).load(lanes=lanes), part))
                    (total + pair).store(merged)
                    (result + pair).store(merged)


class State:
    """Buffers for the state of up to `capacity` pairs, and the passes that fill them."""

    def __init__(self, formulas: Formulas, capacity: int) -> None:
        metric = formulas.metric
        self.formulas, self.capacity = formulas, capacity
        self.totals = stack_rows(formulas.working_type, metric.total_count, capacity)
        self.scales = stack_rows(formulas.working_type, metric.scale_count, capacity)
        # All that ordinary data needs, and the only pass that threads ever share.
        self.first_pass = (
            self._sizes() if formulas.value_is_scale else Pass(formulas, formulas.terms, Fold.SUM, self.totals)
        )

    def _sizes(self, is_rare: bool = False) -> Pass:
        scaling = self.formulas.metric.scaling
        assert scaling is not None
        return Pass(self.formulas, lambda x, y, _: self.formulas.sizes(x, y), scaling.fold, self.scales, None, is_rare)

    def read(self, reading: Pass, layout: Layout, pairs: Range, coordinates: Range) -> None:
        for segment in merging_wide(
            reading, pairs, self.capacity, *coordinates, layout.segment(self.formulas.working_type)
        ):
            layout.fold(reading, pairs, segment)

    def complete(self, layout: Layout, count: Operand, d: Operand, needs_totals: Register | bool) -> None:
        """After the first pass, find the scales, and fold again where they matter."""
        formulas, lanes = self.formulas, self.formulas.lanes
        if formulas.metric.scaling is None:
            return
        scaled = Pass(formulas, formulas.terms, Fold.SUM, self.totals, self.scales, not formulas.value_is_scale)
        if formulas.value_is_scale:
            for pair in loop(0, count, lanes):
                store_all(self.scales, pair, formulas.scales(load_all(self.scales, pair)))
            with when(unify(needs_totals)[0] != 0):
                self.read(scaled, layout, (0, count), (0, d))
            return
        for first, last in blocks(0, count, lanes):
            store_all(self.scales, first, formulas.unit_scales)
            suspect = formulas.suspect(load_all(self.totals, first)) & first_lanes(last - first, lanes)
            with when(suspect.any(), likely=False):
                self.read(self._sizes(is_rare=True), layout, (first, last), (0, d))
                scales = tuple(where(suspect, scale, 1.0) for scale in formulas.scales(load_all(self.scales, first)))
                store_all(self.scales, first, scales)
                # Zero vectors, the usual suspects, keep scales of 1.
                with when(reduce(operator.or_, (scale != 1.0 for scale in scales)).any()):
                    self.read(scaled, layout, (first, last), (0, d))

    def fill(self, layout: Layout, count: Operand, d: Operand, needs_totals: bool = False) -> None:
        self.read(self.first_pass, layout, (0, count), (0, d))
        self.complete(layout, count, d, needs_totals)

    def at(self, pair: Operand) -> tuple[Values, Values]:
        return load_all(self.totals, pair), load_all(self.scales, pair)
