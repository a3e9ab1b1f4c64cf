"""PyTorch's rules for results: their type under autocast, and `out=`."""

import torch
from torch import Tensor

from nearfar.compat.torch.arguments import HALVES, check_tensor
from nearfar.operators.plans import Plan
from nearfar.operators.schema import Description, Spec
from nearfar.operators.schema_flops import forward_flops


def autocast_dtype(dtype: torch.dtype, like: Tensor, on_cpu: bool = False) -> torch.dtype:
    """Autocast runs all these functions in float32 on an accelerator, but on a CPU only `cdist`."""
    if dtype in HALVES and not like.is_meta and (on_cpu or not like.is_cpu):
        return torch.float32 if torch.is_autocast_enabled(like.device.type) else dtype
    return dtype


def finished(result: Tensor, dtype: torch.dtype, autocasts_on_cpu: bool = False) -> Tensor:
    """A result of the working type, in the type that PyTorch gives it."""
    return result if result.dtype is dtype else result.to(autocast_dtype(dtype, result, autocasts_on_cpu))


def written(result: Tensor, out: Tensor) -> Tensor:
    check_tensor(out, "out")
    if out.device != result.device:
        raise RuntimeError(f"out must be on the input's device {result.device}, got {out.device}")
    # PyTorch's own operation resizes `out`, and refuses to track a gradient into it.
    return torch.mul(result, 1, out=out)


def describe(plan: Plan, dtype: torch.dtype) -> Description:
    return Description((Spec(tuple(plan.shape), dtype),), forward_flops(plan.job))
