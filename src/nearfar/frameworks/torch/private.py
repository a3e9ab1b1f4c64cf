"""Every private PyTorch API that nearfar uses."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.autograd import forward_ad

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_are_transforms_active = torch._C._are_functorch_transforms_active
_count_dispatch_modes = torch._C._len_torch_dispatch_stack
is_jit_tracing = torch._C._is_tracing
_is_batched_by_autograd = torch._C._functorch.is_legacy_batchedtensor

below_autograd: Callable[[], AbstractContextManager[Any]] = torch._C._AutoDispatchBelowAutograd


def is_in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def is_faking() -> bool:
    """Whether this thread is tracing with fake tensors, as the compiler does."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def is_ordinary(x: torch.Tensor, y: torch.Tensor | None) -> bool:
    """Whether the tensors are just what their memory holds, and nothing is watching operations on them."""
    return (
        type(x) in _PLAIN_TYPES
        and not x.is_neg()
        and (y is None or (type(y) in _PLAIN_TYPES and not y.is_neg()))
        and forward_ad._current_level < 0
        and not (_are_transforms_active() or _count_dispatch_modes() or is_jit_tracing())
    )


def is_ordinary_gradient(grad: torch.Tensor) -> bool:
    """Autograd also passes zeros that have no memory and, for `is_grads_batched`, hidden batches."""
    return type(grad) in _PLAIN_TYPES and not (grad.is_neg() or grad._is_zerotensor() or _is_batched_by_autograd(grad))


def tracking_tangents() -> AbstractContextManager[Any]:
    """PyTorch runs a `jvp` rule with forward mode off, so an enclosing `jvp` would get a silent zero."""
    return forward_ad._set_fwd_grad_enabled(True)


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its Python wrapper, which only serves `torch.func`."""
    return super(torch.autograd.Function, function).apply  # type: ignore[no-any-return, misc]
