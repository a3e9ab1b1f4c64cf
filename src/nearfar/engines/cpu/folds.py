"""The state (totals, then scales) of a run of pairs, each read straight from its two vectors.

A layout folds one segment of coordinates, in blocks short enough that no term passes through more
than about 70 roundings in float32 (2100 in float64). Segments then merge in float64, so the error
does not grow with d. Results go to buffers with one item for each pair.
"""

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import NamedTuple, Protocol, TypeAlias

from nearfar.engines.cpu import host
from nearfar.engines.cpu.flow import Variable, blocks, either, loop, vectors, when
from nearfar.engines.cpu.formulas import MERGES, Formulas
from nearfar.engines.cpu.memory import Pointer, on_stack, stack_rows
from nearfar.engines.cpu.registers import Operand, Register, first_lanes, least, most, unify, where
from nearfar.engines.cpu.shuffles import column_count, columns_within, fold_each, load_columns
from nearfar.engines.cpu.team import checkpoint
from nearfar.metrics.definition import Fold, Value, Values

# The most terms that are added one after another.
CHAIN = {"float32": 32, "float64": 1024}
# Independent sums along a row, to cover the latency of an addition.
_ALONG_SUMS = 4
# Coordinates read side by side across pairs: few enough streams for the hardware to prefetch.
ACROSS_DEPTH = 4
# Rows of up to this many vectors are turned into columns, which costs less than folding their lanes.
_SHORT_VECTORS = 2
# A row this long is read as two streams.
_LONG_STREAM_BYTES = 1 << 15

Range: TypeAlias = tuple[Operand, Operand]
Locate: TypeAlias = Callable[[Register], tuple[Pointer, Pointer | None]]


@dataclass(frozen=True)
class Pass:
    """One reading of the coordinates: what is folded, how, and where the results go."""

    formulas: Formulas
    terms: Callable[[Value, Value, Values], Values]
    fold: Fold
    results: list[Pointer]
    scales: list[Pointer] | None = None  # None for scales of 1
    is_rare: bool = False  # and so better small than fast

    @property
    def start(self) -> Register:
        return self.formulas.zero.like(self.fold.start)

    def running(self) -> list[Variable]:
        return [Variable(self.start) for _ in self.results]

    def read(self, x: Value, y: Value, scales: Values, mask: Register | None) -> Values:
        terms = self.terms(x, y, scales)
        return terms if mask is None else tuple(where(mask, term, self.start) for term in terms)

    def read_along(self, x: Pointer, y: Pointer | None, scales: Values, mask: Register | None) -> Values:
        formulas = self.formulas
        x_part, y_part = (formulas.along(side.load(mask) if side else formulas.zero) for side in (x, y))
        return tuple(formulas.merged(term, self.start) for term in self.read(x_part, y_part, scales, mask))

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


class Spacing(NamedTuple):
    stride: Register  # in bytes
    end: Pointer  # masked loads are slow on AMD, so a short row reads on into whatever lies before this


