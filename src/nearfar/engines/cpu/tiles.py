"""The register tile for all pairs, and the packed panels that feed it.

A panel holds a few rows coordinate by coordinate, in the working type. The tile spreads each of a
*strip* of x rows over the lanes and meets it with a panel of y rows, so every total stays in a
register for a whole chunk of coordinates, and lanes never need folding together.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

from nearfar.engines.cpu import host
from nearfar.engines.cpu.costs import is_heavy
from nearfar.engines.cpu.flow import Variable, blocks, loop, vectors, when
from nearfar.engines.cpu.folds import CHAIN, Pass, Range, load_all, store_all, values
from nearfar.engines.cpu.formulas import MERGES, Formulas, LaneOps
from nearfar.engines.cpu.matrices import Rows
from nearfar.engines.cpu.memory import Pointer
from nearfar.engines.cpu.registers import Operand, Register, joined, least, most, shuffle, where
from nearfar.engines.cpu.shuffles import column_count, fold_lanes, load_columns
from nearfar.engines.cpu.unit_rows import UnitRows, row_squares
from nearfar.metrics.definition import Fold, Product, Value, Values

# Three quarters of the registers hold totals; the rest hold a panel's vectors, x and a difference.
PANEL_VECTORS = 2
STRIP_ROWS = host.VECTOR_REGISTERS * 3 // 4 // PANEL_VECTORS
# Coordinates summed in registers before their total joins those of the other chunks.
CHUNK = {"float32": 64, "float64": 256}
# The rows whose mean is the centre: enough to come within 3% of the best squared norms.
_CENTRE_ROWS = 32

# (first coordinate, mask) -> a vector of one row
Reader: TypeAlias = Callable[[Register, Register | None], Register]


def panel_rows(working_type: str) -> int:
    return PANEL_VECTORS * host.lane_count(working_type)


def strip_slots(working_type: str) -> int:
    """A strip is packed as whole vectors, whose spare lanes are never read."""
    lanes = host.lane_count(working_type)
    return -(-STRIP_ROWS // lanes) * lanes


def product_roundings(working_type: str, d: int) -> tuple[int, int]:
    """The most roundings that a term of a tile's total, and of a packed row's square, passes through."""
    chunk, chain = CHUNK[working_type], CHAIN[working_type]
    in_float64 = working_type == "float64"
    segments = d // (chunk * chain) if in_float64 else d > chunk * chain
    return min(d, chunk) + min(d // chunk, chain) + segments, 3 + d // 2 if in_float64 else 5


def plain_readers(rows: Rows) -> Callable[[Register], Reader]:
    return lambda row: lambda k, mask: (rows[row] + k).load(mask)


def find_centre(centre: Pointer, reader: Callable[[Register], Reader], count: Register, d: Register) -> None:
    """The mean of some of `count` rows, evenly spaced, their non-finite coordinates aside."""
    step = most(count // _CENTRE_ROWS, 1)
    share = 1.0 / ((count + step - 1) // step).cast("sitofp", centre.zero().element)
    for k in loop(0, d, centre.lanes):
        (centre + k).store(centre.zero())
    for row in loop(0, count, step):
        read = reader(row)
        for k, mask in vectors(0, d, centre.lanes):
            part = read(k, mask)
            (centre + k).store((centre + k).load() + where(LaneOps.abs(part) < math.inf, part, 0.0) * share)


@dataclass(frozen=True)
class Panels:
    """Room for packed rows, `rows` to a panel of `slots` lanes, and for one squared norm each."""

    formulas: Formulas
    data: Pointer
    squares: Pointer
    rows: int
    slots: int
    d: Register

    def panel(self, row: Operand) -> Pointer:
        return self.data.moved(row // self.rows * self.slots * self.d * self.data.item_bytes)

    def pack(self, source: Rows, count: Register, centre: Pointer | None) -> None:
        """Less any centre, and of unit length for an angle. The last row fills spare lanes.

        The last vector of coordinates runs over into the next panel, which is written later.
        """
        formulas, lanes, product = self.formulas, self.formulas.lanes, self.formulas.metric.product
        for first, last in blocks(0, count, self.rows):
            if product is Product.ANGLE:
                state = row_squares(formulas, source.starting(first).__getitem__, last - first, self.d, self.slots)
            for slot in loop(0, self.slots, lanes):
                rows = [source[least(first + slot + lane, last - 1)] for lane in range(min(lanes, self.rows))]
                target, wide_square = self.panel(first) + slot, Variable(formulas.zero.to("float64"))
                if product is Product.ANGLE:
                    unit = UnitRows.in_lanes(state, slot, last - first)
                    wide_square.value = unit.square.to("float64")
                for k, mask in vectors(0, self.d, column_count(source.first)):
                    columns = load_columns([row + k for row in rows + rows[-1:] * (lanes - len(rows))], mask)
                    if product is Product.ANGLE:
                        columns = list(map(unit, columns))
                    if centre:
                        columns = [column - centre[k + offset] for offset, column in enumerate(columns)]
                        square = sum((column * column for column in columns[1:]), columns[0] * columns[0])
                        wide_square.value += square.to("float64")
                    for offset, column in enumerate(columns):
                        (target + (k + offset) * self.slots).store(column)
                (self.squares + (first + slot)).store(wide_square.value)

    def least_magnitude(self, count: Register) -> Register:
        """The smallest coordinate that is not zero, in every lane."""
        smallest = Variable(self.formulas.zero.like(math.inf))
        for index in loop(0, (count + self.rows - 1) // self.rows * self.slots * self.d, self.formulas.lanes):
            size = LaneOps.abs((self.data + index).load())
            size = where(size == 0.0, math.inf, size)
            smallest.value = where(size < smallest.value, size, smallest.value)
        return fold_lanes(smallest.value, MERGES[Fold.SMALLEST])


def _in_panel(formulas: Formulas, place: Pointer) -> Value:
    return formulas.coordinate(lambda item: (place + item * panel_rows(formulas.working_type)).load())


def _in_strip(formulas: Formulas, place: Pointer) -> Value:
    return formulas.coordinate(lambda item: place[item * strip_slots(formulas.working_type)].spread(formulas.lanes))


def _joined_item(formulas: Formulas, coordinates: list[Value], item: int) -> Register:
    return joined([formulas.items(coordinate)[item] for coordinate in coordinates])


@dataclass(frozen=True)
class Tiles:
    """A `folds.Layout` for one strip against a run of panels. Its pairs are numbered `row * pitch + column`."""

    strip: Pointer
    row_count: Register
    panels: Pointer  # those of the run
    columns: Range
    pitch: Register
    d: Register
    out: Rows | None = None  # where the strip's results are bound, to be prefetched

    def segment(self, working_type: str) -> int:
        return CHUNK[working_type] * CHAIN[working_type]

    def _terms(self, reading: Pass, xs: list[Value], ys: list[Value]) -> list[Values]:
        """For each x and, within that, each y."""
        formulas, lanes = reading.formulas, reading.formulas.lanes
        if not is_heavy(formulas.metric):
            terms = [reading.terms(x, y, formulas.unit_scales) for x in xs for y in ys]
            if reading.fold is Fold.SUM and host.FUSES_PRODUCTS:
                # AMD adds and multiplies on different units, and the adders have the differences to take.
                one = where(formulas.params.floor >= 0.0, formulas.zero.like(1.0), 0.0)  # a 1 that LLVM cannot see
                return [tuple(term if term.factors else term * one for term in each) for each in terms]
            return terms
        # As one wide vector, the long chains of a heavy term interleave, and share their constants.
        sides = [x for x in xs for _ in ys], ys * len(xs)
        x, y = (formulas.coordinate(partial(_joined_item, formulas, side)) for side in sides)
        wide = reading.terms(x, y, formulas.unit_scales)
        starts = range(0, len(xs) * len(ys) * lanes, lanes)
        return [tuple(shuffle(term, term, range(start, start + lanes)) for term in wide) for start in starts]

    def fold(self, reading: Pass, pairs: Range, coordinates: Range) -> None:
        formulas, metric, (start, stop) = reading.formulas, reading.formulas.metric, coordinates
        lanes, width, slots = formulas.lanes, panel_rows(formulas.working_type), strip_slots(formulas.working_type)
        # Any term but a product needs registers of its own.
        height = 2 if is_heavy(metric) else STRIP_ROWS if metric.product else STRIP_ROWS // (1 + len(reading.results))
        for column in loop(*self.columns, width):
            panel = self.panels + column * self.d
            for top in loop(0, self.row_count, height) if height < STRIP_ROWS else (0,):
                if self.out:
                    for row, offset in itertools.product(
                        range(height), range(0, width * panel.item_bytes, host.CACHE_LINE)
                    ):
                        (self.out[top + row] + column).moved(offset).prefetch(for_writing=True)
                places = [
                    (top + row) * self.pitch + column + part for row in range(height) for part in range(0, width, lanes)
                ]
                for first in loop(start, most(stop, start + 1), CHUNK[formulas.working_type]):
                    totals = [reading.running() for _ in places]
                    for k in loop(first, least(first + CHUNK[formulas.working_type], stop), metric.width):
                        ys = [_in_panel(formulas, panel + (k * width + part)) for part in range(0, width, lanes)]
                        for rows in [range(height)] if is_heavy(metric) else [[row] for row in range(height)]:
                            xs = [_in_strip(formulas, self.strip + (k * slots + top + row)) for row in rows]
                            terms = self._terms(reading, xs, ys)
                            for total, each in zip(totals[rows[0] * PANEL_VECTORS :], terms, strict=False):
                                reading.add(total, each)
                    with when(first > start):
                        for total, place in zip(totals, places, strict=True):
                            reading.add(total, load_all(reading.results, place))
                    for total, place in zip(totals, places, strict=True):
                        store_all(reading.results, place, values(total))
