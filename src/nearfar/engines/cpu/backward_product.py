"""The Euclidean gradient of a block as products: dx = x sum(w) - sum(w y), on centred rows.

That saves a subtraction for every coordinate of every pair, but cancels for a pair that is much
closer than its rows are to the centre. Such pairs are left out of the products, listed, and added
from their differences afterwards. If there are many, the product is given up.
"""

from nearfar.engines.cpu.backward_sides import MOST_BLOCK_ROWS, Side
from nearfar.engines.cpu.flow import Variable, loop, true_lanes, vectors, when
from nearfar.engines.cpu.formulas import MERGES
from nearfar.engines.cpu.memory import Pointer, lanes_of, on_stack, stack_rows
from nearfar.engines.cpu.registers import INDEX, Operand, Register, least, where, word
from nearfar.engines.cpu.shuffles import fold_lanes
from nearfar.metrics.definition import Fold

# A close pair costs what the product saves on about 32 others. A few more are let through, for a start.
_PAIRS_PER_CLOSE_PAIR, _SPARE_CLOSE_PAIRS = 32, 64
_MOST_CLOSE_PAIRS = MOST_BLOCK_ROWS**2 // _PAIRS_PER_CLOSE_PAIR + _SPARE_CLOSE_PAIRS


class GuardedProduct:
    """Rows and columns are numbered within the block."""

    def __init__(self, x: Side, y: Side, guard: Register) -> None:
        self.sides, self.guard, self.formulas = (x, y), guard, x.formulas
        working_type, self.lanes = x.formulas.working_type, x.formulas.lanes
        self.squares, self.weight_sums = (stack_rows(working_type, 2, MOST_BLOCK_ROWS + 16) for _ in range(2))
        self.close_pairs, self.close_weights = (
            on_stack("int32", _MOST_CLOSE_PAIRS + 1),
            on_stack(working_type, _MOST_CLOSE_PAIRS + 1),
        )
        self.close_count, self.pairs = Variable(0), Variable(0)

    def start(self) -> None:
        """Once the centred rows are packed."""
        for side, squares, sums in zip(self.sides, self.squares, self.weight_sums, strict=True):
            for row in loop(0, side.count):
                square = Variable(self.formulas.zero)
                for k in loop(0, side.d, self.lanes):
                    part = side.at(side.packed, row, k).load()
                    square.value += part * part
                squares[row], sums[row] = fold_lanes(square.value, MERGES[Fold.SUM]).first(), self.formulas.zero.first()

    def has_failed(self) -> Register:
        failed: Register = self.close_count.value > self.pairs.value // _PAIRS_PER_CLOSE_PAIR + _SPARE_CLOSE_PAIRS
        return failed

    def trusted(self, row: Register, column: Register, weights: Register, distances: Register) -> Register:
        """A vector of one row's weights, with zeros in place of those that are listed instead."""
        squares = (self.squares[1] + column).load() + self.squares[0][row]
        is_close = ~(distances * distances > self.guard * squares) & (weights != 0.0)
        with when(is_close.any(), likely=False):
            each = lanes_of(weights, self.formulas.working_type)
            for lane in true_lanes(is_close):
                place = least(self.close_count.value, _MOST_CLOSE_PAIRS)
                self.close_pairs[place], self.close_weights[place] = word((row << 16) | (column + lane)), each[lane]
                self.close_count.value += 1
        return where(is_close, 0.0, weights)

    def add_weights(
        self, weights: Pointer, pitch: int, top: Register, left: Register, counts: tuple[Operand, Operand]
    ) -> None:
        """Those of a patch, whose rows end in zeros up to a whole vector."""
        self.pairs.value += counts[0] * counts[1]
        for row in loop(0, counts[0]):
            total = Variable(self.formulas.zero)
            for column in loop(0, counts[1], self.lanes):
                total.value += (weights + (row * pitch + column)).load()
            self.weight_sums[0][top + row] += fold_lanes(total.value, MERGES[Fold.SUM]).first()
        for column in loop(0, counts[1], self.lanes):
            total, sums = Variable(self.formulas.zero), self.weight_sums[1] + (left + column)
            for row in loop(0, counts[0]):
                total.value += (weights + (row * pitch + column)).load()
            sums.store(sums.load() + total.value)

    def finish(self) -> None:
        """Turn each side's sum(w y) into its gradient."""
        x, y = self.sides
        for side, sums in zip(self.sides, self.weight_sums, strict=True):
            if side.gradient:
                for k in loop(0, side.d, self.lanes):
                    for row in loop(0, side.count):
                        total = side.at(side.gradient, row, k)
                        total.store(side.at(side.packed, row, k).load() * sums[row] - total.load())
        for place in loop(0, self.close_count.value):
            pair, weight = self.close_pairs[place].cast("zext", INDEX), self.close_weights[place]
            rows = pair >> 16, pair & 0xFFFF
            for k, mask in vectors(0, x.d, self.lanes):
                slope = (
                    (x.source[x.rows[0] + rows[0]] + k).load(mask) - (y.source[y.rows[0] + rows[1]] + k).load(mask)
                ) * weight
                for side, row, signed in zip(self.sides, rows, (slope, -slope), strict=True):
                    if side.gradient:
                        total = side.at(side.gradient, row, k)
                        total.store(total.load() + signed)