@dataclass(frozen=True)
class Along:
    """Each vector is contiguous, and the lanes run along it. A group of rows folds its lanes together."""

    locate: Locate
    sums: int = _ALONG_SUMS
    # Known if the rows are evenly spaced, which makes short ones faster to read.
    spacings: tuple[Spacing, Spacing] | None = None

    def _group(self, first: Register, members: list[Operand]) -> Iterator[tuple[list[Pointer], Operand]]:
        """For x and any y: one row for each lane, and how many items may be read from the start of each."""
        for side, start in enumerate(filter(None, self.locate(first))):
            if self.spacings is None:
                yield [self.locate(first + member)[side] or start for member in members], 0
                continue
            stride, end = self.spacings[side]
            rows = [start.moved(member * stride) for member in members]
            highest = most(rows[0].as_integer(), rows[-1].as_integer())
            yield rows, most(end.as_integer() - highest, 0) // start.item_bytes

    def segment(self, working_type: str) -> int:
        return CHAIN[working_type] ** 2 * host.lane_count(working_type)

    def fold(self, reading: Pass, pairs: Range, coordinates: Range) -> None:
        if reading.is_rare:
            self._fold_long(reading, pairs, coordinates, 1)
            return
        with either(coordinates[1] - coordinates[0] <= _SHORT_VECTORS * reading.formulas.lanes) as (short, long):
            with short:
                self._fold_short(reading, pairs, coordinates)
            with long:
                if self.spacings and reading.scales is None and self.locate(unify(0)[0])[1] is None:
                    self._fold_halves(reading, pairs, coordinates)
                else:
                    self._fold_long(reading, pairs, coordinates, self.sums)

    def _fold_halves(self, reading: Pass, pairs: Range, coordinates: Range) -> None:
        """One stream leaves memory bandwidth unused, so rows without a y are read from both halves at once."""
        lanes, zero = reading.formulas.lanes, reading.formulas.zero
        half = (pairs[1] - pairs[0]) // (2 * lanes) * lanes
        both = replace(
            reading,
            terms=lambda first, second, scales: (
                reading.terms(first, zero, scales) + reading.terms(second, zero, scales)
            ),
            results=[*reading.results, *(result + half for result in reading.results)],
        )
        two_rows = Along(lambda pair: (self.locate(pair)[0], self.locate(pair + half)[0]))
        two_rows._fold_long(both, (pairs[0], pairs[0] + half), coordinates, self.sums // 2)
        self._fold_long(reading, (pairs[0] + 2 * half, pairs[1]), coordinates, self.sums)

    def _fold_short(self, reading: Pass, pairs: Range, coordinates: Range) -> None:
        lanes, (start, stop) = reading.formulas.lanes, coordinates
        width, done = column_count(self.locate(unify(0)[0])[0]), Variable(pairs[0])
        members = [least(lane, pairs[1] - pairs[0] - 1) for lane in range(lanes)]
        if self.spacings and reading.scales is None:
            # Points, which one load covers, spend most of their time on the checks that this loop leaves out.
            ends = [length for _, length in self._group(unify(pairs[0])[0], [0, pairs[1] - pairs[0] - 1])]
            with when((stop <= width) & (start == 0) & (reduce(least, ends) >= width)):
                for done.value in loop(pairs[0], pairs[1] - lanes + 1, lanes):
                    totals, sides = reading.running(), self._group(done.value, list(range(lanes)))
                    add_columns(
                        reading, totals, [load_columns(rows) for rows, _ in sides], reading.formulas.unit_scales, stop
                    )
                    store_all(reading.results, done.value, values(totals))
                    done.value += lanes
        last_group = most(pairs[1] - lanes, pairs[0])  # overlaps the one before it
        for index in loop(done.value, pairs[1], lanes):
            first, totals = least(index, last_group), reading.running()
            scales = reading.formulas.unit_scales if reading.scales is None else load_all(reading.scales, first)
            groups = list(self._group(first, members))
            for k in loop(start, stop, width):
                loaded = [columns_within([row + k for row in rows], most(stop, length) - k) for rows, length in groups]
                add_columns(reading, totals, loaded, scales, stop - k)
            store_all(reading.results, first, values(totals))

    def _fold_long(self, reading: Pass, pairs: Range, coordinates: Range, sums: int) -> None:
        lanes = reading.formulas.lanes
        unfolded = [on_stack(reading.formulas.working_type, lanes, lanes) for _ in reading.results]
        for first, last in blocks(*pairs, lanes):
            for slot in loop((last - first) * lanes, lanes * lanes, lanes):  # stale bits could be subnormal, and slow
                store_all(unfolded, slot, (reading.start,) * len(unfolded))
            for pair in loop(first, last):
                scales = reading.formulas.unit_scales
                if reading.scales is not None:
                    scales = tuple(scale[pair] for scale in reading.scales)
                store_all(
                    unfolded, (pair - first) * lanes, _fold_row(reading, *self.locate(pair), scales, coordinates, sums)
                )
            for result, square in zip(reading.results, unfolded, strict=True):
                each = [(square + row * lanes).load() for row in range(lanes)]
                (result + first).store(fold_each(each, MERGES[reading.fold]))


def add_columns(
    reading: Pass, totals: list[Variable], sides: list[list[Register]], scales: Values, count: Operand
) -> None:
    """The first `count` columns of x and of any y."""
    formulas = reading.formulas
    x_columns, y_columns, *_ = *sides, [formulas.zero] * len(sides[0])
    for offset in range(0, len(x_columns), formulas.metric.width):
        x, y = (formulas.coordinate(columns[offset:].__getitem__) for columns in (x_columns, y_columns))
        with when(count > offset):
            reading.add(totals, reading.terms(x, y, scales))


def _fold_row(reading: Pass, x: Pointer, y: Pointer | None, scales: Values, coordinates: Range, sums: int) -> Values:
    lanes, (start, stop) = reading.formulas.lanes, coordinates
    sums = min(sums, 6 // len(reading.results))  # more would not fit 16 registers
    rounds = (stop - start) // (sums * lanes)
    # For the reason given in `_fold_halves`, half of the sums over one long row start in its middle.
    is_split, half = (
        (rounds * sums * host.VECTOR_BYTES >= _LONG_STREAM_BYTES) & (y is None and sums == 4),
        sums // 2 * lanes,
    )
    step, second = where(is_split, half, sums * lanes), where(is_split, rounds * half, half)
    totals, whole_stop = reading.running(), start + rounds * sums * lanes
    for first, last in blocks(0, rounds * step, CHAIN[reading.formulas.working_type] * step):
        parts = [reading.running() for _ in range(sums)]
        for k in loop(start + first, start + last, step):
            for offset, part in zip(range(0, sums * lanes, lanes), parts, strict=True):
                at = k + offset if offset < half else k + second + (offset - half)
                reading.add(part, reading.read_along(x + at, y and y + at, scales, None))
        for part in parts[1:]:
            reading.add(parts[0], values(part))
        reading.add(totals, values(parts[0]))
    for k in loop(whole_stop, stop, lanes):
        reading.add(totals, reading.read_along(x + k, y and y + k, scales, first_lanes(stop - k, lanes)))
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

    def load(self, formulas: Formulas, pair: Register, k: Register, mask: Register | None) -> tuple[Value, Value]:
        """The coordinate of x and of y that starts at item k."""

        def item(side: int, offset: int) -> Register:
            place = self.at(pair, k + offset)[side]
            return place.load(mask) if place else formulas.zero

        return formulas.coordinate(partial(item, 0)), formulas.coordinate(partial(item, 1))

    def fold(self, reading: Pass, pairs: Range, coordinates: Range) -> None:
        lanes = reading.formulas.lanes
        for pair in loop(*pairs, lanes):
            store_all(reading.results, pair, (reading.start,) * len(reading.results))
        for first, last in blocks(*coordinates, ACROSS_DEPTH):
            masked = ((pair, first_lanes(pairs[1] - pair, lanes)) for pair in loop(*pairs, lanes))
            for pair, mask in masked if reading.is_rare else vectors(*pairs, lanes):
                scales = reading.formulas.unit_scales if reading.scales is None else load_all(reading.scales, pair)
                totals = reading.running()
                for k in loop(first, last, reading.formulas.metric.width):
                    reading.add(totals, reading.read(*self.load(reading.formulas, pair, k, mask), scales, mask))
                reading.add(totals, load_all(reading.results, pair))
                store_all(reading.results, pair, values(totals))


def merging_wide(
    reading: Pass, pairs: Range, wide: list[Pointer], start: Operand, stop: Operand, step: Operand
) -> Iterator[Range]:
    """Yields each step's range, for which the caller fills `reading.results`; leaves their merge there.

    An empty range is yielded once, so that the results are those of folding nothing.
    """
    lanes, merge = reading.formulas.lanes, MERGES[reading.fold]
    for first in loop(start, most(stop, start + 1), step):
        yield first, least(first + step, stop)
        with when(stop - start > step, likely=False):
            for pair in loop(*pairs, lanes):
                for total, result in zip(wide, reading.results, strict=False):
                    part = (result + pair).load().to("float64")
                    merged = where(first == start, part, merge((total + pair).load(lanes=lanes), part))
                    (total + pair).store(merged)
                    (result + pair).store(merged)


class State:
    """Buffers for the state of up to `capacity` pairs, and the passes that fill them."""

    def __init__(self, formulas: Formulas, capacity: int) -> None:
        metric = formulas.metric
        self.formulas = formulas
        self.wide = stack_rows("float64", max(metric.total_count, metric.scale_count), capacity)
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
            reading, pairs, self.wide, *coordinates, layout.segment(self.formulas.working_type)
        ):
            checkpoint((pairs[1] - pairs[0]) * (segment[1] - segment[0]))
            layout.fold(reading, pairs, segment)

    def _rescale(self, layout: Layout, group: Range, d: Operand, suspect: Register) -> None:
        """Find the suspects' scales and fold them again. The others in their vector keep their bits."""
        formulas, first = self.formulas, group[0]
        self.read(self._sizes(is_rare=True), layout, group, (0, d))
        scales = tuple(where(suspect, scale, 1.0) for scale in formulas.scales(load_all(self.scales, first)))
        store_all(self.scales, first, scales)
        is_scaled = reduce(operator.or_, (scale != 1.0 for scale in scales))
        with when(is_scaled.any()):  # zero vectors, the usual suspects, keep scales of 1
            plain = load_all(self.totals, first)
            self.read(Pass(formulas, formulas.terms, Fold.SUM, self.totals, self.scales, True), layout, group, (0, d))
            scaled = load_all(self.totals, first)
            store_all(self.totals, first, tuple(where(is_scaled, *both) for both in zip(scaled, plain, strict=True)))

    def completed(
        self, layout: Layout, count: Operand, d: Operand, needs_totals: Register | bool
    ) -> Iterator[tuple[Register, Register | None, Values, Values]]:
        """After the first pass: each vector's first pair, mask, totals and scales.

        A vector that holds a suspect comes a second time, with its true scales.
        """
        formulas, lanes = self.formulas, self.formulas.lanes
        if formulas.value_is_scale:
            for pair in loop(0, count, lanes):
                store_all(self.scales, pair, formulas.scales(load_all(self.scales, pair)))
            with when(unify(needs_totals)[0] != 0):
                self.read(
                    Pass(formulas, formulas.terms, Fold.SUM, self.totals, self.scales), layout, (0, count), (0, d)
                )
            for pair, mask in vectors(0, count, lanes):
                yield pair, mask, *self.at(pair)
            return
        found = Variable(formulas.zero != 0.0)
        for pair, mask in vectors(0, count, lanes):
            totals = load_all(self.totals, pair)
            yield pair, mask, totals, tuple(scale.spread(lanes) for scale in formulas.unit_scales)
            if formulas.metric.scaling:
                found.value |= formulas.suspect(totals) if mask is None else formulas.suspect(totals) & mask
        if formulas.metric.scaling:
            with when(found.value.any(), likely=False):
                for first, last in blocks(0, count, lanes):
                    mask = first_lanes(last - first, lanes)
                    suspect = formulas.suspect(load_all(self.totals, first)) & mask
                    with when(suspect.any()):
                        self._rescale(layout, (first, last), d, suspect)
                        yield first, mask, *self.at(first)

    def fill(self, layout: Layout, count: Operand, d: Operand, needs_totals: bool = False) -> None:
        self.read(self.first_pass, layout, (0, count), (0, d))
        for pair, _, _, scales in self.completed(layout, count, d, needs_totals):
            store_all(self.scales, pair, scales)

    def at(self, pair: Operand) -> tuple[Values, Values]:
        return load_all(self.totals, pair), load_all(self.scales, pair)
