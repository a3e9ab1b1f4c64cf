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
from nearfar.engines.portable.duals import Dual, dual
from nearfar.frameworks.torch import batching, library, private
from nearfar.frameworks.torch.kernels import check_devices, pattern_module

Gradients = tuple[Array | None, Array | None]


def wants_gradient(x: Array, y: Array | None) -> bool:
    return bool(x.requires_grad or (y is not None and y.requires_grad)) and torch.is_grad_enabled()


def is_exporting(engine: str | None) -> bool:
    """Whether to record portable operations. A tuned engine that was asked for by name is recorded instead."""
    return engine in (None, "portable") and (torch.compiler.is_exporting() or private.is_jit_tracing())


def _portable(job: Job) -> Any:
    return pattern_module("portable", job.pattern, "cpu")


@private.never_compiled
def forward(job: Job, engine: str | None, x: Array, y: Array | None, keep: bool) -> tuple[Array, Array | None]:
    """The value and, if kept, the residual, under any transform."""
    check_devices(x, y)
    if is_exporting(engine):
        out, residual = _portable(job).forward(job, x, y, keep, tiled=False)
        return out, None if residual is None else residual.detach()
    out, residual = _apply_value(job, engine, keep or wants_gradient(x, y), x, y)
    return out, _residual(job, out.detach(), residual) if keep else None


@private.never_compiled
def backward(
    job: Job, engine: str | None, x: Array, y: Array | None, residual: Array | None, grad: Array, needs: Needs
) -> Gradients:
    """The gradients, themselves differentiable, under any transform."""
    check_devices(x, y)
    if is_exporting(engine):
        return tuple(_portable(job).backward(job, x, y, None, grad, needs, tiled=False))
    if residual is None and job.residual_shape is not None:
        residual = forward(job, engine, x.detach(), None if y is None else y.detach(), True)[1]
    return tuple(_apply_gradient(job, engine, needs, x, y, None if residual is None else residual.detach(), grad))


def _residual(job: Job, out: Array, own: Array | None) -> Array | None:
    return own if library.has_own_residual(job) or job.residual_shape is None else out


def primals(context: Any) -> list[Array]:
    """The saved tensors without the tangents of the `jvp` at hand, but with those of any around it."""
    # There is only ever level 0, and compiled code enters it without telling `forward_ad`.
    return [None if one is None else forward_ad.unpack_dual(one, level=0).primal for one in context.saved_tensors]


def tangent(job: Job, x: Array, y: Array | None) -> Array:
    """How the value moves with the tangents that x and y carry."""
    return _portable(job).tangent(job, x, y, tiled=not private.is_faking())


def gradient_tangents(job: Job, x: Array, y: Array | None, grad: Array, needs: Needs) -> Gradients:
    """How the gradients move with the tangents that x, y and grad carry."""
    found = _portable(job).backward(job, x, y, None, grad, needs, tiled=not private.is_faking())
    dx, dy = (one.tangent if isinstance(one, Dual) else None if one is None else torch.zeros_like(one) for one in found)
    return dx, dy


class _Value(torch.autograd.Function):
    @staticmethod
    def forward(job: Job, engine: str | None, keep: bool, x: Array, y: Array | None) -> tuple[Array, Array | None]:
        return library.forward(job, engine, x, y, keep)

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Any, ...], output: tuple[Array, Array | None]) -> None:
        context.job, context.engine, _, x, y = inputs
        if output[1] is not None:
            context.mark_non_differentiable(output[1])
        context.set_materialize_grads(False)
        context.save_for_backward(x, y, _residual(context.job, *output))
        context.save_for_forward(x, y)

    @staticmethod
    @private.never_compiled
    def backward(context: Any, grad: Array | None, _: None) -> tuple[Array | None, ...]:
        if grad is None:
            return (None,) * 5
        x, y, residual = context.saved_tensors
        needs = context.needs_input_grad[3:]
        return None, None, None, *backward(context.job, context.engine, x, y, residual, grad, needs)

    @staticmethod
    def jvp(context: Any, *tangents: Array | None) -> tuple[Array, None]:
        with private.tracking_tangents():
            return tangent(context.job, *map(dual, primals(context), tangents[3:])), None

    @staticmethod
    def vmap(info: Any, axes: Any, job: Job, engine: str | None, keep: bool, x: Array, y: Array | None) -> Any:
        # A residual belongs to one job, so only a call that needs none is free to become another.
        keep = keep and library.has_own_residual(job)
        size = info.batch_size if keep else 1
        x, y = batching.in_front(x, axes[3], size), batching.in_front(y, axes[4], size)
        job, x, y = batching.batched(job, info.batch_size, x, y)
        if keep or (crossed := batching.as_all_pairs(job)) is None:
            out, residual = forward(job, engine, x, y, keep)
            return (out, residual), (0, None if residual is None else 1)
        job, (for_x, for_y, for_out) = crossed
        out = forward(job, engine, for_x.apply(torch.permute, x), for_y.apply(torch.permute, y), False)[0]
        return (for_out.apply(torch.permute, out), None), (0, None)


