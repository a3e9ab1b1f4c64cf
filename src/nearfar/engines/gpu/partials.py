"""Adds up the partial gradients of several programs, in a fixed order and without atomics."""

import triton.language as tl

from nearfar.engines.gpu.language import Block, along, jit
from nearfar.engines.gpu.layouts import ceil_div, covering
from nearfar.engines.gpu.programs import Buffer, Length, Program

# Elements that a program loads at once: enough loads in flight to hide the latency of memory.
_TILE = 2048
# Many small partials are shared among a program's threads, as there are too few programs to share them.
_MOST_AT_ONCE = 128


@jit
def sum_partials(
    partials: Block, out: Block, size: Block, count: Block, AT_ONCE: tl.constexpr, ELEMENTS: tl.constexpr
) -> None:
    element = tl.program_id(0).to(size.dtype) * ELEMENTS + along(ELEMENTS, 1, 2)
    # In float64, so that their number does not matter.
    total = tl.zeros((AT_ONCE, ELEMENTS), tl.float64)
    for first in range(0, count, AT_ONCE):
        partial = first + along(AT_ONCE, 0, 2)
        mask = (element < size) & (partial < count)
        total += tl.load(partials + partial.to(tl.int64) * size + element, mask, 0.0).to(tl.float64)
    tl.store(out + element, tl.sum(total, 0, keep_dims=True).to(partials.dtype.element_ty), element < size)


def partial_tile(size: int, count: int) -> tuple[int, int]:
    """How many of `count` arrays a program reads at once, and how many of their `size` elements."""
    at_once = 1 if count < 4 else 4 if count < 64 or size > 2**16 else _MOST_AT_ONCE
    return at_once, covering(_TILE // at_once, 1024)


def add_partials(program: Program, partials: Buffer, out: Buffer, size: int, count: int) -> None:
    """out = the sum of `count` arrays of `size` elements. It may be the first of them."""
    at_once, elements = partial_tile(size, count)
    program.launch(sum_partials, ceil_div(size, elements), (partials, out), Length(size), count, at_once, elements)
