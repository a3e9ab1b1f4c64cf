"""How the threads in a kernel wait for each other, and how Ctrl-C stops them.

Python runs signal handlers only on the main thread, between its own instructions. A kernel
therefore counts its work at *checkpoints*, and every so often *looks up*. If the main thread is the
caller, it then runs any pending handlers. One that raises stops the team: no more tasks are handed
out, each thread leaves its own when it next looks up, and the caller raises once all have left.
"""

import ctypes
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import binding, ir

from nearfar.engines.cpu import host, threads
from nearfar.engines.cpu.flow import Variable, either, repeat_while, when
from nearfar.engines.cpu.memory import BYTE_POINTER, Pointer, large_buffers_in, on_stack, pointer_at
from nearfar.engines.cpu.registers import INDEX, Operand, Register, builder, call, subroutine, where

# About 100 us. A longer wait may be for a thread that has lost its core; yielding sooner could lose ours.
_CHECKS_BEFORE_YIELDING = 200_000
# Coordinates of pairs between two looks: from 0.1 ms in the fastest tile to 0.1 s in the slowest.
_WORK_BETWEEN_LOOKS = 1 << 22
# What reaching a checkpoint counts for by itself, and what yielding does.
_LEAST_WORK, _YIELDING_WORK = 64, 1 << 12
# Handlers run once in 2^27 ns, or 0.13 s, since taking the GIL from a busy thread takes 5 ms.
_TICK_BITS = 27
# Set in the next task's number, this bit stops the team.
_STOPPED = 1 << 62

# A thread's *watch*: its outermost team, the work until it next looks up, and when it last did.
_TEAM, _WORK_LEFT, _TICK, _WATCH_LENGTH = range(4)
_WORK_FUNCTION = "work"
_INT = ir.IntType(32)

_main_thread = ctypes.c_int64(threading.main_thread().ident or 0)
binding.add_symbol("nearfar_main_thread", ctypes.addressof(_main_thread))
if sys.platform != "win32":
    os.register_at_fork(after_in_child=lambda: setattr(_main_thread, "value", threading.get_ident()))


def _this_thread() -> Register:
    return Register(call("PyThread_get_thread_ident", INDEX))


def _is_caller(team: Pointer) -> Register:
    caller: Register = (team[threads.SIZE] <= 1) | (team[threads.CALLER] == _this_thread())
    return caller


def _is_stopped(team: Pointer) -> Register:
    stopped: Register = (team + threads.NEXT_TASK).acquire() >= _STOPPED
    return stopped


def _stop(team: Pointer) -> None:
    counter = builder().bitcast((team + threads.NEXT_TASK).address, INDEX.as_pointer())
    builder().atomic_rmw("or", counter, INDEX(_STOPPED), "acq_rel")


def leave_if_stopped(team: Pointer) -> None:
    with when(_is_stopped(team), likely=False):
        builder().ret_void()


@contextmanager
def _holding_the_gil() -> Iterator[None]:
    state = call("PyGILState_Ensure", _INT)
    yield
    call("PyGILState_Release", ir.VoidType(), state)


def _tick() -> Register:
    now = on_stack("int64", 2)
    call("_timespec64_get" if sys.platform == "win32" else "timespec_get", _INT, now.address, _INT(1))
    tick: Register = (now[0] * 10**9 + (now + 1).holding("int32")[0].cast("zext", INDEX)) >> _TICK_BITS
    return tick


def _look_up(address: Any) -> None:
    watch, main_thread = Pointer(address), ir.GlobalVariable(builder().module, ir.IntType(8), "nearfar_main_thread")
    team, watch[_WORK_LEFT] = pointer_at(watch[_TEAM]), _WORK_BETWEEN_LOOKS
    with when((Pointer(main_thread)[0] == _this_thread()) & ~_is_stopped(team)):
        last, watch[_TICK] = watch[_TICK], _tick()
        with when((last != 0) & (last != watch[_TICK])), _holding_the_gil():
            has_raised = Register(call("PyErr_CheckSignals", _INT)) != 0
            with when(has_raised):
                _stop(team)


def _count(watch: Pointer, work: Operand, leaves: bool) -> None:
    watch[_WORK_LEFT] -= work + _LEAST_WORK
    with when(watch[_WORK_LEFT] < 0, likely=False):
        look_up = subroutine("look_up", _look_up, watch.address)
        look_up.attributes.add("cold")
        builder().call(look_up, [watch.address])
        if leaves:
            leave_if_stopped(pointer_at(watch[_TEAM]))


def checkpoint(work: Operand = 0) -> None:
    """Count about this many coordinates of pairs, and abandon the kernel here if the team has been stopped.

    Claiming a task, waiting and `State.read` do so. Any other loop that may run for a tenth of a
    second needs one. A subroutine cannot abandon its kernel, so its work must be short.
    """
    if builder().function.name == _WORK_FUNCTION:
        _count(Pointer(builder().function.args[-1]), work, leaves=True)


def _wait(counter: Pointer, count: Operand, pause: Callable[[int], None]) -> None:
    checks = Variable(0)
    for _ in repeat_while(lambda: counter.acquire() != count):
        checks.value += 1
        with when(checks.value > _CHECKS_BEFORE_YIELDING):
            call("SwitchToThread" if sys.platform == "win32" else "sched_yield", _INT)
            pause(_YIELDING_WORK)


def wait_for(counter: Pointer, count: Operand) -> None:
    """Until running tasks have brought the counter to `count`."""
    _wait(counter, count, checkpoint)


def take_part(frame: Pointer, write: Callable[[Pointer], None]) -> None:
    """One thread's part in a call. `write` emits its work from the frame, which starts with the team's address."""

    def write_work(heap: Any, frame: Any, _: Any) -> None:
        with large_buffers_in(heap) as sizes:
            write(Pointer(frame))
        heap_sizes.extend(sizes)

    team, heap_sizes = pointer_at(frame[0]), [host.CACHE_LINE]
    watch, is_helper = on_stack("int64", _WATCH_LENGTH), ~_is_caller(team)
    watch[_TEAM] = where(team[threads.OUTER] == 0, team.as_integer(), team[threads.OUTER])
    watch[_WORK_LEFT], watch[_TICK] = _WORK_BETWEEN_LOOKS, 0
    work = subroutine(_WORK_FUNCTION, write_work, frame.address, frame.address, watch.address)
    with when(is_helper):
        (team + threads.HELPING).fetch_add(1)
    heap = Pointer(call("malloc", BYTE_POINTER, INDEX(sum(heap_sizes))))
    with either(heap.as_integer() != 0) as (allocated, refused):
        with allocated:
            builder().call(work, [heap.aligned().address, frame.address, watch.address])
            call("free", ir.VoidType(), heap.address)
        with refused, when(~is_helper):  # a team can do without a helper
            _stop(pointer_at(watch[_TEAM]))
    with either(is_helper) as (helper, caller):
        with helper:
            (team + threads.HELPING).fetch_add(-1)
        with caller:  # every task has been claimed, so a helper that comes later will touch nothing
            _wait(team + threads.HELPING, 0, lambda work: _count(watch, work, leaves=False))


@contextmanager
def raising(team: Pointer) -> Iterator[None]:
    """A block that the caller of a stopped team enters with an exception set: a handler's, or else for lack of heap."""
    with when(_is_stopped(team) & _is_caller(team), likely=False):
        with _holding_the_gil(), when(Pointer(call("PyErr_Occurred", BYTE_POINTER)).as_integer() == 0):
            call("PyErr_NoMemory", BYTE_POINTER)
        yield
