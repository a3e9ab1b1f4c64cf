"""The short route, for ordinary tensors. It hands all others to `derivatives` or `compiled`."""

from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from nearfar.engines.job import Array, Gradients, Job, Needs
from nearfar.frameworks.torch import derivatives
from nearfar.frameworks.torch.derivatives import wants_gradient
from nearfar.frameworks.torch.kernels import kernel_for
from nearfar.frameworks.torch.library import Inputs
from nearfar.frameworks.torch.private import bare_apply, is_ordinary, is_ordinary_gradient, never_compiled


@never_compiled
def forward(job: Job, engine: str | None, inputs: Inputs, keep: bool) -> tuple[Array, Array | None]:
    if is_dynamo_compiling():
        from nearfar.frameworks.torch import compiled  # it imports the compiler, which takes seconds

        return compiled.forward(job, engine, inputs, keep)
    if not is_ordinary(*inputs) or (kernel := kernel_for(job, engine, *inputs)) is None:
        return derivatives.forward(job, engine, inputs, keep)
    return on_ordinary(kernel, job, engine, inputs, keep)


def on_ordinary(kernel: Any, job: Job, engine: str | None, inputs: Inputs, keep: bool) -> tuple[Array, Array | None]:
    if not wants_gradient(*inputs):
        return kernel.forward(job, *inputs, keep)  # type: ignore[no-any-return]
    call: list[Any] = [kernel, job, engine]
    out = _apply(call, *inputs)
    return out, call[-1].detach() if keep and call[-1] is not None else None


@never_compiled
def backward(
    job: Job, engine: str | None, inputs: Inputs, residual: Array | None, grad: Array, needs: Needs
) -> Gradients:
    if is_dynamo_compiling():
        from nearfar.frameworks.torch import compiled

        return compiled.backward(job, engine, inputs, residual, grad, needs)
    is_final = not (torch.is_grad_enabled() and (grad.requires_grad or wants_gradient(*inputs)))
    is_short = is_final and is_ordinary(*inputs) and is_ordinary_gradient(grad)
    if is_short and (kernel := kernel_for(job, engine, *inputs)):
        if residual is None and job.residual_shape is not None:
            residual = kernel.forward(job, *inputs, True)[1]
        return kernel.backward(job, *inputs, residual, grad, needs)  # type: ignore[no-any-return]
    return derivatives.backward(job, engine, inputs, residual, grad, needs)


class _Distance(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, call: list[Any], *inputs: Array | None) -> Array:
        kernel, job, engine = call
        out, residual = kernel.forward(job, *inputs, True)
        context.call = job, engine
        context.save_for_backward(*inputs, residual)
        call.append(residual)  # as a second result it would slow every call
        return out

    @staticmethod
    @never_compiled
    def backward(context: Any, grad: Array) -> tuple[Array | None, ...]:
        job, engine = context.call
        *inputs, residual = context.saved_tensors
        return None, *backward(job, engine, inputs, residual, grad, context.needs_input_grad[1:])


_apply = bare_apply(_Distance)
