"""`nearfar::forward` and `nearfar::backward`: the engines as operators that graphs can hold.

An operator takes only tensors and plain values, so a job travels as its `described` fields. Its
results are always tensors, with an empty one in place of each that is absent.
"""

from typing import Any

import torch

from nearfar.engines.job import Array, Job, Needs, Shape
from nearfar.frameworks.dispatch import remembered
from nearfar.frameworks.torch import private
from nearfar.frameworks.torch.kernels import pattern_module, type_name
from nearfar.metrics.catalogue import METRICS
from nearfar.metrics.definition import Params

_FIELDS = (
    "str? engine, str pattern, str metric, float p, float shift, float floor, "
    "str working_type, SymInt[] out_shape, int[] axes, bool condensed"
)

LIBRARY = torch.library.Library("nearfar", "DEF")
LIBRARY.define(f"forward(Tensor x, Tensor? y, bool keep, {_FIELDS}) -> (Tensor, Tensor)")
LIBRARY.define(
    f"backward(Tensor x, Tensor? y, Tensor? residual, Tensor grad, bool need_x, bool need_y, {_FIELDS})"
    " -> (Tensor, Tensor)"
)


def described(job: Job, engine: str | None) -> tuple[Any, ...]:
    metric = job.metric.name
    return engine, job.pattern, metric, *job.params, job.working_type, job.out_shape, job.axes, job.condensed


@remembered
def _job(x: tuple[Shape, Any], y: tuple[Shape, Any] | None, pattern: Any, metric: str, *fields: Any) -> Job:
    p, shift, floor, *rest = fields
    y_shape, y_type = (None, None) if y is None else (tuple(y[0]), type_name(y[1]))
    return Job(pattern, METRICS[metric], Params(p, shift, floor), tuple(x[0]), y_shape, type_name(x[1]), y_type, *rest)


def rebuilt(x: Array, y: Array | None, fields: tuple[Any, ...]) -> tuple[Job, str | None]:
    """The inverse of `described`. A repeated call gets the same job, on which engines key their plans."""
    engine, *first, out_shape, axes, condensed = fields
    second = None if y is None else (y.shape, y.dtype)
    return _job((x.shape, x.dtype), second, *first, tuple(out_shape), tuple(axes), condensed), engine


def has_own_residual(job: Job) -> bool:
    """Whether the job has a residual other than its result, which an operator may not return twice."""
    return job.pattern == "paired" and job.residual_shape is not None


def filled(like: Array, *results: Array | None) -> tuple[Array, ...]:
    return tuple(like.new_empty(0) if result is None else result for result in results)


@private.never_compiled
def _forward(x: Array, y: Array | None, keep: bool, *fields: Any) -> tuple[Array, ...]:
    job, engine = rebuilt(x, y, fields)
    keep = keep and has_own_residual(job)
    return filled(x, *pattern_module(engine, job.pattern, x.device.type).forward(job, x, y, keep))


def _fake_forward(x: Array, y: Array | None, keep: bool, *fields: Any) -> tuple[Array, ...]:
    job, _ = rebuilt(x, y, fields)
    out = x.new_empty(job.out_shape, dtype=getattr(torch, job.working_type))
    return filled(x, out, out.new_empty(job.residual_shape) if keep and has_own_residual(job) else None)


def _laid_out(gradient: Array | None, like: Array) -> Array | None:
    """With the strides that the fake promises, on which compiled code relies."""
    if gradient is None or (gradient.is_contiguous() and like.is_contiguous()):
        return gradient
    promised = torch.empty_like(like)
    return gradient if gradient.stride() == promised.stride() else promised.copy_(gradient)


@private.never_compiled
def _backward(
    x: Array, y: Array | None, residual: Array | None, grad: Array, need_x: bool, need_y: bool, *fields: Any
) -> tuple[Array, ...]:
    job, engine = rebuilt(x, y, fields)
    kernel = pattern_module(engine, job.pattern, x.device.type)
    residual = None if residual is None else residual.contiguous()
    return filled(x, *map(_laid_out, kernel.backward(job, x, y, residual, grad, (need_x, need_y)), (x, y)))


def _fake_backward(
    x: Array, y: Array, residual: Array | None, grad: Array, need_x: bool, need_y: bool, *fields: Any
) -> tuple[Array, ...]:
    return filled(x, torch.empty_like(x) if need_x else None, torch.empty_like(y) if need_y else None)


LIBRARY.impl("forward", _forward, "CompositeExplicitAutograd")
LIBRARY.impl("backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake("nearfar::forward", _fake_forward, lib=LIBRARY)
torch.library.register_fake("nearfar::backward", _fake_backward, lib=LIBRARY)


def forward(job: Job, engine: str | None, x: Array, y: Array | None, keep: bool) -> tuple[Array, Array | None]:
    """The operator, without derivatives."""
    with private.below_autograd():
        out, residual = torch.ops.nearfar.forward.default(x, y, keep, *described(job, engine))
    return out, residual if keep and has_own_residual(job) else None


def backward(
    job: Job, engine: str | None, x: Array, y: Array | None, residual: Array | None, grad: Array, needs: Needs
) -> tuple[Array | None, Array | None]:
    """The operator, without derivatives."""
    with private.below_autograd():
        dx, dy = torch.ops.nearfar.backward.default(x, y, residual, grad, *needs, *described(job, engine))
    return dx if needs[0] else None, dy if needs[1] else None
