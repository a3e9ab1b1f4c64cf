"""Addresses in a kernel. Loads convert any stored type to the working type, and stores convert back."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from nearfar.engines.cpu import host
from nearfar.engines.cpu.registers import (
    FLOATS,
    INDEX,
    Operand,
    Register,
    builder,
    call,
    constant,
    joined,
    shaped,
    unify,
    where,
)
from nearfar.engines.cpu.shares import rounded

BYTE_POINTER = ir.IntType(8).as_pointer()
_SHORT, _WORD, _SINGLE = ir.IntType(16), ir.IntType(32), FLOATS["float32"]
# A thread may have as little as 32 KiB of stack, and a frame that overran it could step over the guard page.
_MOST_STACK_BYTES = 512

_heaps: dict[Any, tuple[Any, list[int]]] = {}


def _from_half(bits: Register) -> Register:
    if host.CONVERTS_HALVES:
        return bits.cast("bitcast", ir.HalfType()).cast("fpext", _SINGLE)
    wide = bits.cast("zext", _WORD)
    moved = (wide & 0x7FFF) << 13
    finite = (moved.cast("bitcast", _SINGLE) * 2.0**112).bits()  # mends the exponent's bias
    size = where(moved >= 0x7C00 << 13, moved | 0x7F800000, finite)
    result: Register = (size | ((wide & 0x8000) << 16)).cast("bitcast", _SINGLE)
    return result


def _to_half(value: Register) -> Register:
    if host.CONVERTS_HALVES:
        return value.cast("fptrunc", ir.HalfType()).cast("bitcast", _SHORT)
    size = value.apply("fabs")
    normal = _rounded_shift(size.bits() - (112 << 23), 13)
    subnormal = (size + 0.5).bits() - size.like(0.5).bits()  # adding 1/2 rounds to a multiple of 2^-24
    bits = where(size < 2.0**-14, subnormal, where(size < 65520.0, normal, 0x7C00))
    result: Register = (where(size != size, 0x7E00, bits) | ((value.bits() >> 16) & 0x8000)).cast("trunc", _SHORT)
    return result


def _rounded_shift(bits: Register, places: int) -> Register:
    """Drop the low bits, rounding to nearest and ties to even."""
    rounded: Register = (bits + ((bits >> places) & 1) + ((1 << (places - 1)) - 1)) >> places
    return rounded


def _decode(stored: Register, type_name: str, working_type: str) -> Register:
    if type_name == "float16":
        stored = _from_half(stored)
    elif type_name == "bfloat16":
        stored = (stored.cast("zext", _WORD) << 16).cast("bitcast", _SINGLE)
    elif type_name == "bool":
        stored = stored != 0
    if stored.is_float:
        return stored.to(working_type)
    return stored.cast("sitofp" if type_name.startswith("int") else "uitofp", FLOATS[working_type])


def _encode(value: Register, type_name: str) -> Register:
    if type_name in FLOATS:
        return value.to(type_name)
    single = value.to("float32")
    if type_name == "float16":
        return _to_half(single)
    return where(single != single, 0x7FC0, _rounded_shift(single.bits(), 16)).cast("trunc", _SHORT)


@dataclass(frozen=True)
class Pointer:
    """Items of `stored_type`, read as `working_type`, or as they are if that is None.

    `pointer + i` and `pointer[i]` count items. Nothing need be aligned.
    """

    address: Any
    stored_type: str = "int64"
    working_type: str | None = None

    @property
    def item_bytes(self) -> int:
        return host.ITEM_BYTES[self.stored_type]

    @property
    def lanes(self) -> int:
        return host.lane_count(self.working_type or self.stored_type)

    def holding(self, stored_type: str, working_type: str | None = None) -> "Pointer":
        return Pointer(self.address, stored_type, working_type)

    def moved(self, byte_count: Operand) -> "Pointer":
        return replace(self, address=builder().gep(self.address, [unify(byte_count)[0].value]))

    def __add__(self, count: Operand) -> "Pointer":
        return self.moved(count * self.item_bytes)

    def aligned(self) -> "Pointer":
        """The first cache line that starts here or later."""
        return self.moved(-self.as_integer() & (host.CACHE_LINE - 1))

    def as_integer(self) -> Register:
        return Register(builder().ptrtoint(self.address, INDEX))

    def _typed(self, lanes: int | None) -> tuple[Any, Any]:
        kind = shaped(FLOATS.get(self.stored_type) or ir.IntType(8 * self.item_bytes), lanes)
        return builder().bitcast(self.address, kind.as_pointer()), kind

    def _read(self, lanes: int | None, mask: Register | None) -> Register:
        address, kind = self._typed(lanes)
        if mask is None:
            stored = Register(builder().load(address, align=1))
        else:
            stored = Register(
                call("llvm.masked.load", kind, address, _WORD(1), mask.value, kind(None), overloads=[kind])
            )
        return _decode(stored, self.stored_type, self.working_type) if self.working_type else stored

    def zero(self) -> Register:
        """A vector like those that `load` gives."""
        return constant(0.0, FLOATS[self.working_type or self.stored_type], self.lanes)

    def load(self, mask: Register | None = None, lanes: int | None = None) -> Register:
        """One vector. Lanes outside `mask` are zero, and their memory is not touched."""
        return self._read(lanes or self.lanes, mask)

    def store(self, value: Register, mask: Register | None = None) -> None:
        stored = (_encode(value, self.stored_type) if value.is_float else value).value
        address, kind = self._typed(value.lanes)
        if mask is None:
            builder().store(stored, address, align=1)
        else:
            call("llvm.masked.store", ir.VoidType(), stored, address, _WORD(1), mask.value, overloads=[kind])

    def __getitem__(self, index: Operand) -> Register:
        return self.moved(index * self.item_bytes)._read(None, None)

    def __setitem__(self, index: Operand, value: Operand) -> None:
        (self + index).store(unify(value)[0])

    def prefetch(self, for_writing: bool = False) -> None:
        call("llvm.prefetch.p0", ir.VoidType(), self.address, _WORD(int(for_writing)), _WORD(3), _WORD(1))

    def fetch_add(self, amount: Operand) -> Register:
        """Atomic on an int64, and ordered with the accesses around it."""
        return Register(builder().atomic_rmw("add", self._typed(None)[0], unify(amount)[0].value, "acq_rel"))

    def acquire(self) -> Register:
        return Register(builder().load_atomic(self._typed(None)[0], "acquire", 8))


def load_joined(pieces: list[Pointer], lanes: int, mask: Register | None) -> Register:
    """One vector made of `lanes` items from each pointer."""
    stored_type, working_type = pieces[0].stored_type, pieces[0].working_type
    stored = joined([piece.holding(stored_type).load(mask, lanes) for piece in pieces])
    return _decode(stored, stored_type, working_type or stored_type)


def pointer_at(address: Register) -> Pointer:
    return Pointer(builder().inttoptr(address.value, BYTE_POINTER))


@contextmanager
def large_buffers_in(heap: Any) -> Iterator[list[int]]:
    """For the function being written, whose argument `heap` is. The list gets each buffer's size in bytes."""
    heap.add_attribute("noalias")
    _heaps[builder().function] = heap, []
    try:
        yield _heaps[builder().function][1]
    finally:
        del _heaps[builder().function]


def on_stack(type_name: str, *shape: int) -> Pointer:
    """A buffer that lasts as long as the function does. A large one in fact lies in the kernel's heap."""
    byte_count = math.prod(shape) * host.ITEM_BYTES[type_name]
    if byte_count > _MOST_STACK_BYTES and builder().function in _heaps:
        heap, sizes = _heaps[builder().function]
        with builder().goto_entry_block():
            buffer = Pointer(heap, type_name).moved(sum(sizes))
        sizes.append(rounded(byte_count, host.CACHE_LINE))
        return buffer
    slot = cgutils.alloca_once(builder(), ir.IntType(8), byte_count)
    slot.align = host.CACHE_LINE
    return Pointer(slot, type_name)


def stack_rows(type_name: str, count: int, length: int) -> list[Pointer]:
    """Buffers of `length` items, each with a spare cache line for a last vector that runs over."""
    return [on_stack(type_name, length + host.CACHE_LINE // host.ITEM_BYTES[type_name]) for _ in range(count)]


def lanes_of(vector: Register, type_name: str) -> Pointer:
    """The vector in memory, where a lane can be picked by a number that is not known yet."""
    copy = on_stack(type_name, vector.lanes or 1)
    copy.store(vector)
    return copy
