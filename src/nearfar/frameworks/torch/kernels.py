"""The engine for a device, as a `Pattern` that takes and returns tensors."""

import importlib
import importlib.util
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any, cast

import numpy as np
import torch
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from nearfar.engines.job import Array, Job, Needs, Pattern
from nearfar.frameworks.caching import REMEMBERED_CALLS

# The gradient of a sum is one number, broadcast. Up to this size, copying it costs less than four array views.
_LARGEST_COPIED_GRAD = 4096


def type_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


class _Lent:
    """Lends a tensor's memory to NumPy. `Tensor.numpy` would forbid resizing the tensor ever after."""

    __slots__ = ("tensor",)
    tensor: torch.Tensor

    def __dlpack__(self, **options: Any) -> Any:
        return to_dlpack(self.tensor)


def as_array(tensor: torch.Tensor | None) -> Array:
    """NumPy has no bfloat16, so the job's type names say what the bits mean."""
    if tensor is None:
        return None
    lent: Any = _Lent()
    lent.tensor = tensor.view(torch.uint16) if tensor.dtype is torch.bfloat16 else tensor
    return np.from_dlpack(lent)


def _as_tensor(array: Array, type_name: str | None) -> Any:
    if array is None:
        return None
    tensor = torch.from_numpy(array)
    return tensor.view(torch.bfloat16) if type_name == "bfloat16" else tensor


class OnArrays:
    """A pattern of the CPU engine, which reads and makes NumPy arrays, for tensors.

    Where the pattern takes addresses, contiguous tensors go that way: on small input, viewing them
    as arrays takes longer than the kernel.
    """

    def __init__(self, pattern: Pattern) -> None:
        self.pattern = pattern
        self.launch_for = lru_cache(REMEMBERED_CALLS)(getattr(pattern, "by_address", lambda job: None))

    def forward(self, job: Job, x: Array, y: Array | None, keep: bool) -> tuple[Array, Array | None]:
        if x.is_contiguous() and (y is None or y.is_contiguous()) and (launch := self.launch_for(job)):
            out, residual = launch.forward(x.data_ptr(), None if y is None else y.data_ptr(), keep)
        else:
            out, residual = self.pattern.forward(job, as_array(x), as_array(y), keep)
        result = torch.from_numpy(out)
        return result, None if residual is None else result if residual is out else torch.from_numpy(residual)

    def backward(
        self, job: Job, x: Array, y: Array | None, residual: Array | None, grad: Array, needs: Needs
    ) -> tuple[Array | None, Array | None]:
        if not grad.is_contiguous() and grad.numel() <= _LARGEST_COPIED_GRAD:
            grad = grad.contiguous()
        is_contiguous = x.is_contiguous() and (y is None or y.is_contiguous()) and grad.is_contiguous()
        if is_contiguous and (residual is None or residual.is_contiguous()) and (launch := self.launch_for(job)):
            second, kept = None if y is None else y.data_ptr(), None if residual is None else residual.data_ptr()
            dx, dy = launch.backward(x.data_ptr(), second, kept, grad.data_ptr(), needs)
        else:
            dx, dy = self.pattern.backward(job, as_array(x), as_array(y), as_array(residual), as_array(grad), needs)
        return _as_tensor(dx, job.x_type), _as_tensor(dy, job.y_type)


@cache
def layered(kernel: Pattern, layer: Callable[[Pattern], Pattern]) -> Pattern:
    """A pattern made of calls to the kernel's engine, on that engine's own arrays."""
    return OnArrays(layer(kernel.pattern)) if isinstance(kernel, OnArrays) else layer(kernel)


@cache
def pattern_module(engine: str | None, pattern: str, device: str) -> Pattern:
    has_triton = device == "cuda" and importlib.util.find_spec("triton") is not None
    tuned = "cpu" if device == "cpu" else "gpu" if has_triton else "portable"
    if engine not in (None, tuned, "portable"):
        expected = "CPU tensors" if engine == "cpu" else "CUDA tensors and Triton"
        raise ValueError(f"the {engine} engine needs {expected}, got tensors on {device}")
    module = cast(Pattern, importlib.import_module(f"nearfar.engines.{engine or tuned}.{pattern}"))
    return OnArrays(module) if (engine or tuned) == "cpu" else module


def check_devices(x: Array, other: Array | None, name: str = "y") -> None:
    if other is not None and x.device != other.device:
        raise ValueError(f"x and {name} must be on one device, got {x.device} and {other.device}")


def kernel_for(job: Job, engine: str | None, x: Array, y: Array | None) -> Pattern | None:
    """None for meta tensors, which have nothing to compute with."""
    if x.is_cpu and (y is None or y.is_cpu):
        return pattern_module(engine, job.pattern, "cpu")
    check_devices(x, y)
    return None if x.is_meta else pattern_module(engine, job.pattern, "cuda" if x.is_cuda else x.device.type)
