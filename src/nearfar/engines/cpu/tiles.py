"""The register tile for all pairs, and the packed panels that feed it.

A panel holds a few rows coordinate by coordinate, in the working type. The tile spreads each of a
*strip* of x rows over the lanes and meets it with a panel of y rows, so every total stays in a
register for a whole chunk of coordinates, and lanes never need folding together.
"""

import math
from dataclasses import dataclass

from nearfar.engines.cpu import host
from nearfar.engines.cpu.costs import HEAVY_CYCLES, cycles_per_vector
from nearfar.engines.cpu.flow import Variable, blocks, loop, vectors, when
from nearfar.engines.cpu.folds import CHAIN, Pass, Range, load_all, store_all, values
from nearfar.engines.cpu.formulas import MERGES, Formulas, LaneOps
from nearfar.engines.cpu.matrices import Rows
from nearfar.engines.cpu.memory import Pointer
from nearfar.engines.cpu.registers import Operand, Register, first_lanes, least, most, where
from nearfar.engines.cpu.shuffles import fold_lanes, transpose
from nearfar.engines.cpu.unit_rows import row_squares
from nearfar.metrics import angles
from nearfar.metrics.definition import Fold, Product

# Three quarters of the registers hold totals; the rest hold a panel's vectors, x and a difference.
PANEL_VECTORS = 2
STRIP_ROWS = host.VECTOR_REGISTERS * 3 // 4 // PANEL_VECTORS
# Coordinates summed in registers before their total joins those of the other chunks.
CHUNK = {"float32": 64, "float64": 256}
# The rows whose mean is the centre: enough to come within 3% of the best squared norms.
_CENTRE_ROWS = 32


def panel_rows(working_type: str) -> int:
    return PANEL_VECTORS * host.lane_count(working_type)


def strip_slots(working_type: str) -> int:
    """A strip is packed as whole vectors, whose spare lanes are never read."""
    lanes = host.lane_count(working_type)
    return -(-STRIP_ROWS // lanes) * lanes


def product_roundings(working_type: str, d: int) -> tuple[int, int]:
    """The most roundings that a term of a tile's total, and of a packed row's square, passes through."""
    chunk, chain, lanes = CHUNK[working_type], CHAIN[working_type], host.lane_count(working_type)
    in_float64 = working_type == "float64"
    segments = d // (chunk * chain) if in_float64 else d > chunk * chain
    return min(d, chunk) + min(d // chunk, chain) + segments, lanes + 1 + (d // lanes if in_float64 else 0)


def find_centre(centre: Pointer, rows: Rows, count: Register, d: Register, wanted: Register) -> None:
    """The mean of some evenly spaced rows, their non-finite coordinates aside; zero unless `wanted`."""
    step = most(count // _CENTRE_ROWS, 1)
    share = 1.0 / ((count + step - 1) // step).cast("sitofp", centre.load().element)
    for k, mask in vectors(0, d, centre.lanes):
        total = Variable(share.like(0.0).spread(centre.lanes))
        for row in loop(0, where(wanted, count, 0), step):
            part = (rows[row] + k).load(mask)
            total.value += where(LaneOps.abs(part) < math.inf, part, 0.0) * share
        (centre + k).store(total.value)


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
        return self.data + row // self.rows * self.slots * self.d

    def pack(self, source: Rows, count: Register, centre: Pointer) -> None:
        """Centred rows for a squared gap, and unit rows for an angle. The last row fills spare lanes.

        The last vector of coordinates runs over into the next panel, which is written later.
        """
        formulas, lanes, product = self.formulas, self.formulas.lanes, self.formulas.metric.product
        for first, last in blocks(0, count, self.rows):
            if product is Product.ANGLE:
                state = row_squares(formulas, source.starting(first), last - first, self.d, self.slots)
            for slot in loop(0, self.slots, lanes):
                rows = [source[least(first + slot + lane, last - 1)] for lane in range(min(lanes, self.rows))]
                target, wide_square = self.panel(first) + slot, Variable(formulas.zero.to("float64"))
                if product is Product.ANGLE:
                    is_real = first_lanes(last - first - slot, lanes)
                    square, scale = (where(is_real, part, 1.0) for (part,) in state.at(slot))
                    factor = formulas.run(angles.unit_factor, square, scale)
                    floored = formulas.run(angles.floored_square, square, scale)
                    # Exactly 1 for a unit row and 0 for a zero row, whatever the rounding of its lanes.
                    wide_square.value = where(square == 0.0, 0.0, square / floored).to("float64")
                for k, mask in vectors(0, self.d, lanes):
                    loaded = [(row + k).load(mask) for row in rows]
                    if product is Product.SQUARED_GAP:
                        loaded = [row - (centre + k).load() for row in loaded]
                    columns = transpose(loaded + loaded[-1:] * (lanes - len(loaded)))
                    if product is Product.ANGLE:
                        columns = [column * (1.0 / scale) * factor for column in columns]
                    if product is Product.SQUARED_GAP:
                        wide_square.value += sum((one * one for one in columns[1:]), columns[0] * columns[0]).to(
                            "float64"
                        )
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


@dataclass(frozen=True)
class Tiles:
    """A `folds.Layout` for one strip against a run of panels. Pair `row * pitch + column` is that of the run's column."""

    strip: Pointer
    row_count: Register
    panels: Pointer  # those of the run
    columns: Range
    pitch: Register
    d: Register
    out: Rows  # where the strip's results are bound, to be prefetched

    def segment(self, working_type: str) -> int:
        return CHUNK[working_type] * CHAIN[working_type]

    def fold(self, reading: Pass, pairs: Range, coordinates: Range) -> None:
        formulas = reading.formulas
        lanes, width, slots = formulas.lanes, panel_rows(formulas.working_type), strip_slots(formulas.working_type)
        is_heavy = cycles_per_vector(formulas.metric) > HEAVY_CYCLES
        height = 2 if is_heavy else STRIP_ROWS // len(reading.results)
        start, stop = coordinates
        for column in loop(*self.columns, width):
            panel = self.panels + column * self.d
            for top in loop(0, self.row_count, height) if height < STRIP_ROWS else (0,):
                for row in range(height):
                    for offset in range(0, PANEL_VECTORS * host.VECTOR_BYTES, host.CACHE_LINE):
                        (self.out[top + row] + column).moved(offset).prefetch(for_writing=True)
                for first in loop(start, most(stop, start + 1), CHUNK[formulas.working_type]):
                    totals = {(row, part): reading.running() for row in range(height) for part in range(PANEL_VECTORS)}
                    for k in loop(first, least(first + CHUNK[formulas.working_type], stop)):
                        ys = [(panel + (k * width + part * lanes)).load() for part in range(PANEL_VECTORS)]
                        for row in range(height):
                            x = self.strip[k * slots + top + row].spread(lanes)
                            for part, y in enumerate(ys):
                                reading.add(totals[row, part], reading.terms(x, y, formulas.unit_scales))
                    places = {(row, part): (top + row) * self.pitch + column + part * lanes for row, part in totals}
                    with when(first > start):
                        for key, place in places.items():
                            reading.add(totals[key], load_all(reading.results, place))
                    for key, place in places.items():
                        store_all(reading.results, place, values(totals[key]))
