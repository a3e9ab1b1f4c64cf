"""PyTorch tensors.

A call takes the cheapest of three routes that is right for it:

- ordinary eager tensors go straight to an engine (`eager`, `kernels`);
- under a transform, a dispatch mode or a compiler, it is an operator of the library (`library`)
  inside autograd functions that have a rule for everything (`derivatives`, `batching`);
- an exported graph gets the portable engine's own operations, so it runs without nearfar.
"""

from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from nearfar.engines.choice import chosen
from nearfar.engines.job import Array, Job, Needs
from nearfar.frameworks.torch import eager
from nearfar.frameworks.torch.kernels import check_devices
from nearfar.frameworks.torch.kernels import type_name as type_name

NAME = "PyTorch"
xp = torch


def adopt(value: Any, name: str) -> Array:
    if value.layout is not torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got layout {value.layout}")
    return value


def widest_float(x: Array) -> str:
    return "float32" if x.is_mps else "float64"


def is_complex(x: Array) -> bool:
    return bool(x.dtype.is_complex)


def _compiled() -> Any:
    # It imports the compiler, which takes seconds.
    from nearfar.frameworks.torch import compiled

    return compiled


def run(job: Job, x: Array, y: Array | None) -> Array:
    return (_compiled() if is_dynamo_compiling() else eager).forward(job, chosen.name, x, y, False)[0]


def run_keeping(job: Job, x: Array, y: Array | None) -> tuple[Array, Array | None]:
    out, residual = (_compiled() if is_dynamo_compiling() else eager).forward(job, chosen.name, x, y, True)
    return out, residual


def backward(
    job: Job, x: Array, y: Array | None, residual: Array | None, grad: Array, needs: Needs
) -> tuple[Array | None, Array | None]:
    check_devices(x, grad, "grad")
    route = _compiled() if is_dynamo_compiling() else eager
    dx, dy = route.backward(job, chosen.name, x, y, residual, astype(grad, job.working_type), needs)
    return dx, dy


def astype(x: Array, type_name: str) -> Array:
    return x.to(getattr(torch, type_name))


def permute(x: Array, order: tuple[int, ...]) -> Array:
    return x.permute(order)


def contiguous(x: Array) -> Array:
    return x.contiguous()


def real_pairs(x: Array) -> Array:
    return torch.view_as_real(x.resolve_conj())
