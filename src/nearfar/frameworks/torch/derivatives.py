"""Derivatives of every order, in both modes.

The value and the gradient each run on the call's own engine. Tangents, and the gradient's own
derivatives, come from the portable engine. Those are ordinary operations, so PyTorch takes it
from there.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad

from nearfar.engines.job import Array, Job, Needs
from nearfar.engines.job import Gradients as Gradients
from nearfar.engines.portable.duals import Dual, dual
from nearfar.frameworks.batching import as_all_pairs, batched
from nearfar.frameworks.torch import batching, library, private
from nearfar.frameworks.torch.kernels import check_inputs, pattern_module
from nearfar.frameworks.torch.library import Inputs


def wants_gradient(*tensors: Array | None) -> bool:
    for tensor in tensors:
        if tensor is not None and tensor.requires_grad:
            return torch.is_grad_enabled()
    return False


def is_exporting(engine: str | None) -> bool:
    """Whether to record portable operations. A tuned engine that was asked for by name is recorded instead."""
    return engine in (None, "portable") and (torch.compiler.is_exporting() or private.is_jit_tracing())


def _portable(job: Job) -> Any:
    return pattern_module("portable", job.pattern, "cpu")


@private.never_compiled
def forward(job: Job, engine: str | None, inputs: Inputs, keep: bool) -> tuple[Array, Array | None]:
    """The value and, if kept, the residual, under any transform."""
    check_inputs(inputs)
    if is_exporting(engine):
        out, residual = _portable(job).forward(job, *inputs, keep, tiled=False)
        return out, None if residual is None else residual.detach()
    out, residual = _apply_value(job, engine, keep or wants_gradient(*inputs), *inputs)
    return out, _residual(job, out.detach(), residual) if keep else None


@private.never_compiled
def backward(
    job: Job, engine: str | None, inputs: Inputs, residual: Array | None, grad: Array, needs: Needs
) -> Gradients:
    """The gradients, themselves differentiable, under any transform."""
    check_inputs(inputs)
    if is_exporting(engine):
        return tuple(_portable(job).backward(job, *inputs, None, grad, needs, tiled=False))
    if residual is None and job.residual_shape is not None:
        residual = forward(job, engine, [_detached(one) for one in inputs], True)[1]
    return tuple(_apply_gradient(job, engine, needs, *inputs, _detached(residual), grad))


def _detached(tensor: Array | None) -> Array | None:
    return None if tensor is None else tensor.detach()


def _residual(job: Job, out: Array, own: Array | None) -> Array | None:
    return own if library.has_own_residual(job) or job.residual_shape is None else out


def primals(context: Any) -> list[Array]:
    """The saved tensors without the tangents of the `jvp` at hand, but with those of any around it."""
    # There is only ever level 0, and compiled code enters it without telling `forward_ad`.
    return [None if one is None else forward_ad.unpack_dual(one, level=0).primal for one in context.saved_tensors]


def tangent(job: Job, *inputs: Array | None) -> Array:
    """How the value moves with the tangents that the inputs carry."""
    return _portable(job).tangent(job, *inputs, tiled=not private.is_faking())


def gradient_tangents(job: Job, inputs: Inputs, grad: Array, needs: Needs) -> Gradients:
    """How the gradients move with the tangents that the inputs and grad carry."""
    found = _portable(job).backward(job, *inputs, None, grad, needs, tiled=not private.is_faking())
    return tuple(
        one.tangent if isinstance(one, Dual) else None if one is None else torch.zeros_like(one) for one in found
    )


class _Value(torch.autograd.Function):
    @staticmethod
    def forward(job: Job, engine: str | None, keep: bool, *inputs: Array | None) -> tuple[Array, Array | None]:
        return library.forward(job, engine, inputs, keep)

    @staticmethod
    def setup_context(context: Any, arguments: tuple[Any, ...], output: tuple[Array, Array | None]) -> None:
        context.job, context.engine, _, *inputs = arguments
        if output[1] is not None:
            context.mark_non_differentiable(output[1])
        context.set_materialize_grads(False)
        context.save_for_backward(*inputs, _residual(context.job, *output))
        context.save_for_forward(*inputs)

    @staticmethod
    @private.never_compiled
    def backward(context: Any, grad: Array | None, _: None) -> tuple[Array | None, ...]:
        if grad is None:
            return (None,) * len(context.needs_input_grad)
        *inputs, residual = context.saved_tensors
        needs = context.needs_input_grad[3:]
        return None, None, None, *backward(context.job, context.engine, inputs, residual, grad, needs)

    @staticmethod
    def jvp(context: Any, *tangents: Array | None) -> tuple[Array, None]:
        with private.tracking_tangents():
            return tangent(context.job, *map(dual, primals(context), tangents[3:])), None

    @staticmethod
    def vmap(info: Any, axes: Any, job: Job, engine: str | None, keep: bool, *inputs: Array | None) -> Any:
        size, axes = info.batch_size, axes[3:]
        if job.pattern == "logsumexp" and all(axis is None for axis in axes[1:]):
            longer, x = batching.with_more_rows(job, inputs[0], axes[0])
            out = forward(longer, engine, (x, *inputs[1:]), False)[0]
            return (out.unflatten(-1, (size, job.out_shape[-1])), None), (out.ndim - 1, None)
        # A residual belongs to one job, so only a call that needs none is free to become another.
        keep = keep and library.has_own_residual(job)
        repeats = size if keep or job.pattern == "logsumexp" else 1
        job, moved = batched(job, size, *map(batching.in_front, inputs, axes, (repeats,) * len(axes)))
        if keep or (crossed := as_all_pairs(job)) is None:
            out, residual = forward(job, engine, moved, keep)
            return (out, residual), (0, None if residual is None else 1)
        job, (for_x, for_y, for_out) = crossed
        sides = for_x.apply(torch.permute, moved[0]), for_y.apply(torch.permute, moved[1])
        return (for_out.apply(torch.permute, forward(job, engine, sides, False)[0]), None), (0, None)


class _Gradient(torch.autograd.Function):
    """The residual only spares work here: it is a constant, and the derivatives start again from the inputs."""

    @staticmethod
    def forward(job: Job, engine: str | None, needs: Needs, *tensors: Array) -> Any:
        *inputs, residual, grad = tensors
        return library.backward(job, engine, inputs, residual, grad, needs)

    @staticmethod
    def setup_context(context: Any, arguments: tuple[Any, ...], output: Gradients) -> None:
        context.job, _, context.needs, *inputs, _, grad = arguments
        context.set_materialize_grads(False)
        context.save_for_backward(*inputs, grad)
        context.save_for_forward(*inputs, grad)

    @staticmethod
    @private.never_compiled
    def backward(context: Any, *directions: Array | None) -> tuple[Array | None, ...]:
        # The Hessian is symmetric, so pulling a direction back is the same as pushing it forward.
        job, (*inputs, grad) = context.job, context.saved_tensors
        if all(direction is None for direction in directions):
            return (None,) * len(context.needs_input_grad)
        moving, (*needs, _, need_grad) = list(map(dual, inputs, directions)), context.needs_input_grad[3:]
        found = gradient_tangents(job, moving, grad, tuple(needs)) if any(needs) else (None,) * len(needs)
        return None, None, None, *found, None, tangent(job, *moving) if need_grad else None

    @staticmethod
    def jvp(context: Any, *tangents: Array | None) -> Gradients:
        with private.tracking_tangents():
            *inputs, grad = map(dual, primals(context), (*tangents[3:-2], tangents[-1]))
            return gradient_tangents(context.job, inputs, grad, context.needs)

    @staticmethod
    def vmap(info: Any, axes: Any, job: Job, engine: str | None, needs: Needs, *tensors: Array) -> Any:
        size = info.batch_size
        places = (*(0,) * len(needs), int(library.has_own_residual(job)), 0)
        *inputs, residual, grad = map(batching.in_front, tensors, axes[3:], (size,) * len(tensors), places)
        whole, aligned = batched(job, size, *inputs)
        found = backward(whole, engine, aligned, None if residual is None else residual.contiguous(), grad, needs)
        results = tuple(
            None if one is None else one.reshape(like.shape) for one, like in zip(found, inputs, strict=True)
        )
        return results, tuple(None if one is None else 0 for one in results)


_apply_value: Callable[..., Any] = _Value.apply
_apply_gradient: Callable[..., Any] = _Gradient.apply


def _give_derivatives(operators: library.Operators) -> None:
    """For graphs that hold the operators and are differentiated later.

    `register_autograd` has no forward mode, and gives a zero tangent without an error.
    """

    @private.never_compiled
    def value(*arguments: Any) -> tuple[Array, ...]:
        job, engine, inputs, keep = operators.forward_call(arguments)
        if wants_gradient(*inputs) or private.is_in_forward_mode():
            return library.filled(inputs[0], *_apply_value(job, engine, keep, *inputs))
        with private.below_autograd():
            return tuple(operators.forward(*arguments))

    @private.never_compiled
    def gradient(*arguments: Any) -> tuple[Array, ...]:
        job, engine, inputs, residual, grad, needs = operators.backward_call(arguments)
        if wants_gradient(*inputs, grad) or private.is_in_forward_mode():
            return library.filled(inputs[0], *_apply_gradient(job, engine, needs, *inputs, residual, grad))
        with private.below_autograd():
            return tuple(operators.backward(*arguments))

    for name, body in zip(operators.names, (value, gradient), strict=True):
        library.LIBRARY.impl(name, body, "Autograd")


for _operators in set(library.OPERATORS.values()):
    _give_derivatives(_operators)
