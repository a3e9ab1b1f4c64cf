"""A job as an `Operation`. Its `fixed` array is the residual, which may be missing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nearfar.engines import refusals
from nearfar.engines.job import Array, Job, Shape
from nearfar.frameworks import batching, numpy
from nearfar.frameworks.folding import Folding, Rearrangement
from nearfar.frameworks.jax import host, portable, private
from nearfar.frameworks.jax.derivatives import Call, Operands, bind, needed, placed, result_forms


def _value_on_host(job: Job, call: Call, into: list[Array], *leaves: Array) -> Any:
    x, y, *rest = call.tree.unflatten(leaves).inputs
    if y is not None and y.shape != job.y_shape:
        y = np.broadcast_to(y, job.y_shape or ())
    pattern: Any = numpy.pattern_module("cpu", job.pattern)
    return pattern.forward(job, x, y, *rest, call.keep, into)[: len(into)]


def _gradients_on_host(job: Job, call: Call, into: list[Array], *leaves: Array) -> Any:
    inputs, residual, grad, _ = call.tree.unflatten(leaves)
    pattern: Any = numpy.pattern_module("cpu", job.pattern)
    if residual is None and job.residual_shape is not None:
        residual = pattern.forward(job, *inputs, True)[1]
    return needed(pattern.backward(job, *inputs, residual, grad, call.needs, placed(into, call.needs)), call.needs)


def with_inputs(operands: Operands, change: Callable[[int, Array], Array]) -> Operands:
    """`change(place, array)` for each input and each of its tangents."""
    inputs, *directions = (
        tuple(None if one is None else change(place, one) for place, one in enumerate(each))
        for each in (operands.inputs, *operands.directions)
    )
    return operands._replace(inputs=inputs, directions=tuple(directions))


def repeated(values: Array | None, size: int) -> Array:
    return None if values is None else jnp.broadcast_to(values, (size, *values.shape[1:]))


def mapped_lengths(call: Call, operands: Operands, size: int) -> list[int]:
    """For each input, 1 if all the mapped calls can share it: its tangents too, and it has no gradient of its own."""
    each = zip(call.needs or (False,) * len(operands.inputs), operands.inputs, *operands.directions, strict=True)
    return [size if need or any(one is not None and len(one) != 1 for one in rest) else 1 for need, *rest in each]


def _undone(change: Rearrangement, values: Array, shape: Shape) -> Array:
    moved = values.reshape([change.split[axis] for axis in change.order])
    return moved.transpose(np.argsort(change.order)).reshape(shape)


@dataclass(frozen=True)
class OfJob:
    """Under `vmap` it may be a paired job in which neither input covers the other, but only to keep a residual."""

    job: Job

    def __repr__(self) -> str:
        return f"{self.job.pattern} {self.job.metric.name}"

    def forms(self, call: Call) -> private.Forms:
        shapes = self.job.out_shape, self.job.residual_shape
        return [jax.ShapeDtypeStruct(shape, self.job.working_type) for shape in shapes[: 1 + call.keep]]

    def compute(self, call: Call, operands: Operands, has_host: bool) -> Sequence[Array]:
        job = self.job
        if has_host and not call.needs:  # or XLA would fail to allocate, and not say what to do
            refusals.check_result(job, call.keep)
        if not host.is_tuned(call.engine, has_host) or operands.directions:
            return portable.compute(job, call, operands)
        if batching.as_all_pairs(job):
            job = replace(job, y_shape=np.broadcast_shapes(job.x_shape, job.y_shape or ()))
        function = partial(_gradients_on_host if call.needs else _value_on_host, job, call)
        return host.on_host(function, result_forms(call, operands), jax.tree.leaves(operands))

    def apply(self, call: Call, operands: Operands) -> Sequence[Array]:
        job = self.job
        if call.keep and (job.residual_shape is None or job.pattern == "all_pairs"):
            (out,) = self.apply(replace(call, keep=False), operands)
            return [out] if job.residual_shape is None else [out, out]
        crossed = None if call.keep else batching.as_all_pairs(job)
        return (
            self._as_all_pairs(call, operands, *crossed) if crossed else bind(replace(call, operation=self), operands)
        )

    def _as_all_pairs(self, call: Call, operands: Operands, job: Job, folding: Folding) -> Sequence[Array]:
        residual = operands.fixed if self.job.pattern == "all_pairs" else None
        residual, grad = jax.tree.map(lambda one: _undone(folding[2], one, job.out_shape), (residual, operands.grad))
        folded = with_inputs(operands, lambda place, one: folding[place].apply(jnp.transpose, one))
        results = OfJob(job).apply(call, folded._replace(fixed=residual, grad=grad))
        if not call.needs:
            return [folding[2].apply(jnp.transpose, results[0])]
        shapes = needed([self.job.x_shape, self.job.y_shape], call.needs)
        return [*map(_undone, needed(folding[:2], call.needs), results, shapes)]

    def mapped(self, call: Call, operands: Operands, size: int) -> Sequence[Array]:
        lengths, forms = mapped_lengths(call, operands, size), result_forms(call, operands)
        residual, grad = repeated(operands.fixed, size), repeated(operands.grad, size)
        if self.job.pattern == "logsumexp":
            residual = None  # it fits only the very job that made it
            if lengths[1:] == [1, 1, 1] and size != 1:
                return self._with_more_rows(call, operands._replace(fixed=None, grad=grad), size)
            lengths = [size] * len(lengths)
        elif size not in lengths:  # only the residual is mapped
            lengths[0] = size
        if residual is not None and self.job.pattern == "paired":
            residual = residual.swapaxes(0, 1)
        operands = with_inputs(operands, lambda place, one: repeated(one, lengths[place]))
        job, inputs = batching.batched(self.job, size, *operands.inputs)
        operands = with_inputs(operands, lambda place, one: one.reshape(inputs[place].shape))
        results = OfJob(job).apply(call, operands._replace(fixed=residual, grad=grad))
        if call.needs:
            return [one.reshape((size, *form.shape[1:])) for one, form in zip(results, forms, strict=True)]
        return [results[0], *(one.swapaxes(0, 1) for one in results[1:])]

    def _with_more_rows(self, call: Call, operands: Operands, size: int) -> Sequence[Array]:
        """A log-sum-exp in which only x is mapped."""
        *batch, n, d = self.job.x_shape

        def joined(rows: Array) -> Array:
            return jnp.moveaxis(repeated(rows, size), 0, len(batch)).reshape(
                *batch, size * n, *rows.shape[len(batch) + 2 :]
            )

        def split(rows: Array, axis: int) -> Array:
            return jnp.moveaxis(rows.reshape(*rows.shape[:axis], size, n, *rows.shape[axis + 1 :]), axis, 0)

        job = replace(self.job, x_shape=(*batch, size * n, d), out_shape=(*batch, size * n))
        operands = with_inputs(operands, lambda place, one: one[0] if place else joined(one))
        results = OfJob(job).apply(call, operands._replace(grad=jax.tree.map(joined, operands.grad)))
        return [*map(split, results, (len(batch), len(batch) + 1))]
