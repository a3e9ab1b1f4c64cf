"""PyTorch tensors.

A call takes the cheapest of three routes that is right for it:

- ordinary eager tensors go straight to an engine (`eager`, `kernels`);
- under a transform, a dispatch mode or a compiler, it is an operator of the library (`library`)
  inside autograd functions that have a rule for everything (`derivatives`, `batching`);
- an exported graph gets the portable engine's own operations, so it runs without nearfar.
"""

from functools import partial
from typing import Any

import torch
from torch.masked import MaskedTensor

from nearfar.engines.choice import chosen
from nearfar.engines.job import Array, Job, Needs, Shape
from nearfar.engines.portable import torch_arrays
from nearfar.frameworks.replay import REPLAYERS, noted
from nearfar.frameworks.torch import eager, replayer
from nearfar.frameworks.torch.derivatives import wants_gradient
from nearfar.frameworks.torch.kernels import check_devices
from nearfar.frameworks.torch.kernels import type_name as type_name
from nearfar.frameworks.torch.private import is_ordinary
from nearfar.frameworks.torch.search import adopt_lengths as adopt_lengths
from nearfar.frameworks.torch.search import is_concrete as is_concrete
from nearfar.frameworks.torch.search import knn as knn
from nearfar.frameworks.torch.search import lasting as lasting
from nearfar.frameworks.torch.search import may_be_mapped as may_be_mapped
from nearfar.frameworks.torch.search import owned as owned
from nearfar.frameworks.torch.search import prepare as prepare
from nearfar.frameworks.torch.search import radius as radius
from nearfar.frameworks.torch.search import with_derivatives as with_derivatives

NAME = "PyTorch"
TAKES_NUMPY = False
xp = torch
as_one: Any = partial
sealed: Any = None
arrays: Any = torch_arrays

REPLAYERS[torch.Tensor] = REPLAYERS[torch.nn.Parameter] = replayer


def adopt(value: Any, name: str) -> Array:
    if value.layout is not torch.strided or value.is_nested:
        raise TypeError(f"{name} must be a dense tensor, got a sparse or nested one of layout {value.layout}")
    if isinstance(value, MaskedTensor):
        raise TypeError(f"{name} must be a plain tensor, got a masked one: fill or drop its masked entries")
    return value


def promoted(x: Array, y: Array) -> tuple[Array, Array]:
    return x, y


def device(x: Array) -> Any:
    return x.device


def may_have_gradient(x: Array) -> bool:
    return bool(x.requires_grad)


def widest_float(x: Array) -> str:
    return "float32" if x.is_mps else "float64"


def named_type(type_name: str) -> Any:
    return getattr(torch, type_name)


def is_complex(x: Array) -> bool:
    return bool(x.dtype.is_complex)


def known_values(x: Array, waits: bool = True) -> Array | None:
    is_known = not wants_gradient(x, None) and is_ordinary(x, None) and (x.is_cpu or (waits and not x.is_meta))
    return x.detach().cpu().double().numpy() if is_known else None


def run(job: Job, *inputs: Array | None) -> Array:
    return noted(job, inputs, eager.forward(job, chosen.name, inputs, False)[0])


def run_keeping(job: Job, x: Array, y: Array | None) -> tuple[Array, Array | None]:
    return eager.forward(job, chosen.name, (x, y), True)


def backward(
    job: Job, x: Array, y: Array | None, residual: Array | None, grad: Array, needs: Needs
) -> tuple[Array | None, Array | None]:
    check_devices(x, grad, "grad")
    dx, dy = eager.backward(job, chosen.name, (x, y), residual, astype(grad, job.working_type), needs)
    return dx, dy


def astype(x: Array, type_name: str) -> Array:
    dtype = getattr(torch, type_name)
    return x if x.dtype is dtype else x.to(dtype)


def scalar(value: Any, type_name: str, like: Array) -> Array:
    dtype = getattr(torch, type_name)
    if not isinstance(value, torch.Tensor):
        return torch.full((), value, dtype=dtype, device=like.device)
    # As in PyTorch's own arithmetic, one on the CPU goes with tensors on any device.
    return value.to(like.device, dtype, non_blocking=like.is_cuda) if value.is_cpu else astype(value, type_name)


def reshaped(x: Array, shape: Shape) -> Array:
    return x.reshape(shape)


def permute(x: Array, order: tuple[int, ...]) -> Array:
    return x.permute(order)


def contiguous(x: Array) -> Array:
    return x.contiguous()


def take(x: Array, rows: Array) -> Array:
    return x.index_select(0, rows)


def real_pairs(x: Array) -> Array:
    return torch.view_as_real(x.resolve_conj())
