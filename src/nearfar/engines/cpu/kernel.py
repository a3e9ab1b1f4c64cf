"""Compiles a kernel with Numba, and hands it its arguments and tasks.

Every kernel is called as `kernel(team, plan, *arrays)`, with `ARRAY_COUNT` arrays. Each argument is
an address, a NumPy array, of which only the address is taken, or None. Sizes and strides travel in
the plan, so no shape or layout compiles again.
"""

import itertools
import os
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import NativeValue, intrinsic, models, register_model, unbox

from nearfar.engines.cpu import host, kernel_cache, numba_private, threads
from nearfar.engines.cpu.flow import Variable, either, loop, repeat_while
from nearfar.engines.cpu.memory import BYTE_POINTER, Pointer, on_stack, pointer_at
from nearfar.engines.cpu.registers import INDEX, Operand, Register, builder, emitting, subroutine, where, word
from nearfar.engines.cpu.team import checkpoint, leave_if_stopped, raising, take_part
from nearfar.engines.cpu.team import wait_for as wait_for
from nearfar.metrics.definition import Params

ARRAY_COUNT = 7
# What a task counts for at a checkpoint, in case it has none of its own.
_TASK_WORK = 1 << 18

_HEADER = 2 + len(Params._fields)  # the task count, the guard and the params


def encode_plan(tasks: int, params: Params, fields: Sequence[int], table: Any = (), guard: float = 0.0) -> Any:
    """The int64 array that `Call` reads: a kernel's named integers, then a table of its own."""
    plan = np.array([tasks, *[0] * (_HEADER - 1), *fields], np.int64)
    plan[1:_HEADER].view(np.float64)[:] = guard, *params
    return np.concatenate([plan, np.ravel(table)]) if len(table) else plan


class Call:
    """One thread's view of a call, inside the kernel."""

    def __init__(self, frame: Pointer) -> None:
        self._team, self._plan, *self.arrays = (pointer_at(frame[i]) for i in range(2 + ARRAY_COUNT))
        self.counters = self._team + threads.COUNTERS

    def fields(self, *kinds: Any) -> list[Any]:
        """The plan's integers as each of these named tuples in turn, and then its table."""
        places = itertools.count(_HEADER)
        named = [kind(*(self._plan[next(places)] for _ in kind._fields)) for kind in kinds]
        return [*named, self._plan + next(places)]

    def guard(self, working_type: str) -> Register:
        return self._plan.holding("float64", working_type)[1]

    def params(self, working_type: str) -> Params:
        return Params(*(self._plan.holding("float64", working_type)[i] for i in range(2, _HEADER)))

    def own_part(self, scratch: Pointer, byte_count: Register) -> Pointer:
        """This thread's share of an array from `scratch_array`."""
        return scratch.aligned().moved((self._team + threads.NEXT_MEMBER).fetch_add(1) * byte_count)

    def tasks(self) -> Iterator[Register]:
        """The tasks that this thread claims. They are claimed in order, so one may wait for an earlier one."""
        count, upcoming = self._plan[0], self._team + threads.NEXT_TASK
        task = Variable(upcoming.fetch_add(1))
        for _ in repeat_while(lambda: task.value < count):
            checkpoint(_TASK_WORK)
            yield task.value
            task.value = upcoming.fetch_add(1)

    def run_inside(self, address: Register, team: Pointer, counters: Operand, *arguments: Pointer | None) -> None:
        """Run the kernel at a `kernel_address` on this thread alone, with this plan and these arrays.

        `team` is room for its team, which has this many counters of its own.
        """
        for place in loop(0, threads.COUNTERS + counters):
            team[place] = 0
        team[threads.OUTER] = self._team.as_integer()
        padded = [team, *arguments, *[None] * (1 + ARRAY_COUNT - len(arguments))]
        pointers = [one.address if one else BYTE_POINTER(None) for one in padded]
        numba_private.call_native(builder(), address.value, pointers)
        leave_if_stopped(self._team)


def scratch_array(team_size: int, byte_count: int) -> Any:
    return np.empty(team_size * byte_count + host.CACHE_LINE, np.uint8)


class _AddressType(numba.types.Opaque):  # type: ignore[misc]
    """Numba's own array type would cost a compilation for each rank and layout, and 100 ns a call."""


_ADDRESS = _AddressType("nearfar_address")
register_model(_AddressType)(models.OpaqueModel)


@unbox(_AddressType)  # type: ignore[untyped-decorator]
def _unbox_address(_: Any, array: Any, context: Any) -> Any:
    """For an array, `PyArray_DATA`: in NumPy's stable binary interface, the field after the object's header."""
    emit = context.builder
    address = cgutils.alloca_once_value(emit, BYTE_POINTER(None))
    python = context.pyapi
    with emit.if_else(emit.icmp_unsigned("==", python.get_type(array), python.get_c_object("PyLong_Type"))) as branches:
        with branches[0]:
            emit.store(python.long_as_voidptr(array), address)
        with branches[1], emit.if_then(emit.icmp_unsigned("!=", array, python.borrow_none())):
            field = emit.gep(emit.bitcast(array, BYTE_POINTER), [INDEX(object.__basicsize__)])
            emit.store(emit.load(emit.bitcast(field, BYTE_POINTER.as_pointer())), address)
    return NativeValue(emit.load(address))


