"""The drop-in for `normalize`.

The plain route divides by the floored norm, and suits every p and every transform. Autograd makes
six passes of its backward, so ordinary tensors at p = 2 take two fused ones each way, from two
identities: x / |x| is the gradient of |x|, and the gradient of g . x / |x| is |g| times that of cos(x, g).
"""

import math
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from nearfar.compat.torch.arguments import check_tensor, real
from nearfar.compat.torch.norms import Dim, NormPlan, describe_vector_norm, plan_norm, unrounded_norm
from nearfar.compat.torch.results import autocast_dtype, written
from nearfar.engines import choice
from nearfar.engines.job import Array
from nearfar.frameworks import torch as framework
from nearfar.frameworks.torch import eager
from nearfar.frameworks.torch.derivatives import wants_gradient
from nearfar.frameworks.torch.private import bare_apply, is_ordinary, is_ordinary_gradient
from nearfar.operators.measures import floored_measure
from nearfar.operators.plans import plan_paired
from nearfar.operators.schema import Description, Operand, Spec, described


def _order(p: Any) -> float:
    return 2.0 if p is None or (isinstance(p, str) and p == "fro") else real(p, "p")


def _divided(x: Tensor, plan: NormPlan, eps: float) -> Array:
    # The norm stays unrounded: in a half type it might overflow, and eps would vanish.
    return (x / unrounded_norm(x, plan).clamp_min(eps)).to(autocast_dtype(x.dtype, x))


def _fused(x: Tensor, plan: NormPlan, eps: float) -> Array:
    job, engine = plan.job, choice.chosen.name
    norms, state = eager.forward(job, engine, x, None, True)
    lengths = (norms / eps).clamp_max_(1.0)
    return eager.backward(job, engine, x, None, state, lengths, (True, False))[0]


class _Normalized(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, plan: NormPlan, eps: float) -> Array:
        context.call = plan, eps, choice.chosen.name
        context.save_for_backward(x)
        return _fused(x, plan, eps)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Array, None, None]:
        (x,), (plan, eps, engine) = context.saved_tensors, context.call
        if (is_recording := torch.is_grad_enabled()) or not (is_ordinary(x, None) and is_ordinary_gradient(grad)):
            with torch.enable_grad(), choice.engine(engine) if engine else nullcontext():
                x = x.view_as(x)  # or the hooks on x would run twice
                return torch.autograd.grad(_divided(x, plan, eps), x, grad, create_graph=is_recording)[0], None, None
        cosine, shape, dtype = floored_measure("cosine_similarity", eps), x.shape, x.dtype
        job = plan_paired(framework, cosine, shape, shape, dtype, dtype, plan.job.axes, True, None, "float64").job
        state: Array = eager.forward(job, engine, x, grad, True)[1]
        lengths = state[2].sqrt().mul_(state[4]).clamp_min_(eps)  # of grad, floored as the cosine floors it
        return eager.backward(job, engine, x, grad, state, lengths, (True, False))[0], None, None


_apply = bare_apply(_Normalized)


def _can_fuse(x: Tensor, plan: NormPlan, eps: float) -> bool:
    return (
        not is_dynamo_compiling()
        and plan.job.params.p == 2
        and eps > 0
        and not plan.is_complex
        and is_ordinary(x, None)
        and autocast_dtype(plan.dtype, x) is plan.dtype
    )


def _describe(input: Operand, p: float, dim: Dim, eps: float, out: Any) -> Description:
    flops = describe_vector_norm(input, _order(p), dim, True, None).flops
    return Description((Spec(input.shape, input.dtype),), flops + math.prod(input.shape))


@described(_describe, ("input",))
def normalize(input: Tensor, p: float = 2.0, dim: Dim = 1, eps: float = 1e-12, out: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.normalize`: each vector along `dim` divided by its p-norm, floored at `eps`."""
    check_tensor(input, "input")
    plan, eps = plan_norm(input.shape, input.dtype, _order(p), dim, True, None), real(eps, "eps")
    route = _divided if not _can_fuse(input, plan, eps) else _apply if wants_gradient(input, None) else _fused
    result: Tensor = route(input, plan, eps)
    return result if out is None else written(result, out)
