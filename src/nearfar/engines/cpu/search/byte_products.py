"""Exact dot products of unsigned with signed bytes, four to each 32-bit lane.

With VNNI that is one instruction. Without it, products are summed in the two 16-bit halves of a
lane, where they may wrap round as they like if the *final* sum fits. `quantise` sees to that by
limiting the norm of each half of a chunk.
"""

from llvmlite import ir

from nearfar.engines.cpu import host
from nearfar.engines.cpu.registers import Register, builder, call, constant, shaped

WORDS = host.VECTOR_BYTES // 4
# Stored bytes are offset by this, as one operand must be unsigned.
OFFSET = 128
LONGEST_ROW = 8192  # sums then fit 32 bits, and float32 norms are good to 2^-13

# The coordinates summed before widening, and for a query and a corpus row the largest byte and half norm.
# Two products saturate at 2^15 > 2 * 255 * 63, and 163 * 200 < 2^15.
CHUNK = LONGEST_ROW if host.SUMS_BYTE_PRODUCTS else 128
LARGEST_BYTES = (127 if host.SUMS_BYTE_PRODUCTS else 63), 127
LARGEST_HALF_NORMS = None if host.SUMS_BYTE_PRODUCTS else (163, 200)

_WORD_VECTOR, _HALF_VECTOR = shaped(ir.IntType(32), WORDS), shaped(ir.IntType(16), 2 * WORDS)
_BYTE_VECTOR = shaped(ir.IntType(8), 4 * WORDS)
_X86 = "llvm.x86.avx512.{}.512" if host.VECTOR_BYTES == 64 else "llvm.x86.avx2.{}"


def _as(vector: Register, kind: ir.Type) -> ir.Value:
    return builder().bitcast(vector.value, kind)


def _halves(sums: Register) -> Register:
    return sums if host.SUMS_BYTE_PRODUCTS else Register(_as(sums, _HALF_VECTOR))


def no_sums() -> Register:
    return constant(0, ir.IntType(32), WORDS)


def add_products(sums: Register, unsigned: Register, signed: Register) -> Register:
    """All three are vectors of 32-bit lanes."""
    if host.SUMS_BYTE_PRODUCTS:
        name = f"llvm.x86.avx512.vpdpbusd.{8 * host.VECTOR_BYTES}"
        return Register(call(name, _WORD_VECTOR, sums.value, unsigned.value, signed.value))
    name = _X86.format("pmaddubs.w" if host.VECTOR_BYTES == 64 else "pmadd.ub.sw")
    pairs = Register(call(name, _HALF_VECTOR, _as(unsigned, _BYTE_VECTOR), _as(signed, _BYTE_VECTOR)))
    return Register(_as(_halves(sums) + pairs, _WORD_VECTOR))


def negated(sums: Register) -> Register:
    return Register(_as(-_halves(sums), _WORD_VECTOR))


def widened_sums(sums: Register) -> Register:
    """Each lane's sum as a 32-bit integer."""
    if host.SUMS_BYTE_PRODUCTS:
        return sums
    name, halves = _X86.format("pmaddw.d" if host.VECTOR_BYTES == 64 else "pmadd.wd"), _halves(sums)
    return Register(call(name, _WORD_VECTOR, halves.value, halves.like(1).value))


def offsets() -> Register:
    """A vector in which every byte is `OFFSET`."""
    return no_sums().like(int.from_bytes(bytes([OFFSET] * 4), signed=True))
