"""How the all-pairs kernels find rows, and the entries of a result or its gradient."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from nearfar.engines.cpu.flow import blocks, either, loop, when
from nearfar.engines.cpu.folds import Along
from nearfar.engines.cpu.memory import Pointer
from nearfar.engines.cpu.registers import Operand, Register, most, where
from nearfar.engines.cpu.shuffles import column_count, load_columns

# Which entries a job has: all, those from the diagonal up and their mirror images, or those above it.
FULL, MIRRORED, CONDENSED = 0, 1, 2


class Sizes(NamedTuple):
    """The start of each all-pairs plan. Strides are in bytes, and every row is contiguous."""

    batches: Operand
    n: Operand
    m: Operand
    d: Operand
    entries: Operand  # FULL, MIRRORED or CONDENSED
    x_batch_stride: Operand
    x_stride: Operand
    y_batch_stride: Operand
    y_stride: Operand

    def rows(self, x: Pointer, y: Pointer, batch: Register) -> tuple["Rows", "Rows"]:
        return Rows(x.moved(batch * self.x_batch_stride), self.x_stride), Rows(
            y.moved(batch * self.y_batch_stride), self.y_stride
        )

    def first_column(self, row: Operand, start: Operand) -> Register:
        """The first column from `start` on that is computed for `row`."""
        return where(self.entries == FULL, start, most(start, row + self.entries - MIRRORED))

    def dense(self, array: Pointer, batch: Register) -> "Entries":
        """One batch item of a contiguous array of the result's shape."""
        count = where(self.entries == CONDENSED, self.n * (self.n - 1) >> 1, self.n * self.m)
        return Entries(array + batch * count, self.m * array.item_bytes, self)


@dataclass(frozen=True)
class Rows:
    first: Pointer
    stride: Operand

    def __getitem__(self, row: Operand) -> Pointer:
        return self.first.moved(row * self.stride)

    def starting(self, row: Operand) -> "Rows":
        return replace(self, first=self[row])


def one_against_many(x: Pointer, y: Rows) -> Along:
    return Along(lambda pair: (x, y[pair]))


@dataclass(frozen=True)
class Entries:
    """`entries[i] + j` points at the entry for rows i and j, condensed or not."""

    first: Pointer
    stride: Operand
    sizes: Sizes

    def __getitem__(self, row: Operand) -> Pointer:
        condensed = row * self.sizes.n - ((row + 1) * (row + 2) >> 1)
        return self.first.moved(
            where(self.sizes.entries == CONDENSED, condensed * self.first.item_bytes, row * self.stride)
        )


def copy_transposed(
    source: Rows,
    target: Rows,
    rows: tuple[Operand, Operand],
    columns: tuple[Operand, Operand],
    wanted: Callable[[Register, Register], Register],
) -> None:
    """target[j][i] = source[i][j] wherever `wanted(i, j)`, which holds on one side of the diagonal."""
    lanes = source.first.lanes
    for left, right in blocks(*columns, lanes):
        for top, bottom in blocks(*rows, lanes):
            corners = wanted(top, right - 1), wanted(bottom - 1, left)
            is_square = (right - left == lanes) & (bottom - top == lanes)
            with when(corners[0] | corners[1]), either(is_square & corners[0] & corners[1]) as (whole, ragged):
                with whole:
                    for first in range(0, lanes, column_count(source.first)):
                        for j, column in enumerate(
                            load_columns([source[top + i] + left + first for i in range(lanes)])
                        ):
                            (target[left + first + j] + top).store(column)
                with ragged:
                    for row in loop(top, bottom):
                        for column in loop(left, right):
                            with when(wanted(row, column)):
                                target[column][row] = source[row][column]
