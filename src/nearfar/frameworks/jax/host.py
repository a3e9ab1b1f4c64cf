"""Runs the CPU engine inside a compiled program, on XLA's own buffers.

A callback runs on whichever thread XLA picks. It calls nothing of JAX's, and the engine's threads
wait for none of XLA's, so it cannot deadlock.
"""

import ctypes
import mmap
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nearfar.engines.job import Array
from nearfar.frameworks.jax import private

# These calls are too short to be worth letting go of the interpreter's lock.
_C = ctypes.PyDLL("ucrtbase" if sys.platform == "win32" else None)
_Modes = ctypes.c_int64 * 8  # room for any platform's `fenv_t`

_USUAL_MODES = _Modes()
_C.fegetenv(_USUAL_MODES)

# NumPy's own threshold for asking for huge pages.
_LEAST_HUGE_BYTES = 4 << 20


def is_tuned(engine: str | None, has_host: bool) -> bool:
    """Whether a call that is being lowered goes to the CPU engine."""
    if engine == "cpu" and not has_host:
        raise ValueError("the cpu engine needs JAX arrays on a CPU, in a program that is not exported")
    return has_host and engine != "portable"


def as_array(buffer: Any) -> Array:
    """A view. The engine takes the bits of bfloat16 as integers."""
    array = buffer.__array__()  # `np.asarray` would first try three other protocols
    return array.view(np.uint16) if array.dtype.kind == "V" else array


def _ask_for_huge_pages(array: Array) -> None:
    """Without them, filling a fresh result takes most of its time in page faults."""
    if sys.platform == "linux":
        skipped = -array.ctypes.data % mmap.PAGESIZE
        start, length = ctypes.c_void_p(array.ctypes.data + skipped), ctypes.c_size_t(array.nbytes - skipped)
        _C.madvise(start, length, mmap.MADV_HUGEPAGE)


def on_host(function: Callable[..., Sequence[Array]], forms: private.Forms, operands: Sequence[Array]) -> list[Array]:
    """The results of `function(into, *operands)` on NumPy arrays. Any that it does not write `into` is copied."""

    def callback(results: Sequence[Any], given: Sequence[Any]) -> None:
        # XLA flushes subnormals to zero. The engine's threads do not, and bits must not depend on who takes a task.
        modes = _Modes()
        _C.fegetenv(modes)
        _C.fesetenv(_USUAL_MODES)
        try:
            into = [*map(as_array, results)]
            for array in into:
                if array.nbytes >= _LEAST_HUGE_BYTES:
                    _ask_for_huge_pages(array)
            for array, result in zip(into, function(into, *map(as_array, given)), strict=True):
                array[...] = result  # NumPy skips a copy onto itself
        finally:
            _C.fesetenv(modes)

    return private.with_buffers(callback, forms, operands)
