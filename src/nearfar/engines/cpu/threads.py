"""Runs a kernel on several threads.

Threads claim a kernel's tasks from a shared counter, so the result does not depend on who turns up,
and the caller, who works too, waits for no thread that has not started.

After each of its operations PyTorch's OpenMP threads spin for milliseconds, and would take the
cores from any other pool. Where they can be had they therefore run our kernels as well. Numba's
own thread layers will not do: they abort under concurrent callers or after `fork`.
"""

import ctypes
import os
import sys
import threading
from collections.abc import Callable
from functools import cache
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import numpy as np
from numba import config

# A team is an int64 array. Busy counters have a cache line each, and a kernel's own come last.
# WAITER is the thread that must see every task done before it returns, where no launcher sees to that.
LAUNCHER, SIZE, WAITER, NEXT_MEMBER, NEXT_TASK, TASKS_DONE, COUNTERS = 0, 1, 2, 3, 8, 16, 24

# The least work, in cycles, that repays one more thread: a spinning one, or one that must be woken.
_CYCLES_PER_OPENMP_THREAD = 15_000
_CYCLES_PER_POOL_THREAD = 150_000
LEAST_SHARED_CYCLES = 2 * _CYCLES_PER_OPENMP_THREAD

_FORKED_WITHOUT_EXEC = 0x40  # among the flags of a Linux process


@cache
def _openmp_launcher() -> int:
    """The address of `GOMP_parallel` in PyTorch's runtime, or 0. It would hang in a forked child."""
    if sys.platform != "linux":
        return 0
    flags = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[6])
    launcher = getattr(ctypes.CDLL(None), "GOMP_parallel", None)
    if launcher is None or flags & _FORKED_WITHOUT_EXEC:
        return 0
    return ctypes.cast(launcher, ctypes.c_void_p).value or 0


@cache
def _limit_from_environment() -> int:
    first = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return int(first) if first.isdigit() and int(first) > 0 else int(config.NUMBA_NUM_THREADS)


def team_size(cycles: float) -> int:
    """How many threads a job of this cost should use, within the user's limit."""
    if cycles < LEAST_SHARED_CYCLES:
        return 1
    torch = sys.modules.get("torch")
    if torch is None:
        return max(1, min(_limit_from_environment(), int(cycles // _CYCLES_PER_POOL_THREAD)))
    each = _CYCLES_PER_OPENMP_THREAD if _openmp_launcher() else _CYCLES_PER_POOL_THREAD
    return max(1, min(int(torch.get_num_threads()), int(cycles // each)))


class _Pool:
    """Daemon threads that make the calls put to them. Nobody waits for a result, so there are no futures."""

    def __init__(self) -> None:
        self.calls: SimpleQueue[tuple[Any, ...]] = SimpleQueue()
        self.size = 0

    def _serve(self) -> None:
        while True:
            call = self.calls.get()
            call[0](*call[1:])
            del call  # an idle thread must not keep the arrays alive

    def offer(self, helpers: int, call: tuple[Any, ...]) -> None:
        while self.size < helpers:
            self.size += 1
            threading.Thread(target=self._serve, name="nearfar", daemon=True).start()
        for _ in range(helpers):
            self.calls.put(call)


_pool = cache(_Pool)


def _forget_threads() -> None:
    _pool.cache_clear()
    _openmp_launcher.cache_clear()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_forget_threads)


def run(kernel: Callable[..., None], size: int, counters: int, *arguments: Any) -> Any:
    """Call `kernel(team, *arguments)` on `size` threads. Returns the kernel's counters, which start at 0."""
    team = np.zeros(COUNTERS + counters, np.int64)
    team[SIZE] = size
    if size > 1:
        if "torch" in sys.modules and _openmp_launcher():
            team[LAUNCHER] = _openmp_launcher()
        else:
            team[WAITER] = threading.get_ident()
            _pool().offer(size - 1, (kernel, team, *arguments))
    kernel(team, *arguments)
    return team[COUNTERS:]
