"""The order in which blocks add to a gradient, which is the same however many threads take part."""

from typing import NamedTuple

from nearfar.engines.cpu.registers import Operand, Register, least
from nearfar.engines.cpu.shares import ceiling

# Blocks whose gradients are added one after another. With a block's own sums, under 700 roundings.
LONGEST_TURNS = 256


class Turn(NamedTuple):
    """One side of a block: its number along that side, and how many others add to those rows before it."""

    place: Register
    earlier: Register


def copy_count(turns: int) -> int:
    """The copies of a gradient among which this many turns are shared."""
    return ceiling(turns, LONGEST_TURNS)


def in_rectangle(task: Register, rows: Operand, columns: Operand) -> tuple[Turn, Turn]:
    """Blocks go diagonal by diagonal, wrapping round, so that neighbouring tasks seldom wait for each other."""
    shift, row, spare = task // rows, task % rows, rows % columns

    def spares_below(bound: Register) -> Operand:
        return bound // columns * spare + least(bound % columns, spare)

    # A diagonal meets every column rows // columns times, and its first `spare` columns once more.
    start = row % columns + 1
    earlier = shift * (rows // columns) + spares_below(start + shift) - spares_below(start) + row // columns
    return Turn(row, shift), Turn((row + shift) % columns, earlier)
