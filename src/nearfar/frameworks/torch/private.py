"""Every private PyTorch API that nearfar uses."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from torch.autograd import forward_ad

Function = TypeVar("Function", bound=Callable[..., Any])

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_are_transforms_active = torch._C._are_functorch_transforms_active
_count_dispatch_modes = torch._C._len_torch_dispatch_stack
is_jit_tracing = torch._C._is_tracing

below_autograd: Callable[[], AbstractContextManager[Any]] = torch._C._AutoDispatchBelowAutograd


def is_in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def is_faking() -> bool:
    """Whether this thread is tracing with fake tensors, as the compiler does."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def is_ordinary_gradient(tensor: torch.Tensor) -> bool:
    """Whether it is just what its memory holds, unlike a lazy negation, lazy zeros or a hidden batch."""
    try:
        return type(tensor) in _PLAIN_TYPES and (tensor.data_ptr() != 0 or not tensor.numel()) and not tensor.is_neg()
    except RuntimeError:  # a wrapper, which has no memory of its own
        return False


def is_ordinary(*tensors: torch.Tensor | None) -> bool:
    """Whether all the tensors are ordinary, and nothing is watching operations on them."""
    if _are_transforms_active() or _count_dispatch_modes() or is_jit_tracing() or forward_ad._current_level >= 0:
        return False
    for tensor in tensors:  # noqa: SIM110  A generator would slow every call.
        if tensor is not None and not is_ordinary_gradient(tensor):
            return False
    return True


def never_compiled(function: Function) -> Function:
    """Keeps `torch.compile` out of the function and all that it calls, when eager code calls it.

    The compiler takes up every Python frame below a graph break, and would end up reading kernels.
    `torch.compiler.disable` would slow every call, and import the compiler.
    """
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def tracking_tangents() -> AbstractContextManager[Any]:
    """PyTorch runs a `jvp` rule with forward mode off, so an enclosing `jvp` would get a silent zero."""
    return forward_ad._set_fwd_grad_enabled(True)


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its Python wrapper, which only serves `torch.func`."""
    return super(torch.autograd.Function, function).apply  # type: ignore[no-any-return, misc]
