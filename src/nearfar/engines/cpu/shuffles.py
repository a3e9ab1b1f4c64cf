"""Moves between lanes: rows into columns, and the fold of each of several vectors into one lane.

Shuffles within 128 bits are the cheap ones on x86, so both do as much as they can with those.
"""

from collections.abc import Callable

from nearfar.engines.cpu import host
from nearfar.engines.cpu.flow import Variable, either
from nearfar.engines.cpu.memory import Pointer, load_joined
from nearfar.engines.cpu.registers import Register, first_lanes, shuffle


def _exchange(first: Register, second: Register, stage: int) -> tuple[Register, Register]:
    """Two vectors that hold every lane of the inputs, the first those whose bit `stage` is clear."""
    lanes = first.lanes or 1
    narrow = lanes * 16 // host.VECTOR_BYTES
    # Each group of `span` lanes takes alternate blocks of the first input, then those of the second.
    block, span = (1, narrow) if 1 << stage < narrow else (narrow, lanes)
    picks = [
        source + group + start + lane
        for group in range(0, lanes, span)
        for source in (0, lanes)
        for start in range(0, span, 2 * block)
        for lane in range(block)
    ]
    return shuffle(first, second, picks), shuffle(first, second, [pick + block for pick in picks])


def column_count(rows: Pointer) -> int:
    """How many coordinates `load_columns` gives: 128 bits of them."""
    return rows.lanes * 16 // host.VECTOR_BYTES


def load_columns(rows: list[Pointer], mask: Register | None = None) -> list[Register]:
    """The first few coordinates of one row for each lane, as a vector for each coordinate."""
    width = column_count(rows[0])
    columns = [load_joined(rows[first::width], width, mask) for first in range(width)]
    for stage in range(width.bit_length() - 1):
        for low in range(width):
            high = low | (1 << stage)
            if low != high:
                columns[low], columns[high] = _exchange(columns[low], columns[high], stage)
    return columns


def columns_within(rows: list[Pointer], readable: Register) -> list[Register]:
    """`load_columns`, reading no more than `readable` items of each row."""
    width = column_count(rows[0])
    columns, masks = [Variable(rows[0].zero()) for _ in range(width)], (None, first_lanes(readable, width))
    with either(readable >= width) as branches:
        for branch, mask in zip(branches, masks, strict=True):
            with branch:
                for column, loaded in zip(columns, load_columns(rows, mask), strict=True):
                    column.value = loaded
    return [column.value for column in columns]


def fold_each(rows: list[Register], merge: Callable[[Register, Register], Register]) -> Register:
    """A vector whose lane i merges the lanes of `rows[i]`, in the same order for every i."""
    for stage in range(len(rows).bit_length() - 1):
        rows = [merge(*_exchange(rows[i], rows[i + 1], stage)) for i in range(0, len(rows), 2)]
    return rows[0]


def fold_lanes(row: Register, merge: Callable[[Register, Register], Register], apart: int = 0) -> Register:
    """The merge of a vector's lanes, in every lane. Lanes whose numbers differ in the bit `apart` stay apart."""
    lanes = row.lanes or 1
    for bit in (1 << stage for stage in range(lanes.bit_length() - 1)):
        if bit != apart:
            row = merge(row, shuffle(row, row, [lane ^ bit for lane in range(lanes)]))
    return row
