"""`Arrays` for PyTorch, in operations that MPS and ONNX both have."""

import math
from contextlib import nullcontext
from functools import partial

import torch

from nearfar.engines.job import Array, Shape

# On a CPU a few temporaries stay in cache. An accelerator needs more work to hide each launch,
# and a dozen temporaries of 16 MiB are still little of its memory.
_CPU_TILE_SIZE = 2**18
_ACCELERATOR_TILE_SIZE = 2**22

abs = torch.abs
divide = torch.div
permute = torch.permute
narrow = torch.narrow
concatenate = torch.cat
sum = partial(torch.sum, keepdim=True)
largest = partial(torch.amax, keepdim=True)
smallest = partial(torch.amin, keepdim=True)
quiet = nullcontext


def full(like: Array, shape: Shape, fill: float) -> Array:
    return torch.full(shape, fill, dtype=like.dtype, device=like.device)


def constant(like: Array, single: float, double: float) -> Array:
    return full(like, (), double if like.dtype is torch.float64 else single)


def _tensor(value: Array, like: Array) -> Array:
    return full(like, (), value) if isinstance(value, float) else value


def where(condition: Array, chosen: Array, otherwise: Array) -> Array:
    if isinstance(condition, bool):  # it depends on the metric's parameters alone
        return _tensor(chosen, otherwise) if condition else _tensor(otherwise, chosen)
    return torch.where(condition, _tensor(chosen, otherwise), _tensor(otherwise, chosen))


def maximum(first: Array, second: Array) -> Array:
    return torch.maximum(first, _tensor(second, first))


def minimum(first: Array, second: Array) -> Array:
    return torch.minimum(first, _tensor(second, first))


def sign(value: Array) -> Array:
    return torch.where(value != value, value, torch.sign(value))


def sqrt(value: Array) -> Array:
    is_zero = value == 0.0
    return where(is_zero, 0.0, torch.sqrt(where(is_zero, 1.0, value)))


def power(base: Array, exponent: float) -> Array:
    is_zero = base == 0.0
    return where(is_zero, 0.0 if exponent > 0 else math.inf, torch.pow(where(is_zero, 1.0, base), exponent))


def tile_size(like: Array) -> int:
    return _CPU_TILE_SIZE if like.is_cpu else _ACCELERATOR_TILE_SIZE


def cast(values: Array, type_name: str) -> Array:
    return values.to(getattr(torch, type_name))


def detach(values: Array) -> Array:
    return values.detach()


def arange(like: Array, count: int) -> Array:
    return torch.arange(count, device=like.device)


def broadcast(values: Array, shape: Shape) -> Array:
    return values.expand(shape)


def contiguous(values: Array) -> Array:
    return values.contiguous()


def take(values: Array, indices: Array) -> Array:
    return values.index_select(-1, indices)
