"""Variables, loops and branches of a kernel. A `for` over one of these loops emits its body once."""

import operator
from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from nearfar.engines.cpu.registers import Operand, Register, builder, first_lanes, least, unify, where


class Variable:
    """A value that loops and branches can change. LLVM keeps it in a register."""

    def __init__(self, start: Operand) -> None:
        self._model = unify(start)[0]
        self._slot = cgutils.alloca_once(builder(), self._model.value.type)
        self.value = start

    @property
    def value(self) -> Any:
        return Register(builder().load(self._slot))

    @value.setter
    def value(self, new: Operand) -> None:
        builder().store(unify(self._model, new)[1].value, self._slot)


def when(condition: Register, likely: bool | None = None) -> Any:
    """`with when(condition): ...`"""
    return builder().if_then(condition.value, likely)


def either(condition: Register) -> Any:
    """`with either(condition) as (then, otherwise):`, and a `with` block for each."""
    return builder().if_else(condition.value)


def _leave_as_written(branch: Any) -> None:
    """The kernels unroll and vectorise by hand; LLVM's doing so again would only add to the wait."""
    module = builder().module
    hints = [
        module.add_metadata(["llvm.loop.unroll.disable"]),
        module.add_metadata(["llvm.loop.isvectorized", ir.IntType(32)(1)]),
    ]
    identity = module.add_metadata([f"loop {len(module.metadata)}"])
    identity.operands = (identity, *hints)
    branch.set_metadata("llvm.loop", identity)


def repeat_while(condition: Callable[[], Register]) -> Iterator[None]:
    test, body, after = (builder().append_basic_block() for _ in range(3))
    builder().branch(test)
    builder().position_at_end(test)
    builder().cbranch(condition().value, body, after)
    builder().position_at_end(body)
    yield
    _leave_as_written(builder().branch(test))
    builder().position_at_end(after)


def loop(start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Register]:
    """Like `range`, with a positive step."""
    index = Variable(start)
    for _ in repeat_while(lambda: index.value < stop):
        yield index.value
        index.value += step


def blocks(start: Operand, stop: Operand, size: Operand) -> Iterator[tuple[Register, Register]]:
    """The start and stop of each run of at most `size` indices."""
    for first in loop(start, stop, size):
        yield first, least(first + size, stop)


def vectors(start: Operand, stop: Operand, lanes: int) -> Iterator[tuple[Register, Register | None]]:
    """Each vector's first index, and its mask: None for a whole one. Emits the body twice."""
    start, stop = unify(start, stop)
    whole_stop = start + ((stop - start) & -lanes)
    for index in loop(start, whole_stop, lanes):
        yield index, None
    with when(whole_stop < stop):
        yield whole_stop, first_lanes(stop - whole_stop, lanes)


def true_lanes(mask: Register) -> Iterator[Register]:
    """The number of each lane in which `mask` holds."""
    return set_bits(mask.lane_bits())


def set_bits(integer: Register) -> Iterator[Register]:
    left = Variable(integer)
    for _ in repeat_while(lambda: left.value != 0):
        yield left.value.apply_counting("cttz")
        left.value &= left.value - 1


def true_lanes_of(masks: list[Register]) -> Iterator[tuple[Register, Register]]:
    """The number of the mask and of the lane wherever one holds. Few loops mean few branches that go astray."""
    lanes = masks[0].lanes or 1
    groups = [_joined_bits(masks[first : first + 64 // lanes]) for first in range(0, len(masks), 64 // lanes)]
    for group in loop(0, len(groups)):
        bits = reduce(lambda chosen, other: where(group == other[0], other[1], chosen), enumerate(groups), groups[0])
        for bit in set_bits(bits):
            yield group * (64 // lanes) + bit // lanes, bit % lanes


def _joined_bits(masks: list[Register]) -> Operand:
    return reduce(operator.or_, (mask.lane_bits() << i * (mask.lanes or 1) for i, mask in enumerate(masks)))
