"""Triton as the kernels use it: typed names, and the small steps that several kernels share."""

from collections.abc import Callable
from typing import Any, TypeAlias

import triton
import triton.language as tl

Block: TypeAlias = tl.tensor  # values, indices or pointers, of any rank
Blocks: TypeAlias = tl.tuple

TYPES = {"float32": tl.float32, "float64": tl.float64}
# Among axes that are not contiguous, Triton 3.6 lays threads along the first, and 3.7 along the last.
_THREADS_COME_FIRST = tl.constexpr(triton.__version__.startswith("3.6"))
THREAD_AXIS = tl.constexpr(0 if _THREADS_COME_FIRST else -1)
LAST_REGISTER_AXIS = tl.constexpr(-1 if _THREADS_COME_FIRST else -2)


def jit(function: Callable[..., Any]) -> Any:
    return triton.jit(function)


@jit
def any_of(flags: Block) -> Block:
    return tl.max(flags.to(tl.int32)) != 0


@jit
def as_bits(values: Block) -> Block:
    return values.to(tl.int64 if values.dtype == tl.float64 else tl.int32, bitcast=True)


@jit
def offset_of(index: Block, shape: Blocks, strides: Blocks) -> Block:
    """Where the element with this C-order index lies, among axes of this shape."""
    offset = tl.zeros_like(index).to(tl.int64)
    for axis in tl.static_range(len(shape) - 1, 0, -1):
        offset += (index % shape[axis]).to(tl.int64) * strides[axis]
        index = index // shape[axis]
    return offset + index.to(tl.int64) * strides[0]


@jit
def along(length: tl.constexpr, axis: tl.constexpr, rank: tl.constexpr) -> Block:
    """0, 1, ..., length - 1 on one axis of a block whose other axes have length 1."""
    indices = tl.arange(0, length)
    for _ in tl.static_range(axis):
        indices = tl.expand_dims(indices, 0)
    for _ in tl.static_range(rank - 1 - axis):
        indices = tl.expand_dims(indices, -1)
    return indices


@jit
def threads(count: tl.constexpr, rank: tl.constexpr) -> Block:
    """Each thread's number, on the axis that Triton gives to threads. The other axes then stay in registers."""
    return along(count, 0 if _THREADS_COME_FIRST else rank - 1, rank)


@jit
def registers(count: tl.constexpr, axis: tl.constexpr, rank: tl.constexpr) -> Block:
    """Like `along`, counting only the axes that `threads` leaves."""
    return along(count, axis + 1 if _THREADS_COME_FIRST else axis, rank)


@jit
def sum_of_teams(values: Block, TEAM: tl.constexpr) -> Block:
    """Sums a block of rank 4 over each `TEAM` adjacent threads."""
    SHAPE: tl.constexpr = values.shape
    if _THREADS_COME_FIRST:
        return tl.sum(tl.reshape(values, (SHAPE[0] // TEAM, TEAM, SHAPE[1], SHAPE[2], SHAPE[3])), 1)
    else:
        return tl.sum(tl.reshape(values, (SHAPE[0], SHAPE[1], SHAPE[2], SHAPE[3] // TEAM, TEAM)), 4)


@jit
def carry(total: Block, part: Block) -> Blocks:
    """The sum, and what its rounding lost. Starting the next part from that keeps long sums accurate."""
    added = total + part
    lost = part - (added - total)
    return added, tl.where(tl.abs(added) < float("inf"), lost, 0.0)
