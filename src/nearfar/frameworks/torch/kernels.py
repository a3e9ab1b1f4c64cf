"""The engine for a device, as a `Pattern` that takes and returns tensors."""

import importlib
import importlib.util
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any, cast

import numpy as np
import torch
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from nearfar.engines.job import Array, Job, Pattern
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


def _addresses(tensors: Sequence[Array | None]) -> list[int | None] | None:
    """None unless every tensor is contiguous."""
    addresses = []
    for tensor in tensors:
        if tensor is not None and not tensor.is_contiguous():
            return None
        addresses.append(None if tensor is None else tensor.data_ptr())
    return addresses


class OnArrays:
    """A pattern of the CPU engine, which reads and makes NumPy arrays, for tensors.

    Where the pattern takes addresses, contiguous tensors go that way: on small input, viewing them
    as arrays takes longer than the kernel.
    """

    def __init__(self, pattern: Pattern) -> None:
        self.pattern: Any = pattern
        self.launch_for = lru_cache(REMEMBERED_CALLS)(getattr(pattern, "by_address", lambda job: None))

    def forward(self, job: Job, *arguments: Any) -> tuple[Array, Array | None]:
        inputs, keep = arguments[:-1], arguments[-1]
        if (addresses := _addresses(inputs)) and (launch := self.launch_for(job)):
            out, residual = launch.forward(*addresses, keep)
        else:
            out, residual = self.pattern.forward(job, *map(as_array, inputs), keep)
        result = torch.from_numpy(out)
        return result, None if residual is None else result if residual is out else torch.from_numpy(residual)

    def backward(self, job: Job, *arguments: Any) -> Any:
        *tensors, grad, needs = arguments
        tensors.append(grad if grad.is_contiguous() or grad.numel() > _LARGEST_COPIED_GRAD else grad.contiguous())
        if (addresses := _addresses(tensors)) and (launch := self.launch_for(job)):
            found = launch.backward(*addresses, needs)
        else:
            found = self.pattern.backward(job, *map(as_array, tensors), needs)
        return tuple(map(_as_tensor, found, (job.x_type, job.y_type, None, None)))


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


def check_inputs(inputs: Sequence[Array | None]) -> None:
    for other, name in zip(inputs[1:], ("y", "scale", "bias"), strict=False):
        check_devices(inputs[0], other, name)


def kernel_for(job: Job, engine: str | None, x: Array, *others: Array | None) -> Any:
    """The `Pattern`; None for meta tensors, which have nothing to compute with."""
    is_on_cpu = x.is_cpu
    for other in others:
        is_on_cpu = is_on_cpu and (other is None or other.is_cpu)
    if is_on_cpu:
        return pattern_module(engine, job.pattern, "cpu")
    check_inputs((x, *others))
    return None if x.is_meta else pattern_module(engine, job.pattern, "cuda" if x.is_cuda else x.device.type)
