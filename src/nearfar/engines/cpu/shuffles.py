"""Moves between lanes: a square transpose, and the fold of each of several vectors into one lane.

Both exchange blocks of lanes in stages. The early stages stay within 128 bits, where x86 shuffles
are cheapest.
"""

from collections.abc import Callable

from nearfar.engines.cpu import host
from nearfar.engines.cpu.registers import Register, shuffle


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


def transpose(rows: list[Register]) -> list[Register]:
    """As many vectors as each has lanes."""
    rows = list(rows)
    for stage in range(len(rows).bit_length() - 1):
        for low in range(len(rows)):
            high = low | (1 << stage)
            if low != high:
                rows[low], rows[high] = _exchange(rows[low], rows[high], stage)
    return rows


def fold_each(rows: list[Register], merge: Callable[[Register, Register], Register]) -> Register:
    """A vector whose lane i merges the lanes of `rows[i]`, in the same order for every i."""
    for stage in range(len(rows).bit_length() - 1):
        rows = [merge(*_exchange(rows[i], rows[i + 1], stage)) for i in range(0, len(rows), 2)]
    return rows[0]


def fold_lanes(row: Register, merge: Callable[[Register, Register], Register]) -> Register:
    """The merge of a vector's lanes, in every lane."""
    lanes = row.lanes or 1
    for stage in range(lanes.bit_length() - 1):
        row = merge(row, shuffle(row, row, [lane ^ (1 << stage) for lane in range(lanes)]))
    return row
