"""Compiles a kernel with Numba, keeps it on disk, and hands it its arguments and tasks.

Every kernel is called as `kernel(team, plan, *arrays)`, with `ARRAY_COUNT` arrays. Each argument is
an address, a NumPy array, of which only the address is taken, or None. Sizes and strides travel in
the plan, so no shape or layout compiles again.
"""

import hashlib
import itertools
import os
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.extending import NativeValue, intrinsic, models, register_model, unbox

from nearfar import metrics
from nearfar.engines import bounds
from nearfar.engines.cpu import host, threads
from nearfar.engines.cpu.flow import Variable, either, repeat_while, when
from nearfar.engines.cpu.memory import BYTE_POINTER, Pointer, on_stack, pointer_at
from nearfar.engines.cpu.registers import INDEX, Operand, Register, builder, call, emitting, subroutine, where, word
from nearfar.metrics.definition import Params

ARRAY_COUNT = 7
# About 100 us. A longer wait may be for a thread that has lost its core; yielding sooner could lose ours.
_CHECKS_BEFORE_YIELDING = 200_000

_HEADER = 2 + len(Params._fields)  # the task count, the guard and the params


def encode_plan(tasks: int, params: Params, fields: Sequence[int], table: Any = (), guard: float = 0.0) -> Any:
    """The int64 array that `Call` reads: a kernel's named integers, then a table of its own."""
    plan = np.array([tasks, *[0] * (_HEADER - 1), *fields], np.int64)
    plan[1:_HEADER].view(np.float64)[:] = guard, *params
    return np.concatenate([plan, np.ravel(table)]) if len(table) else plan


def wait_for(counter: Pointer, count: Operand) -> None:
    """Until running tasks have brought the counter to `count`."""
    checks = Variable(0)
    for _ in repeat_while(lambda: counter.acquire() != count):
        checks.value += 1
        with when(checks.value > _CHECKS_BEFORE_YIELDING):
            call("SwitchToThread" if os.name == "nt" else "sched_yield", ir.IntType(32))


class Call:
    """One thread's view of a call, inside the kernel."""

    def __init__(self, frame: Pointer) -> None:
        given, self._plan, *self.arrays = (pointer_at(frame[i]) for i in range(2 + ARRAY_COUNT))
        alone = on_stack("int64", threads.COUNTERS)
        for counter in (threads.WAITER, threads.NEXT_MEMBER, threads.NEXT_TASK, threads.TASKS_DONE):
            alone[counter] = 0
        self._team = pointer_at(where(given.as_integer() == 0, alone.as_integer(), given.as_integer()))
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
        padding = -scratch.as_integer() & (host.CACHE_LINE - 1)
        return scratch.moved(padding + (self._team + threads.NEXT_MEMBER).fetch_add(1) * byte_count)

    def tasks(self) -> Iterator[Register]:
        """The tasks that this thread claims. They are claimed in order, so one may wait for an earlier one."""
        count, upcoming, done = self._plan[0], self._team + threads.NEXT_TASK, self._team + threads.TASKS_DONE
        task = Variable(upcoming.fetch_add(1))
        for _ in repeat_while(lambda: task.value < count):
            yield task.value
            done.fetch_add(1)
            task.value = upcoming.fetch_add(1)
        with when(self._team[threads.WAITER] == Register(call("PyThread_get_thread_ident", INDEX))):
            wait_for(done, count)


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
    address = numba.core.cgutils.alloca_once_value(emit, BYTE_POINTER(None))
    python = context.pyapi
    with emit.if_else(emit.icmp_unsigned("==", python.get_type(array), python.get_c_object("PyLong_Type"))) as branches:
        with branches[0]:
            emit.store(python.long_as_voidptr(array), address)
        with branches[1], emit.if_then(emit.icmp_unsigned("!=", array, python.borrow_none())):
            field = emit.gep(emit.bitcast(array, BYTE_POINTER), [INDEX(object.__basicsize__)])
            emit.store(emit.load(emit.bitcast(field, BYTE_POINTER.as_pointer())), address)
    return NativeValue(emit.load(address))


def _start(write: Callable[[Call], None], *arguments: Any) -> None:
    """Run the kernel that `write` emits, through the team's OpenMP launcher if it has one."""
    frame, team, launcher = on_stack("int64", len(arguments)), Pointer(arguments[0]), Variable(0)
    work = subroutine("work", lambda address: write(Call(Pointer(address))), frame.address)
    for i, argument in enumerate(arguments):
        frame[i] = Pointer(argument).as_integer()
    with when(team.as_integer() != 0):
        launcher.value = team[threads.LAUNCHER]
    with either(launcher.value == 0) as (directly, through_openmp):
        with directly:
            builder().call(work, [frame.address])
        with through_openmp:
            given = [work, frame.address, word(team[threads.SIZE]).value, ir.IntType(32)(0)]
            signature = ir.FunctionType(ir.VoidType(), [argument.type for argument in given])
            builder().call(builder().inttoptr(launcher.value.value, signature.as_pointer()), given)


_body: Any = None  # each kernel's copy of `_entry` has its own


def _entry(team: Any, plan: Any, a: Any, b: Any, c: Any, d: Any, e: Any, f: Any, g: Any) -> None:
    _body((team, plan, a, b, c, d, e, f, g))


@cache
def _fingerprint(folder: Path) -> str:
    """Numba's cache sees only the file of `_entry`, so the rest of what a kernel depends on goes in its name."""
    digest = hashlib.sha256(f"{numba.config.CPU_NAME} {host.FEATURES}".encode())
    for package in sorted({folder, Path(__file__).parent, Path(metrics.__file__).parent}):
        for source in [*sorted(package.glob("*.py")), Path(bounds.__file__)]:
            digest.update(source.read_bytes())
    return digest.hexdigest()[:12]


@cache
def compiled(write: Callable[..., None], *variant: Any) -> Callable[..., None]:
    """The kernel that `write(call, *variant)` emits. Each item of `variant` is a metric or has a stable `repr`."""

    def typed(_: Any, arguments: Any) -> Any:
        def emit(context: Any, emitter: Any, signature: Any, values: Any) -> Any:
            with emitting(emitter):
                _start(lambda call: write(call, *variant), *numba.core.cgutils.unpack_tuple(emitter, values[0]))
            return context.get_dummy_value()

        return numba.void(arguments), emit

    entry = types.FunctionType(_entry.__code__, {"__name__": __name__, "_body": intrinsic(typed)})
    words = [
        write.__name__,
        *(str(getattr(item, "name", item)) for item in variant),
        _fingerprint(Path(write.__code__.co_filename).parent),
    ]
    entry.__qualname__ = "_".join("".join(filter(str.isalnum, word)) for word in words)
    dispatcher = numba.njit(entry, nogil=True, no_cfunc_wrapper=True)
    with suppress(RuntimeError):  # no folder can be written, so each process compiles for itself
        dispatcher.enable_caching()
    kernel: Callable[..., None] = dispatcher.compile((_ADDRESS,) * (2 + ARRAY_COUNT))
    dispatchers.append(dispatcher)
    return kernel


dispatchers: list[Any] = []  # they own the kernels' code
