"""NumPy arrays, and whatever converts to them."""

import importlib
import sys
from typing import Any, cast

import numpy as np

from nearfar.engines.choice import chosen
from nearfar.engines.cpu import all_pairs, paired
from nearfar.engines.job import Array, Job, Needs, Pattern
from nearfar.frameworks.caching import is_compiling

NAME = "NumPy"
xp = np

# Imported at once, so that the first call does not wait for Numba to load.
_CPU_PATTERNS: dict[str, Pattern] = {"paired": paired, "all_pairs": all_pairs}


def adopt(value: Any, name: str) -> Array:
    if type(value) is not np.ndarray:
        if isinstance(value, np.ma.MaskedArray):
            raise TypeError(f"{name} must be a plain array, got a masked one: fill or drop its masked entries")
        try:
            array = np.asarray(value)
        except ValueError as error:
            raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from error
        if array.dtype == object and array.ndim == 0:
            raise TypeError(f"{name} must be a dense array of numbers, got {type(value).__name__}")
        value = array
    return value if value.dtype.isnative else value.astype(value.dtype.newbyteorder())


def type_name(dtype: Any) -> str:
    return str(np.dtype(dtype).name)


def widest_float(x: Array) -> str:
    return "float64"


def is_complex(x: Array) -> bool:
    return bool(x.dtype.kind == "c")


def pattern_module(engine: str | None, pattern: str) -> Pattern:
    if engine is None or engine == "cpu":
        return _CPU_PATTERNS[pattern]
    if engine == "gpu":
        raise ValueError("the gpu engine needs CUDA tensors, got NumPy arrays")
    return cast(Pattern, importlib.import_module(f"nearfar.engines.portable.{pattern}"))


def run(job: Job, x: Array, y: Array | None) -> Array:
    if is_compiling():  # it takes up NumPy code too, and would go on to read the engine
        return sys.modules["torch"].compiler.disable(run)(job, x, y)
    return pattern_module(chosen.name, job.pattern).forward(job, x, y, False)[0]


def run_keeping(job: Job, x: Array, y: Array | None) -> tuple[Array, Array | None]:
    return pattern_module(chosen.name, job.pattern).forward(job, x, y, True)


def backward(
    job: Job, x: Array, y: Array | None, residual: Array | None, grad: Array, needs: Needs
) -> tuple[Array | None, Array | None]:
    if residual is None and job.residual_shape is not None:
        residual = run_keeping(job, x, y)[1]
    return pattern_module(chosen.name, job.pattern).backward(job, x, y, residual, astype(grad, job.working_type), needs)


def astype(x: Array, type_name: str) -> Array:
    return x.astype(type_name, copy=False)


def permute(x: Array, order: tuple[int, ...]) -> Array:
    return x.transpose(order)


def contiguous(x: Array) -> Array:
    return np.asarray(x, order="C")


def real_pairs(x: Array) -> Array:
    return x[..., None].view(x.real.dtype)
