"""PyTorch's rules for arguments. Where nearfar raises `ValueError`, it raises `RuntimeError` or `IndexError`."""

import math
import numbers
from typing import Any

import torch
from torch import Tensor
from torch.masked import MaskedTensor

from nearfar.engines.job import Shape

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32, torch.float64)


def check_tensor(value: Any, name: str) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a Tensor, got {type(value).__name__}")
    if value.layout is not torch.strided or value.is_nested:
        raise NotImplementedError(f"{name} must be a dense tensor, got a nested or sparse one of layout {value.layout}")
    if isinstance(value, MaskedTensor):
        raise NotImplementedError(f"{name} must be a plain tensor, got a masked one")


def check_pair(x1: Tensor, x2: Tensor) -> None:
    check_tensor(x1, "x1")
    check_tensor(x2, "x2")
    if not (x1.is_cpu and x2.is_cpu) and x1.device != x2.device:
        raise RuntimeError(f"x1 and x2 must be on one device, got {x1.device} and {x2.device}")


def check_floating(dtype: torch.dtype, name: str) -> None:
    if dtype not in FLOATS:
        raise RuntimeError(f"{name} must have a real floating dtype of 16 bits or more, got {dtype}")


def real(value: Any, name: str) -> float:
    """A plain number, since a cache would not see a tensor change."""
    if isinstance(value, (float, int)):
        return value
    if isinstance(value, numbers.Real) or (isinstance(value, Tensor) and value.ndim == 0 and not value.requires_grad):
        return float(value)
    error = RuntimeError if isinstance(value, complex) else TypeError
    raise error(f"{name} must be a real number, got {value!r}")


def check_order(p: float, least: float = -math.inf) -> None:
    if not p >= least:
        raise RuntimeError(f"p must be a number of at least {least}, got {p}")


def axis_of(dim: Any, rank: int) -> int:
    """A 0-d tensor counts as having one axis."""
    if not isinstance(dim, (int, numbers.Integral)):
        raise TypeError(f"dim must be an integer, got {dim!r}")
    count = max(rank, 1)
    if not -count <= int(dim) < count:
        raise IndexError(f"Dimension out of range (expected to be in range of [{-count}, {count - 1}], but got {dim})")
    return int(dim) % count


def check_identity(p: float, shape: Shape, axes: tuple[int, ...]) -> None:
    if (p < 0 or p == math.inf) and any(shape[axis] == 0 for axis in axes):
        raise RuntimeError(
            f"cannot compute the {p} norm over an empty dimension of shape {tuple(shape)}, "
            "because the operation does not have an identity"
        )


def check_broadcast(x1: Shape, x2: Shape, skipped: int = 0) -> None:
    """Of all but the last `skipped` axes."""
    if any(a != b and a != 1 and b != 1 for a, b in zip(x1[::-1][skipped:], x2[::-1][skipped:], strict=False)):
        raise RuntimeError(f"x1 and x2 must have shapes that broadcast, got {tuple(x1)} and {tuple(x2)}")
