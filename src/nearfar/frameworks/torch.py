"""PyTorch tensors."""

import importlib
from functools import cache
from typing import Any, cast

import torch

from nearfar.engines.choice import chosen
from nearfar.engines.job import Array, Job, Pattern

NAME = "PyTorch"


def adopt(value: Any, name: str) -> Array:
    if value.layout is not torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got layout {value.layout}")
    return value


def type_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def widest_float(x: Array) -> str:
    return "float32" if x.is_mps else "float64"


def _as_array(tensor: torch.Tensor | None) -> Array:
    """The tensor's memory. NumPy has no bfloat16, so the job's type names say what the bits mean."""
    if tensor is None:
        return None
    if tensor.dtype is torch.bfloat16:
        tensor = tensor.resolve_neg().view(torch.uint16)
    return tensor.numpy(force=True)


def _as_tensor(array: Array, like: torch.Tensor | None = None) -> Any:
    if array is None:
        return None
    tensor = torch.from_numpy(array)
    return tensor.view(torch.bfloat16) if like is not None and like.dtype is torch.bfloat16 else tensor


class _OnArrays:
    """A pattern of the CPU engine, which reads and makes NumPy arrays, for tensors."""

    def __init__(self, pattern: Pattern) -> None:
        self.pattern = pattern

    def forward(self, job: Job, x: Array, y: Array | None, keep: bool) -> tuple[Array, Array | None]:
        out, residual = self.pattern.forward(job, _as_array(x), _as_array(y), keep)
        result = torch.from_numpy(out)
        return result, result if residual is out else _as_tensor(residual)

    def backward(
        self, job: Job, x: Array, y: Array | None, residual: Array | None, grad: Array, needs: tuple[bool, bool]
    ) -> tuple[Array | None, Array | None]:
        dx, dy = self.pattern.backward(job, _as_array(x), _as_array(y), _as_array(residual), _as_array(grad), needs)
        return _as_tensor(dx, x), _as_tensor(dy, y)


@cache
def _pattern_module(engine: str | None, pattern: str, device: str) -> Pattern:
    tuned = {"cpu": "cpu", "cuda": "gpu"}.get(device, "portable")
    if engine not in (None, tuned, "portable"):
        raise ValueError(f"the {engine} engine cannot run on tensors on device {device}")
    module = cast(Pattern, importlib.import_module(f"nearfar.engines.{engine or tuned}.{pattern}"))
    return _OnArrays(module) if (engine or tuned) == "cpu" else module


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, pattern: Pattern, job: Job, x: Array, y: Array | None) -> Array:
        out, residual = pattern.forward(job, x, y, True)
        context.call = pattern, job
        context.save_for_backward(x, y, residual)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, grad: Array) -> tuple[Array | None, ...]:
        pattern, job = context.call
        return None, None, *pattern.backward(job, *context.saved_tensors, grad, context.needs_input_grad[2:])


def run(job: Job, x: Array, y: Array | None) -> Array:
    if y is not None and x.device != y.device:
        raise ValueError(f"x and y must be on one device, got {x.device} and {y.device}")
    pattern = _pattern_module(chosen.get(), job.pattern, x.device.type)
    if torch.is_grad_enabled() and (x.requires_grad or (y is not None and y.requires_grad)):
        return _Differentiable.apply(pattern, job, x, y)
    return pattern.forward(job, x, y, False)[0]


def astype(x: Array, type_name: str) -> Array:
    return x.to(getattr(torch, type_name))


def permute(x: Array, order: tuple[int, ...]) -> Array:
    return x.permute(order)


def contiguous(x: Array) -> Array:
    return x.contiguous()


def real_pairs(x: Array) -> Array:
    return torch.view_as_real(x.resolve_conj())
