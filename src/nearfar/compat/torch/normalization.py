"""The drop-in for `normalize`.

The plain route divides by the floored norm, and suits every p and every transform. Autograd needs
several temporaries for its backward, so ordinary tensors at p = 2 take two kernels each way, by two
identities: x / |x| is the gradient of |x|, and the gradient of g . x / |x| is |g| times that of cos(x, g).
"""

import math
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from nearfar.compat.torch.arguments import HALVES, check_tensor, real
from nearfar.compat.torch.norms import Dim, NormPlan, describe_vector_norm, plan_norm, unrounded_norm
from nearfar.compat.torch.results import autocast_dtype, written
from nearfar.engines import choice
from nearfar.engines.job import Array, Job, Needs, Pattern
from nearfar.frameworks import torch as tensors
from nearfar.frameworks.dispatch import remembered
from nearfar.frameworks.torch.derivatives import wants_gradient
from nearfar.frameworks.torch.kernels import kernel_for, layered
from nearfar.frameworks.torch.private import bare_apply, is_ordinary, is_ordinary_gradient, never_compiled
from nearfar.metrics import gaps
from nearfar.metrics.angles import COSINE_SIMILARITY
from nearfar.operators.overflow import may_look
from nearfar.operators.schema import Description, Operand, Spec, described

# The kernels divide by eps, which stays in range from this up to 1.
_LEAST_EPS = 1e-37
_LENGTH = gaps.share_of_floor(gaps.plain_gap)


def _divided(x: Tensor, plan: NormPlan, eps: float) -> Array:
    dtype = autocast_dtype(x.dtype, x)
    if x.dtype in HALVES:  # in which the norm might overflow, eps would vanish, and the gradient be rounded twice
        x, plan = x.float(), plan_norm(x.shape, torch.float32, plan.job.params.p, plan.job.axes, True, None)
    norms = unrounded_norm(x, plan)
    if not may_look(tensors, x) or norms.isinf().any():
        # A vector whose norm overflows is shrunk first. What that flushes to zero is zero in the result too.
        x = x * torch.ones_like(norms, dtype=plan.dtype).masked_fill(norms.isinf(), torch.finfo(plan.dtype).tiny)
        norms = unrounded_norm(x, plan)
    quotient = x / norms.clamp_min(eps)
    return quotient if quotient.dtype is dtype else quotient.to(dtype)


@remembered
def _jobs(norm: Job, eps: float) -> tuple[Job, Job]:
    """The length of the result, and the cosine of x with the upstream gradient. Both carry eps as their floor."""
    floored = replace(norm, metric=_LENGTH, params=norm.params._replace(floor=eps))
    return floored, replace(floored, metric=COSINE_SIMILARITY, y_shape=norm.x_shape, y_type=norm.x_type)


class _UnitVectors:
    """A pattern on an engine's own arrays, whose result and gradient are both made by `paired.backward`.

    Indexing with `...` keeps a 0-d NumPy array from becoming a scalar.
    """

    def __init__(self, paired: Pattern) -> None:
        self.paired = paired

    def forward(self, job: Job, x: Array, y: None, keep: bool) -> tuple[Array, None]:
        lengths, state = self.paired.forward(job, x, None, True)
        return self.paired.backward(job, x, None, state, lengths, (True, False))[0], None

    def backward(self, job: Job, x: Array, y: None, residual: None, grad: Array, needs: Needs) -> Any:
        state: Array = self.paired.forward(job, x, grad, True)[1]
        # As the cosine's y, grad is then divided by just its floored scale, which unlike its norm cannot overflow.
        state[2] = 1.0
        lengths = state[4].clip(job.params.floor, None)
        return self.paired.backward(job, x, grad, state, lengths[...], needs)


def _kernel(x: Tensor, plan: NormPlan, eps: float) -> Pattern | None:
    """None where only the plain route is right."""
    job = plan.job
    if is_dynamo_compiling() or job.params.p != 2 or not _LEAST_EPS < eps <= 1 or plan.is_complex:
        return None
    if not is_ordinary(x, None) or autocast_dtype(plan.dtype, x) is not plan.dtype:
        return None
    # Otherwise the kernel would not lay its result out as PyTorch does.
    if len(job.axes) > 1 or not (x.is_contiguous() or x.is_contiguous(memory_format=torch.channels_last)):
        return None
    paired: Any = kernel_for(job, choice.chosen.name, x, None)
    return None if paired is None else layered(paired, _UnitVectors)


def _fused(x: Tensor, kernel: Pattern, plan: NormPlan, eps: float) -> Array:
    out = kernel.forward(_jobs(plan.job, eps)[0], x, None, False)[0]
    return out if out.dtype is plan.dtype else out.view(plan.dtype)  # NumPy holds bfloat16 as integers


class _Normalized(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, kernel: Pattern, plan: NormPlan, eps: float) -> Array:
        context.call = kernel, plan, eps, choice.chosen.name
        context.save_for_backward(x)
        return _fused(x, kernel, plan, eps).detach()  # a view made here could not be written to

    @staticmethod
    @never_compiled
    def backward(context: Any, grad: Tensor) -> tuple[Array, None, None, None]:
        (x,), (kernel, plan, eps, engine) = context.saved_tensors, context.call
        is_recording = torch.is_grad_enabled()
        if not is_recording and is_ordinary(x, None) and is_ordinary_gradient(grad):
            return kernel.backward(_jobs(plan.job, eps)[1], x, None, None, grad, (True, False))[0], None, None, None
        with torch.enable_grad(), choice.engine(engine) if engine else nullcontext():
            x = x.view_as(x)  # or the hooks on x would run twice
            return torch.autograd.grad(_divided(x, plan, eps), x, grad, create_graph=is_recording)[0], None, None, None


_apply = bare_apply(_Normalized)


def _order(p: Any) -> float:
    return 2.0 if p is None or (isinstance(p, str) and p == "fro") else real(p, "p")


def _describe(input: Operand, p: float, dim: Dim, eps: float, out: Any) -> Description:
    flops = describe_vector_norm(input, _order(p), dim, True, None).flops
    return Description((Spec(input.shape, input.dtype),), flops + math.prod(input.shape))


@described(_describe, ("input",))
def normalize(input: Tensor, p: float = 2.0, dim: Dim = 1, eps: float = 1e-12, out: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.normalize`: each vector along `dim` divided by its p-norm, floored at `eps`."""
    check_tensor(input, "input")
    plan, eps = plan_norm(input.shape, input.dtype, _order(p), dim, True, None), real(eps, "eps")
    if (kernel := _kernel(input, plan, eps)) is None:
        result: Tensor = _divided(input, plan, eps)
    else:
        result = (_apply if wants_gradient(input, None) else _fused)(input, kernel, plan, eps)
    return result if out is None else written(result, out)
