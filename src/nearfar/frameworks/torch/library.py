"""The engines as operators that graphs can hold: `nearfar::forward` and `nearfar::backward` for the
jobs that take x and y, and `nearfar::logsumexp_forward` and `nearfar::logsumexp_backward`.

An operator takes only tensors and plain values, so a job travels as its `described` fields. Its
results are always tensors, with an empty one in place of each that is absent.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch

from nearfar.engines.job import Array, Gradients, Job, Needs, Shape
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

Inputs: TypeAlias = Sequence[Array]  # x and y, and whatever else the pattern takes; some may be None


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
    return job.pattern != "all_pairs" and job.residual_shape is not None


def filled(like: Array, *results: Array | None) -> tuple[Array, ...]:
    return tuple(like.new_empty(0) if result is None else result for result in results)


def _laid_out(gradient: Array | None, like: Array) -> Array | None:
    """With the strides that the fake promises, on which compiled code relies."""
    if gradient is None or (gradient.is_contiguous() and like.is_contiguous()):
        return gradient
    promised = torch.empty_like(like)
    return gradient if gradient.stride() == promised.stride() else promised.copy_(gradient)


class Operators:
    """The forward and the backward operator for jobs with these inputs, each a type and a name."""

    def __init__(self, prefix: str, *inputs: str) -> None:
        self.count, self.names = len(inputs), (f"{prefix}forward", f"{prefix}backward")
        tensors, needs = ", ".join(inputs), ", ".join(f"bool need_{one.split()[1]}" for one in inputs)
        gradients = ", ".join(["Tensor"] * self.count)
        schemas = (
            f"({tensors}, bool keep, {_FIELDS}) -> (Tensor, Tensor)",
            f"({tensors}, Tensor? residual, Tensor grad, {needs}, {_FIELDS}) -> ({gradients})",
        )
        bodies, fakes = (self._forward, self._backward), (self._fake_forward, self._fake_backward)
        for name, schema, body, fake in zip(self.names, schemas, bodies, fakes, strict=True):
            LIBRARY.define(name + schema)
            LIBRARY.impl(name, body, "CompositeExplicitAutograd")
            torch.library.register_fake(f"nearfar::{name}", fake, lib=LIBRARY)
        self.forward, self.backward = (getattr(torch.ops.nearfar, name).default for name in self.names)

    def forward_call(self, arguments: tuple[Any, ...]) -> tuple[Job, str | None, Inputs, bool]:
        """What the forward operator's arguments stand for."""
        job, engine = rebuilt(arguments[0], arguments[1], arguments[self.count + 1 :])
        return job, engine, arguments[: self.count], arguments[self.count]

    def backward_call(self, arguments: tuple[Any, ...]) -> tuple[Job, str | None, Inputs, Array | None, Array, Needs]:
        inputs, (residual, grad, *rest) = arguments[: self.count], arguments[self.count :]
        job, engine = rebuilt(inputs[0], inputs[1], tuple(rest[self.count :]))
        return job, engine, inputs, residual, grad, tuple(rest[: self.count])

    @private.never_compiled
    def _forward(self, *arguments: Any) -> tuple[Array, ...]:
        job, engine, inputs, keep = self.forward_call(arguments)
        kernel: Any = pattern_module(engine, job.pattern, inputs[0].device.type)
        return filled(inputs[0], *kernel.forward(job, *inputs, keep and has_own_residual(job)))

    def _fake_forward(self, *arguments: Any) -> tuple[Array, ...]:
        job, _, (x, *_), keep = self.forward_call(arguments)
        out = x.new_empty(job.out_shape, dtype=getattr(torch, job.working_type))
        return filled(x, out, out.new_empty(job.residual_shape) if keep and has_own_residual(job) else None)

    @private.never_compiled
    def _backward(self, *arguments: Any) -> tuple[Array, ...]:
        job, engine, inputs, residual, grad, needs = self.backward_call(arguments)
        kernel: Any = pattern_module(engine, job.pattern, inputs[0].device.type)
        found = kernel.backward(job, *inputs, None if residual is None else residual.contiguous(), grad, needs)
        return filled(inputs[0], *map(_laid_out, found, inputs))

    def _fake_backward(self, *arguments: Any) -> tuple[Array, ...]:
        _, _, inputs, _, _, needs = self.backward_call(arguments)
        both = zip(inputs, needs, strict=True)
        return filled(inputs[0], *(torch.empty_like(one) if need else None for one, need in both))


_ON_PAIRS = Operators("", "Tensor x", "Tensor? y")
_LOGSUMEXP = Operators("logsumexp_", "Tensor x", "Tensor y", "Tensor scale", "Tensor? bias")
OPERATORS = {"paired": _ON_PAIRS, "all_pairs": _ON_PAIRS, "logsumexp": _LOGSUMEXP}


def forward(job: Job, engine: str | None, inputs: Inputs, keep: bool) -> tuple[Array, Array | None]:
    """The operator, without derivatives."""
    with private.below_autograd():
        out, residual = OPERATORS[job.pattern].forward(*inputs, keep, *described(job, engine))
    return out, residual if keep and has_own_residual(job) else None


def backward(
    job: Job, engine: str | None, inputs: Inputs, residual: Array | None, grad: Array, needs: Needs
) -> Gradients:
    """The operator, without derivatives."""
    with private.below_autograd():
        found = OPERATORS[job.pattern].backward(*inputs, residual, grad, *needs, *described(job, engine))
    return tuple(one if need else None for one, need in zip(found, needs, strict=True))
