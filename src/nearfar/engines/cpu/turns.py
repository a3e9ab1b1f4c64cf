"""The order in which blocks add to a gradient, which is the same however many threads take part.

Blocks go diagonal by diagonal, so that neighbouring tasks seldom wait for each other. A task works
its turns out for itself, as a table of them would grow with n * m.
"""

from typing import NamedTuple

from nearfar.engines.cpu.registers import Operand, Register, least, where
from nearfar.engines.cpu.shares import ceiling

# Blocks whose gradients are added one after another. With a block's own sums, under 700 roundings.
LONGEST_TURNS = 256


class Turn(NamedTuple):
    """Where one side of a block goes: after `earlier` others on `counter`, into copy `copy` of the gradient."""

    block: Register  # its number along that side
    counter: Register
    earlier: Register
    copy: Register
    is_first: Register  # in that copy


class Grid(NamedTuple):
    """One batch item's blocks. A triangle's are those from the diagonal up, and both sides are the same rows."""

    rows: Operand
    columns: Operand
    is_triangle: Operand
    longest_turns: Operand

    @classmethod
    def of(cls, n: int, m: int, block_rows: int, block_columns: int, is_triangle: bool = False) -> "Grid":
        return cls(ceiling(n, block_rows), ceiling(m, block_columns), int(is_triangle), LONGEST_TURNS)

    @property
    def tasks(self) -> Operand:
        """Nearly half of a triangle's have no block."""
        return self.rows * self.columns

    @property
    def counters(self) -> Operand:
        return self.rows + self.columns

    def block_count(self) -> int:
        return int(self.rows * (self.rows + 1) // 2 if self.is_triangle else self.tasks)

    def copies(self) -> tuple[int, int]:
        """Of the gradients of x and of y, to be summed."""
        x_turns, y_turns = self.columns + self.is_triangle, self.rows + self.is_triangle
        return ceiling(x_turns, self.longest_turns), ceiling(y_turns, self.longest_turns)

    def _in_rectangle(self, diagonal: Register, row: Register) -> tuple[Operand, Operand, Operand]:
        """The column, and the earlier turns of both sides. Diagonals wrap round."""
        columns, spare = self.columns, self.rows % self.columns

        def spares_below(bound: Register) -> Operand:
            return bound // columns * spare + least(bound % columns, spare)

        # A diagonal meets every column rows // columns times, and its first `spare` columns once more.
        start = row % columns + 1
        earlier = diagonal * (self.rows // columns) + spares_below(start + diagonal) - spares_below(start)
        return (row + diagonal) % columns, diagonal, earlier + row // columns

    def _in_triangle(self, diagonal: Register, row: Register) -> tuple[Operand, Operand, Operand]:
        """Likewise. The main diagonal comes last."""
        is_main = diagonal == self.rows - 1
        column = where(is_main, row, row + diagonal + 1)

        def on_earlier_diagonals(block: Register) -> Operand:
            return least(diagonal, self.rows - 1 - block) + least(diagonal, block)

        for_row = on_earlier_diagonals(row) + where(row > diagonal, 1, 0)
        return column, for_row, on_earlier_diagonals(column) + where(is_main, 1, 0)

    def turns(self, task: Register) -> tuple[Turn, Turn]:
        """Of x and of y, in a kernel. A task that has no block gets a column past the last."""
        diagonal, row, is_triangle = task // self.rows, task % self.rows, self.is_triangle != 0
        both = zip(self._in_triangle(diagonal, row), self._in_rectangle(diagonal, row), strict=True)
        column, for_row, for_column = (where(is_triangle, *each) for each in both)

        def turn(block: Register, counter: Register, earlier: Register) -> Turn:
            return Turn(block, counter, earlier, earlier // self.longest_turns, earlier % self.longest_turns == 0)

        return turn(row, row, for_row), turn(column, where(is_triangle, column, self.rows + column), for_column)
