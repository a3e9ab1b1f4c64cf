"""Runs a kernel on several threads.

Threads claim a kernel's tasks from a shared counter, so the result does not depend on who turns up,
and the caller, who works too, waits for no thread that has not started.

After each of its operations PyTorch's OpenMP threads spin for milliseconds, and would take the
cores from any other pool. Where they can be had they therefore run our kernels as well. Numba's
own thread layers will not do: they abort under concurrent callers or after `fork`.
"""

import ctypes
import operator
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import cache
from itertools import starmap
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import numpy as np
from numba import config

from nearfar.engines.choice import chosen

# A team is an int64 array. Busy counters have a cache line each, and a kernel's own come last.
# HELPING counts the threads other than the CALLER that are in the kernel. A kernel that runs inside another
# has the address of that one's team as OUTER.
FIELDS = 0, 1, 2, 3, 4, 8, 16
LAUNCHER, SIZE, CALLER, OUTER, NEXT_MEMBER, NEXT_TASK, HELPING = FIELDS
COUNTERS = 24

# The least work, in cycles, that repays one more thread: a spinning one, or one that must be woken.
_CYCLES_PER_OPENMP_THREAD = 15_000
_CYCLES_PER_POOL_THREAD = 150_000
LEAST_SHARED_CYCLES = 2 * _CYCLES_PER_OPENMP_THREAD

_FORKED_WITHOUT_EXEC = 0x40  # among the flags of a Linux process
_IMPORTING_PROCESS = os.getpid()
# What Linux gives a main thread. A program may have asked for far less for the others.
_STACK_BYTES = 8 << 20


def _was_forked() -> bool:
    """Before this module was imported, too."""
    try:
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
    except OSError:
        return True
    return os.getpid() != _IMPORTING_PROCESS or bool(flags & _FORKED_WITHOUT_EXEC)


@cache
def _openmp_launcher() -> int:
    """The address of `GOMP_parallel` in PyTorch's runtime, or 0. It would hang in a forked child."""
    if sys.platform != "linux" or _was_forked():
        return 0
    launcher = getattr(ctypes.CDLL(None), "GOMP_parallel", None)
    return 0 if launcher is None else ctypes.cast(launcher, ctypes.c_void_p).value or 0


def _torch_limit() -> Callable[[], int] | None:
    """None until PyTorch has been imported, which another thread may be in the middle of."""
    return getattr(sys.modules.get("torch"), "get_num_threads", None)


@cache
def _limit_from_environment() -> int:
    first = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return int(first) if first.isdigit() and int(first) > 0 else int(config.NUMBA_NUM_THREADS)


def team_size(cycles: float) -> int:
    """How many threads a job of this cost should use, within the user's limit."""
    if cycles < LEAST_SHARED_CYCLES or chosen.is_alone:
        return 1
    torch_limit = _torch_limit()
    if torch_limit is None:
        return max(1, min(_limit_from_environment(), int(cycles // _CYCLES_PER_POOL_THREAD)))
    each = _CYCLES_PER_OPENMP_THREAD if _openmp_launcher() else _CYCLES_PER_POOL_THREAD
    return max(1, min(torch_limit(), int(cycles // each)))


def _has_started(thread: threading.Thread) -> bool:
    """It cannot at the process's limit on threads or memory, or while Python shuts down."""
    try:
        thread.start()
    except RuntimeError:
        return False
    return True


_starting_lock = cache(threading.RLock)  # a signal handler may call in


def apart(action: Callable[[], None]) -> None:
    """Wait for `action` on a thread with a deep stack. Ctrl-C ends the wait, and leaves the action to finish."""
    outcome: Future[None] = Future()

    def act() -> None:
        try:
            action()
            outcome.set_result(None)
        except BaseException as error:
            outcome.set_exception(error)

    with _starting_lock():
        users_size = threading.stack_size(_STACK_BYTES)
        try:
            # No daemon, since exiting in the middle of LLVM can crash.
            has_started = _has_started(threading.Thread(target=act, name="nearfar compiler", daemon=False))
        finally:
            threading.stack_size(users_size)
    return outcome.result() if has_started else action()


class _Pool:
    """Daemon threads that make the calls put to them. A caller empties its call once it needs no more help."""

    def __init__(self) -> None:
        self.calls: SimpleQueue[list[Any]] = SimpleQueue()
        self.size = 0

    def _serve(self) -> None:
        while True:
            if call := self.calls.get().copy():
                operator.call(*call)
            del call  # an idle thread must not keep the arrays alive

    def _grow(self, size: int) -> None:
        with _starting_lock():
            while self.size < size and _has_started(threading.Thread(target=self._serve, name="nearfar", daemon=True)):
                self.size += 1

    def run(self, helpers: int, call: list[Any]) -> None:
        if self.size < helpers:
            self._grow(helpers)
        try:
            # No Python runs between these steps, so Ctrl-C cannot leave helpers at work without their caller.
            list(starmap(operator.call, [*[(self.calls.put, call)] * min(helpers, self.size), call]))
        finally:
            call.clear()


_pool = cache(_Pool)


def _forget_threads() -> None:
    _pool.cache_clear()
    _starting_lock.cache_clear()
    _openmp_launcher.cache_clear()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_forget_threads)


def run(kernel: Callable[..., None], size: int, counters: int, *arguments: Any) -> Any:
    """Call `kernel(team, *arguments)` on `size` threads. Returns the kernel's counters, which start at 0."""
    team = np.zeros(COUNTERS + counters, np.int64)
    team[SIZE] = size
    if size > 1:
        team[CALLER] = threading.get_ident()
        team[LAUNCHER] = launcher = _openmp_launcher() if _torch_limit() else 0
        if not launcher:
            _pool().run(size - 1, [kernel, team, *arguments])
            return team[COUNTERS:]
    kernel(team, *arguments)
    return team[COUNTERS:]
