"""`Arrays` for PyTorch, in operations that MPS and ONNX both have."""

import math
from contextlib import nullcontext

import torch
from torch.compiler import is_exporting

from nearfar.engines.job import Array, Shape

# On a CPU a few temporaries stay in cache. An accelerator needs more work to hide each launch,
# and a dozen temporaries of 16 MiB are still little of its memory.
_CPU_TILE_SIZE = 2**18
_ACCELERATOR_TILE_SIZE = 2**22

# ONNX Runtime adds term by term, so an exported sum of unknown length goes in nested blocks.
# Up to 2^25 terms, none then passes through more than 160 roundings, which is within 1e-5.
_EXPORTED_BLOCK, _EXPORTED_LEVELS = 32, 4

abs = torch.abs
exp = torch.exp
log = torch.log
divide = torch.div
log = torch.log
round = torch.round
permute = torch.permute
narrow = torch.narrow
concatenate = torch.cat
quiet = nullcontext


def full(like: Array, shape: Shape, fill: float) -> Array:
    return torch.full(shape, fill, dtype=like.dtype, device=like.device)


def constant(like: Array, single: float, double: float) -> Array:
    if like.dtype is not torch.float64:
        return full(like, (), single)
    # ONNX export rounds the value of `full` to float32. Elsewhere `tensor` would copy from the host.
    return torch.tensor(double, dtype=like.dtype, device=like.device) if is_exporting() else full(like, (), double)


def _tensor(value: Array, like: Array) -> Array:
    return constant(like, value, value) if isinstance(value, float) else value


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
    base = where(is_zero, 1.0, base)
    if base.is_cpu and not is_exporting():
        # The vector loop and its scalar tail round differently, so equal rows would not tie. A stride avoids the first.
        base = torch.stack([base, base], -1)[..., 0]
    return where(is_zero, 0.0 if exponent > 0 else math.inf, torch.pow(base, exponent))


def power_of_two(sizes: Array) -> Array:
    return torch.exp2(torch.floor(torch.log2(sizes)))  # ONNX has no frexp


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


def sum(values: Array, axis: int) -> Array:
    for _ in range(_EXPORTED_LEVELS if is_exporting() else 0):
        length = values.shape[axis]
        padded = torch.cat([values, full(values, (*values.shape[:axis], 1, *values.shape[axis + 1 :]), 0.0)], axis)
        # Gathering, and two blocks at least, leave the exporter no size to guard on, as reshaping would.
        starts = arange(values, length // _EXPORTED_BLOCK + 2) * _EXPORTED_BLOCK
        places = (starts[:, None] + arange(values, _EXPORTED_BLOCK)).clamp_max(length)
        values = padded[(*[slice(None)] * axis, places)].sum(axis + 1)
    return values.sum(axis, keepdim=True)


def _with_nan(extreme: Array, values: Array, axis: int) -> Array:
    """ONNX Runtime's extremes skip NaN."""
    return extreme + where(values != values, values, 0.0).sum(axis, keepdim=True) if is_exporting() else extreme


def largest(values: Array, axis: int) -> Array:
    return _with_nan(values.amax(axis, keepdim=True), values, axis)


def smallest(values: Array, axis: int) -> Array:
    return _with_nan(values.amin(axis, keepdim=True), values, axis)


def least(values: Array, count: int, carried: Array) -> tuple[Array, Array]:
    found, places = values.topk(count, largest=False)
    return found, carried.gather(-1, places)
