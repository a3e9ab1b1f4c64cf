"""Values as integers that sort nearest first, and the lists in which a program keeps them.

A *key* has the width of the working type. NaN is the highest but one, and the highest stands for
no row at all. A list is two arrays in global memory, keys and labels, so it can have any length.
Only one program uses it, whose threads meet at a barrier between writing it and reading it.
"""

import math
from dataclasses import dataclass

import triton.language as tl

from nearfar.engines.gpu import arithmetic
from nearfar.engines.gpu.language import Block, Blocks, jit
from nearfar.metrics.definition import Metric, Product


@dataclass(frozen=True)
class Order:
    sign: float  # -1 where nearest means largest
    least: float  # of a value times that sign


def order_of(metric: Metric) -> Order:
    if not metric.is_similarity:
        return Order(1.0, 0.0)
    return Order(-1.0, -1.0 if metric.product is Product.ANGLE else -math.inf)


@jit
def no_rows(shape: tl.constexpr, KEY: tl.constexpr) -> Block:
    return tl.full(shape, 2 ** (KEY.primitive_bitwidth - 1) - 1, KEY)


@jit
def highest(like: Block) -> Block:
    return no_rows((), like.dtype)


@jit
def _flipped(bits: Block) -> Block:
    """Negative floats run the other way from their bits. It is its own inverse."""
    return tl.where(bits < 0, bits ^ highest(bits), bits)


@jit
def signed_key(signed: Block) -> Block:
    bits = signed.to(tl.int64 if signed.dtype == tl.float64 else tl.int32, bitcast=True)
    return tl.where(signed == signed, tl.where(signed == 0.0, 0, _flipped(bits)), highest(bits) - 1)


@jit
def to_key(value: Block, ORDER: tl.constexpr) -> Block:
    return signed_key(value * ORDER.sign)


@jit
def to_value(key: Block, ORDER: tl.constexpr) -> Block:
    signed = _flipped(key).to(tl.float64 if key.dtype == tl.int64 else tl.float32, bitcast=True)
    return tl.where(key == 0, 0.0, tl.where(key == highest(key), float("inf"), signed) * ORDER.sign)


@jit
def least_key(value: Block, size: Block, slack: Block, ORDER: tl.constexpr) -> Block:
    """A key that the ranking formula cannot beat, given a value and what the contract's tolerance multiplies.

    `value` is within one tolerance of the truth or errs on the near side, and the ranking formula is
    within another. `slack` is three, which leaves one for the arithmetic here. Either may overflow
    where the other does not, and near the subnormal numbers a tolerance is no longer relative.
    """
    largest = arithmetic.constant(value, 2.0**127, 2.0**1023)
    signed = arithmetic.minimum(value * ORDER.sign, largest)
    error = tl.full((), slack, value.dtype) * (signed if size is None else size)
    return signed_key(
        arithmetic.maximum(signed - error - arithmetic.constant(value, 2.0**-120, 2.0**-1016), ORDER.least)
    )


@jit
def precedes(key: Block, label: Block, other_key: Block, other_label: Block) -> Block:
    return (key < other_key) | ((key == other_key) & (label < other_label))


@jit
def count_of(flags: Block) -> Block:
    return tl.sum(flags.to(tl.int32))


@jit
def threshold(keys: Block, k: Block) -> Block:
    """A key at or below which lie the k lowest and their ties, and no others. It is found by bisection."""
    low = tl.min(keys)
    high = tl.where(count_of(keys == low) >= k, low, tl.max(tl.where(keys == highest(keys), low, keys)))
    while low < high:
        middle = (low & high) + ((low ^ high) >> 1)
        count = count_of(keys <= middle)
        high = tl.where(count >= k, middle, high)
        low = tl.where(count > k, low, tl.where(count == k, middle, middle + 1))
    return high


@jit
def places(count: Block, flags: Block) -> Block:
    """Where the flagged entries go in a list that holds `count` already."""
    return count + tl.cumsum(flags.to(tl.int32), 0) - 1


@jit
def append(entries: Blocks, count: Block, keys: Block, labels: Block, flags: Block) -> None:
    """Writes the flagged keys and labels after the list's first `count`."""
    place = places(count, flags)
    tl.store(entries[0] + place, keys, flags)
    tl.store(entries[1] + place, labels, flags)


@jit
def sort(entries: Blocks, count: Block, THREADS: tl.constexpr) -> None:
    """A bitonic network whose comparisons all point one way, so those beyond the list's end can be left out."""
    keys, labels = entries
    run = 1
    while run < count:
        step = run
        while step > 0:
            tl.debug_barrier()
            for first in range(0, (count + step) // 2, THREADS):
                pair = first + tl.arange(0, THREADS)
                low = pair + (pair & -step)
                high = low ^ tl.where(step == run, 2 * step - 1, step)
                exists = high < count
                low_key, low_label = tl.load(keys + low, exists, 0), tl.load(labels + low, exists, 0)
                high_key, high_label = tl.load(keys + high, exists, 0), tl.load(labels + high, exists, 0)
                is_swapped = precedes(high_key, high_label, low_key, low_label)
                tl.store(keys + low, high_key, is_swapped)
                tl.store(labels + low, high_label, is_swapped)
                tl.store(keys + high, low_key, is_swapped)
                tl.store(labels + high, low_label, is_swapped)
            step >>= 1
        run <<= 1
    tl.debug_barrier()
