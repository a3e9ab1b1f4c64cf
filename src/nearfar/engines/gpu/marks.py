"""Sets of pairs as bits, 32 columns to a word: how a product tells the direct kernels what it left to them."""

import triton.language as tl

from nearfar.engines.gpu.language import Block, along, jit

WORD = tl.constexpr(32)


@jit
def to_words(flags: Block) -> Block:
    """(rows, columns) flags as (rows, columns / 32) words."""
    ROWS: tl.constexpr = flags.shape[0]
    COLUMNS: tl.constexpr = flags.shape[1]
    bits = tl.where(flags, 1 << (along(COLUMNS, 1, 2) % WORD), 0)
    return tl.sum(tl.reshape(bits, (ROWS, COLUMNS // WORD, WORD)), 2)


@jit
def count_bits(words: Block) -> Block:
    twos = (words & 0x55555555) + ((words >> 1) & 0x55555555)
    fours = (twos & 0x33333333) + ((twos >> 2) & 0x33333333)
    return ((fours + (fours >> 4)) & 0x0F0F0F0F) * 0x01010101 >> 24


@jit
def lowest_bit(words: Block) -> Block:
    """Its position, read from the exponent of its value."""
    return (((words & -words).to(tl.float32).to(tl.int32, bitcast=True) >> 23) & 255) - 127


@jit
def without_lowest_bit(words: Block) -> Block:
    return words & (words - 1)