class _Gradient(torch.autograd.Function):
    """The residual only spares work here: it is a constant, and the derivatives start again from x and y."""

    @staticmethod
    def forward(job: Job, engine: str | None, needs: Needs, x: Array, y: Array, residual: Array, grad: Array) -> Any:
        return library.backward(job, engine, x, y, residual, grad, needs)

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Any, ...], output: Gradients) -> None:
        context.job, _, context.needs, x, y, _, grad = inputs
        context.set_materialize_grads(False)
        context.save_for_backward(x, y, grad)
        context.save_for_forward(x, y, grad)

    @staticmethod
    @private.never_compiled
    def backward(context: Any, *directions: Array | None) -> tuple[Array | None, ...]:
        # The Hessian is symmetric, so pulling a direction back is the same as pushing it forward.
        job, (*inputs, grad) = context.job, context.saved_tensors
        if all(direction is None for direction in directions):
            return (None,) * 7
        x, y = map(dual, inputs, directions)
        need_x, need_y, _, need_grad = context.needs_input_grad[-4:]
        dx, dy = gradient_tangents(job, x, y, grad, (need_x, need_y)) if need_x or need_y else (None, None)
        return None, None, None, dx, dy, None, tangent(job, x, y) if need_grad else None

    @staticmethod
    def jvp(context: Any, *tangents: Array | None) -> Gradients:
        *_, for_x, for_y, _, for_grad = tangents
        with private.tracking_tangents():
            x, y, grad = map(dual, primals(context), (for_x, for_y, for_grad))
            return gradient_tangents(context.job, x, y, grad, context.needs)

    @staticmethod
    def vmap(info: Any, axes: Any, job: Job, engine: str | None, needs: Needs, *tensors: Array) -> Any:
        size = info.batch_size
        places = (0, 0, int(library.has_own_residual(job)), 0)
        x, y, residual, grad = map(batching.in_front, tensors, axes[3:], (size,) * 4, places)
        whole, *aligned = batching.batched(job, size, x, y)
        residual = None if residual is None else residual.contiguous()
        found = backward(whole, engine, aligned[0], aligned[1], residual, grad, needs)
        results = tuple(
            None if one is None else one.reshape(like.shape) for one, like in zip(found, (x, y), strict=True)
        )
        return results, tuple(None if one is None else 0 for one in results)


_apply_value: Callable[..., Any] = _Value.apply
_apply_gradient: Callable[..., Any] = _Gradient.apply


@private.never_compiled
def _forward_with_derivatives(x: Array, y: Array | None, keep: bool, *fields: Any) -> tuple[Array, ...]:
    job, engine = library.rebuilt(x, y, fields)
    if wants_gradient(x, y) or private.is_in_forward_mode():
        return library.filled(x, *_apply_value(job, engine, keep, x, y))
    with private.below_autograd():
        return tuple(torch.ops.nearfar.forward.default(x, y, keep, *fields))


@private.never_compiled
def _backward_with_derivatives(x: Array, y: Array | None, residual: Array, grad: Array, *rest: Any) -> Any:
    job, engine = library.rebuilt(x, y, rest[2:])
    if wants_gradient(x, y) or wants_gradient(grad, None) or private.is_in_forward_mode():
        return library.filled(x, *_apply_gradient(job, engine, rest[:2], x, y, residual, grad))
    with private.below_autograd():
        return torch.ops.nearfar.backward.default(x, y, residual, grad, *rest)


# For graphs that hold the operators and are differentiated later. `register_autograd` has no
# forward mode, and gives a zero tangent without an error.
library.LIBRARY.impl("forward", _forward_with_derivatives, "Autograd")
library.LIBRARY.impl("backward", _backward_with_derivatives, "Autograd")
