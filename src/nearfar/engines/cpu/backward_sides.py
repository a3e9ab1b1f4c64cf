"""One side of a block in the backward pass over all pairs: its rows, packed as *slices* of one vector each."""

from collections.abc import Iterator
from dataclasses import dataclass

from nearfar.engines.cpu import host
from nearfar.engines.cpu.flow import Variable, loop, vectors, when
from nearfar.engines.cpu.folds import Range
from nearfar.engines.cpu.formulas import MERGES, Formulas, on_lanes
from nearfar.engines.cpu.matrices import Rows
from nearfar.engines.cpu.memory import Pointer
from nearfar.engines.cpu.registers import Operand, Register, least, where
from nearfar.engines.cpu.shuffles import fold_lanes
from nearfar.engines.cpu.unit_rows import RowSquares, UnitRows, row_squares
from nearfar.metrics import angles
from nearfar.metrics.definition import Fold, Product

MOST_BLOCK_ROWS = 384


@dataclass(frozen=True)
class Side:
    """A block's rows of x or of y, packed, and their gradient."""

    formulas: Formulas
    source: Rows
    rows: Range
    d: Register
    packed: Pointer
    gradient: Pointer | None
    slice_bytes: Register

    @property
    def count(self) -> Operand:
        return self.rows[1] - self.rows[0]

    def at(self, buffer: Pointer, row: Operand, k: Operand) -> Pointer:
        lanes = self.formulas.lanes
        return buffer.moved(k // lanes * self.slice_bytes + row * host.VECTOR_BYTES)

    def pack(self, padded_count: Operand, centre: Pointer | None) -> RowSquares | None:
        """Returns the rows' squares if they were made unit length."""
        formulas, lanes, state = self.formulas, self.formulas.lanes, None
        rows = self.source.starting(self.rows[0])
        if formulas.metric.product is Product.ANGLE:
            state = row_squares(formulas, rows.__getitem__, self.count, self.d, MOST_BLOCK_ROWS)
        for place in loop(0, padded_count):
            row = least(place, self.count - 1)
            unit = state and UnitRows.single(state, row)
            for k, mask in vectors(0, self.d, lanes):
                part = (rows[row] + k).load(mask)
                part = part - (centre + k).load() if centre else part
                self.at(self.packed, place, k).store(unit(part) if unit else part)
        return state

    def gradient_vectors(self, count: Operand) -> Iterator[Pointer]:
        if self.gradient:
            for k in loop(0, self.d, self.formulas.lanes):
                for row in loop(0, count):
                    yield self.at(self.gradient, row, k)

    def commit(self, target: Rows, is_first: Register, factor: Register, state: RowSquares | None) -> None:
        formulas, lanes, gradient = self.formulas, self.formulas.lanes, self.gradient
        assert gradient
        for row in loop(0, self.count):
            if state:
                square, scale, along = state.squares[row], state.scales[row], Variable(formulas.zero.to("float64"))
                for k in loop(0, self.d, lanes):
                    summed = self.at(gradient, row, k).load()
                    along.value += where(summed == 0.0, 0.0, summed * self.at(self.packed, row, k).load()).to("float64")
                total = fold_lanes(along.value, MERGES[Fold.SUM]).to(formulas.working_type)
                radial, unit_factor = (
                    formulas.run(angles.radial_part, total, square, scale),
                    formulas.run(angles.unit_factor, square, scale),
                )
            for k, mask in vectors(0, self.d, lanes):
                part = Variable(self.at(gradient, row, k).load() * factor)
                if state:
                    slope = on_lanes(angles.unit_slope)(
                        self.at(self.packed, row, k).load(), part.value, radial, unit_factor, scale
                    )
                    part.value = where((part.value == 0.0) & (total == 0.0), 0.0, slope)
                with when(~is_first):
                    part.value += (target[self.rows[0] + row] + k).load(mask)
                (target[self.rows[0] + row] + k).store(part.value, mask)
