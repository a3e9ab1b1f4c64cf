"""The short route, for ordinary tensors. It hands all others to `derivatives` or `compiled`."""

from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from nearfar.engines.job import Array, Job, Needs
from nearfar.frameworks.torch import derivatives
from nearfar.frameworks.torch.derivatives import Gradients, wants_gradient
from nearfar.frameworks.torch.kernels import kernel_for
from nearfar.frameworks.torch.private import bare_apply, is_ordinary, is_ordinary_gradient, never_compiled


@never_compiled
def forward(job: Job, engine: str | None, x: Array, y: Array | None, keep: bool) -> tuple[Array, Array | None]:
    if is_dynamo_compiling():
        from nearfar.frameworks.torch import compiled  # it imports the compiler, which takes seconds

        return compiled.forward(job, engine, x, y, keep)
    if not is_ordinary(x, y) or (kernel := kernel_for(job, engine, x, y)) is None:
        return derivatives.forward(job, engine, x, y, keep)
    if not wants_gradient(x, y):
        return kernel.forward(job, x, y, keep)
    call: list[Any] = [kernel, job, engine]
    out = _apply(call, x, y)
    return out, call[-1].detach() if keep and call[-1] is not None else None


@never_compiled
def backward(
    job: Job, engine: str | None, x: Array, y: Array | None, residual: Array | None, grad: Array, needs: Needs
) -> Gradients:
    if is_dynamo_compiling():
        from nearfar.frameworks.torch import compiled

        return compiled.backward(job, engine, x, y, residual, grad, needs)
    is_final = not (torch.is_grad_enabled() and (grad.requires_grad or wants_gradient(x, y)))
    if is_final and is_ordinary(x, y) and is_ordinary_gradient(grad) and (kernel := kernel_for(job, engine, x, y)):
        if residual is None and job.residual_shape is not None:
            residual = kernel.forward(job, x, y, True)[1]
        return kernel.backward(job, x, y, residual, grad, needs)
    return derivatives.backward(job, engine, x, y, residual, grad, needs)


class _Distance(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, call: list[Any], x: Array, y: Array | None) -> Array:
        kernel, job, engine = call
        out, residual = kernel.forward(job, x, y, True)
        context.call = job, engine
        context.save_for_backward(x, y, residual)
        call.append(residual)  # as a second result it would slow every call
        return out

    @staticmethod
    @never_compiled
    def backward(context: Any, grad: Array) -> tuple[Array | None, ...]:
        job, engine = context.call
        x, y, residual = context.saved_tensors
        return None, *backward(job, engine, x, y, residual, grad, context.needs_input_grad[1:])


_apply = bare_apply(_Distance)
