"""Where a corpus lies and how large it is, from a sample. Any frame is correct, and a good one is fast."""

from typing import NamedTuple

import triton.language as tl

from nearfar.engines.gpu.language import Block, Blocks, along, jit
from nearfar.engines.gpu.packing import centred, launch_centre
from nearfar.engines.gpu.programs import Buffer
from nearfar.engines.gpu.search.tasks import Provider, Task, length_of
from nearfar.engines.gpu.tiles import item_start

# A typical row's largest coordinate is lifted to 2 to this power. In float16 that leaves room for
# rows 4,000 times as large, and full precision for coordinates 260,000 times as small.
TYPICAL_OCTAVE = tl.constexpr(4)
_SAMPLES = tl.constexpr(32)
_DEPTH = tl.constexpr(128)


class Frame(NamedTuple):
    centre: Buffer | None  # for each batch item
    lift: Buffer | None  # a power of two for each batch item, by which centred rows are multiplied


@jit
def find_lift(y: Block, lengths: Block, centre: Block, lift: Block, strides: Blocks, sizes: Blocks) -> None:
    """From the geometric mean of the rows' sizes, which an outlier hardly moves."""
    DTYPE: tl.constexpr = lift.dtype.element_ty
    item = tl.program_id(0)
    length = length_of(lengths, item, sizes.m)
    row = along(_SAMPLES, 0, 2).to(tl.int64) * length // _SAMPLES
    starts = item_start(y, strides, item, sizes) + row * strides.row
    if centre is not None:
        centre += item.to(tl.int64) * sizes.d
    largest = tl.zeros((_SAMPLES, _DEPTH), DTYPE)
    for first in range(0, sizes.d, _DEPTH):
        size = tl.abs(
            centred(starts, strides.column, centre, first + along(_DEPTH, 1, 2), row < length, sizes.d, DTYPE)
        )
        largest = tl.where((size > largest) & (size < float("inf")), size, largest)
    FRACTION_BITS: tl.constexpr = DTYPE.fp_mantissa_width
    BIAS: tl.constexpr = DTYPE.exponent_bias
    bits = tl.max(largest, 1).to(tl.int64 if tl.float64 == DTYPE else tl.int32, bitcast=True)
    octave = tl.sum(bits >> FRACTION_BITS) // tl.maximum(tl.sum((bits != 0).to(tl.int32)), 1)
    # Both the lift and its reciprocal stay normal numbers.
    exponent = tl.minimum(-octave + (2 * BIAS + TYPICAL_OCTAVE), 2 * BIAS - 2)
    tl.store(lift + item, (exponent << FRACTION_BITS).to(DTYPE, bitcast=True))


def provide(task: Task, provider: Provider, is_centred: bool) -> Frame:
    items, d, working_type = task.pairs.items, task.pairs.sizes.d, task.search.working_type
    return Frame(provider((items, d), working_type) if is_centred else None, provider((items,), working_type))


def launch_frame(task: Task, frame: Frame) -> None:
    pairs = task.pairs
    if frame.centre:
        launch_centre(pairs, frame.centre)
    task.program.launch(find_lift, pairs.items, (pairs.y.buffer, task.y_lengths, *frame), pairs.y.strides, pairs.sizes)