def _start(write: Callable[[Call], None], *arguments: Any) -> Pointer:
    """Run the kernel that `write` emits, through the team's OpenMP launcher if it has one. Returns the team."""
    frame, alone = on_stack("int64", len(arguments)), on_stack("int64", threads.COUNTERS)
    for counter in threads.FIELDS:
        alone[counter] = 0
    given, *others = (Pointer(argument).as_integer() for argument in arguments)
    team = pointer_at(where(given == 0, alone.as_integer(), given))
    for i, address in enumerate([team.as_integer(), *others]):
        frame[i] = address
    member = subroutine("member", lambda at: take_part(Pointer(at), lambda frame: write(Call(frame))), frame.address)
    with either(team[threads.LAUNCHER] == 0) as (directly, through_openmp):
        with directly:
            builder().call(member, [frame.address])
        with through_openmp:
            passed = [member, frame.address, word(team[threads.SIZE]).value, ir.IntType(32)(0)]
            signature = ir.FunctionType(ir.VoidType(), [argument.type for argument in passed])
            builder().call(builder().inttoptr(team[threads.LAUNCHER].value, signature.as_pointer()), passed)
    return team


_body: Any = None  # each kernel's copy of `_entry` has its own


def _entry(team: Any, plan: Any, a: Any, b: Any, c: Any, d: Any, e: Any, f: Any, g: Any) -> None:
    _body((team, plan, a, b, c, d, e, f, g))


def _compile(write: Callable[[Call], None], symbol: str) -> numba_private.Compiled:
    def typed(_: Any, arguments: Any) -> Any:
        def emit(context: Any, emitter: Any, signature: Any, values: Any) -> Any:
            with emitting(emitter), raising(_start(write, *cgutils.unpack_tuple(emitter, values[0]))):
                numba_private.return_pending_error(context, emitter)
            return context.get_dummy_value()

        return numba.void(arguments), emit

    entry = types.FunctionType(_entry.__code__, {"__name__": __name__, "_body": intrinsic(typed)})
    entry.__qualname__ = symbol
    return numba_private.compile_function(entry, (_ADDRESS,) * (2 + ARRAY_COUNT))


# By the function that writes each and its variant. They own the kernels' code.
kernels: dict[tuple[Any, ...], numba_private.Compiled] = {}


def _load_or_compile(write: Callable[..., None], *variant: Any) -> numba_private.Compiled:
    words = [write.__module__, write.__qualname__, *(str(getattr(item, "name", item)) for item in variant)]
    name = kernel_cache.file_name(repr(words), Path(write.__code__.co_filename).parent)
    if name and (code := kernel_cache.load(name)):
        return numba_private.from_bytes(code)
    # Numba numbers its symbols afresh in each process, so those of two cached kernels differ only by this.
    symbol = "_".join("".join(filter(str.isalnum, word)) for word in [*words[1:], name or ""])
    kernel = _compile(lambda call: write(call, *variant), symbol)
    if name:
        kernel_cache.save(name, numba_private.to_bytes(kernel))
    return kernel


def _provide(*key: Any) -> None:
    with numba_private.compiler_lock:
        if key not in kernels:
            kernels[key] = _load_or_compile(*key)


@cache
def compiled(write: Callable[..., None], *variant: Any) -> Callable[..., None]:
    """The kernel that `write(call, *variant)` emits. Each item of `variant` is a metric or has a stable `repr`."""
    if numba_private.compiler_lock.is_locked():  # by this thread, as in a Numba overload, so no other could take it
        _provide(write, *variant)
    else:  # LLVM needs a deep stack, and a KeyboardInterrupt inside Numba is either lost or leaves it half set up
        threads.apart(partial(_provide, write, *variant))
    kernel: Callable[..., None] = kernels[write, *variant].entry_point
    return kernel


def kernel_address(write: Callable[..., None], *variant: Any) -> int:
    """Of the `compiled` kernel, for another kernel's plan."""
    compiled(write, *variant)
    return numba_private.native_address(kernels[write, *variant])


class kept_property:
    """Before Python 3.12, `cached_property` holds a lock that a fork during a compilation would leave held."""

    def __init__(self, make: Callable[[Any], Any]) -> None:
        self._make = make

    def __get__(self, instance: Any, _: type) -> Any:
        return vars(instance).setdefault(self._make.__name__, self._make(instance))


if sys.platform != "win32":  # a child would wait for ever for a compilation that another thread had begun
    _lock = numba_private.compiler_lock
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
