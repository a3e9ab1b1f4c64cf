"""Log-sum-exp: brings the arrays into the kernels' form, and runs the plans."""

import itertools
import math
from collections.abc import Callable
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from nearfar.engines import refusals
from nearfar.engines.cpu import logsumexp_plans as plans
from nearfar.engines.cpu import threads
from nearfar.engines.cpu.all_pairs import finished, matrices, outer_strides
from nearfar.engines.cpu.all_pairs_backward import all_pairs_backward
from nearfar.engines.cpu.all_pairs_forward import all_pairs_forward
from nearfar.engines.cpu.all_pairs_plans import Plan
from nearfar.engines.cpu.gradients import storage
from nearfar.engines.cpu.kernel import compiled, kernel_address, scratch_array
from nearfar.engines.cpu.logsumexp_kernels import logsumexp_backward, logsumexp_forward
from nearfar.engines.cpu.matrices import FULL, Sizes
from nearfar.engines.cpu.paired_layout import contiguous_strides
from nearfar.engines.cpu.results import Into, result_array
from nearfar.engines.cpu.turns import Grid
from nearfar.engines.job import Array, Gradients, Job, Needs, Shape


class _Backward(NamedTuple):
    kernel: Callable[..., None]
    plan: Plan
    copies: tuple[int, int]  # of what belongs to x and to y
    types: tuple[str, str]  # in which the kernel writes dx and dy


def _address(array: Array | None) -> int:
    return array if isinstance(array, int) else 0 if array is None else int(array.ctypes.data)


def _run(kernel: Callable[..., None], plan: Plan, *arrays: Array | None) -> None:
    scratch = scratch_array(plan.team_size, plan.scratch_bytes)
    if plan.team_size == 1 and not plan.counters:
        kernel(None, plan.encoded, *arrays, scratch)
    else:
        threads.run(kernel, plan.team_size, plan.counters, plan.encoded, *arrays, scratch)


class Launch:
    """All that follows from a job and the strides of its `matrices`. Other arrays are C-contiguous."""

    def __init__(self, job: Job, x_strides: Shape, y_strides: Shape) -> None:
        self.job, self.dtype, self.y_shape = job, np.dtype(job.working_type), job.y_shape or ()
        *batch, n, d = job.x_shape
        strides = *outer_strides(x_strides), *outer_strides(y_strides)
        self.sizes = Sizes(math.prod(batch), n, self.y_shape[-2], d, FULL, *strides)
        self.types = job.x_type, job.y_type or ""
        self.variant = job.metric, job.working_type, *self.types
        self.is_empty, self.is_large = 0 in self.sizes[:3], refusals.is_large(job)
        self.forward_cycles = plans.forward_cycles(job, self.sizes)
        self.backward_cycles = plans.backward_cycles(job, self.sizes)
        self._forward, self._backward = cache(self._plan_forward), cache(self._plan_backward)

    def _plan_forward(self, team_size: int) -> tuple[Callable[..., None], Plan]:
        plan = plans.plan_forward(self.job, self.sizes, team_size, kernel_address(all_pairs_forward, *self.variant))
        return compiled(logsumexp_forward, self.job.working_type), plan

    def _plan_backward(self, team_size: int, needs: Needs) -> _Backward:
        job, sizes, working_type = self.job, self.sizes, self.job.working_type
        sides = (needs[0] and sizes.d > 0, needs[1] and sizes.d > 0)
        slopes = kernel_address(all_pairs_backward, *self.variant, sides) if any(sides) else 0
        plan = plans.plan_backward(job, sizes, team_size, (kernel_address(all_pairs_forward, *self.variant), slopes))
        grid = Grid.of(sizes.n, sizes.m, *plans.block_shape(job, sizes))
        # A gradient that only one block adds to needs no array of the working type.
        types = (
            self.types[0] if sides[0] and grid.columns == 1 else working_type,
            self.types[1] if sides[1] and grid.rows == 1 else working_type,
        )
        kernel = compiled(logsumexp_backward, working_type, types, (*sides, needs[2] or needs[3]))
        return _Backward(kernel, plan, grid.copies(), types)

    def forward(
        self, x: Array, y: Array, scale: Array, bias: Array | None, keep: bool, into: Into = ()
    ) -> tuple[Array, Array | None]:
        if self.is_large:
            refusals.check_result(self.job, keep, into=into)
        out = result_array(into, 0, self.job.out_shape, self.dtype)
        residual = result_array(into, 1, (2, *out.shape), self.dtype) if keep else None
        if self.is_empty:
            return np.full_like(out, -np.inf), None if residual is None else np.zeros_like(residual)
        _run(*self._forward(threads.team_size(self.forward_cycles)), x, y, scale, bias, out, residual)
        return out, residual

    def _no_gradients(self, needs: Needs) -> Gradients:
        shapes = self.job.x_shape, self.y_shape, self.y_shape[:-2], self.y_shape[:-1]
        each = zip(shapes, (*map(storage, self.types), self.dtype, self.dtype), needs, strict=True)
        return tuple(np.zeros(shape, dtype) if need else None for shape, dtype, need in each)

    def backward(
        self,
        x: Array,
        y: Array,
        scale: Array,
        bias: Array | None,
        residual: Array,
        grad: Array,
        needs: Needs,
        into: Into = (),
    ) -> Gradients:
        if self.is_large:
            refusals.check_gradients(self.job, *itertools.compress((self.job.x_shape, self.y_shape), needs), into=into)
        if self.is_empty or not any(needs):
            return self._no_gradients(needs)
        kernel, plan, copies, types = self._backward(threads.team_size(self.backward_cycles), needs)
        shapes, (batches, n, m, *_) = (self.job.x_shape, self.y_shape), self.sizes
        dx, dy = (
            result_array(into, place, shape if count == 1 else (count, *shape), storage(name)) if need else None
            for place, (shape, count, name, need) in enumerate(zip(shapes, copies, types, needs, strict=False))
        )
        split = copies[0] * batches * n
        sums: Array = np.empty(split + copies[1] * batches * m, self.dtype) if needs[2] or needs[3] else None
        _run(kernel, plan, x, y, np.array([*map(_address, (scale, bias, residual, grad))], np.uint64), dx, dy, sums)
        return (
            finished(dx, shapes[0], self.types[0]),
            finished(dy, shapes[1], self.types[1]),
            self._summed(sums[:split].reshape(-1, batches, n), (0, 2), self.y_shape[:-2]) if needs[2] else None,
            self._summed(sums[split:].reshape(-1, batches, m), (0,), self.y_shape[:-1]) if needs[3] else None,
        )

    @np.errstate(all="ignore")
    def _summed(self, parts: Array, axes: tuple[int, ...], shape: Shape) -> Array:
        return parts.sum(axes, np.float64).astype(self.dtype, copy=False).reshape(shape)


_launch = lru_cache(maxsize=1024)(Launch)


def by_address(job: Job) -> Launch:
    """The job for C-contiguous arrays that are given as addresses."""
    return Launch(
        job, contiguous_strides(job.x_shape, job.x_type)[-3:], contiguous_strides(job.y_shape, job.y_type)[-3:]
    )


def _prepared(job: Job, x: Array, y: Array, *others: Array | None) -> tuple[Launch, list[Array]]:
    x, y = matrices(x), matrices(y)
    return _launch(job, x.strides, y.strides), [
        x,
        y,
        *(one if one is None else np.asarray(one, order="C") for one in others),
    ]


def forward(
    job: Job, x: Array, y: Array, scale: Array, bias: Array | None, keep: bool, into: Into = ()
) -> tuple[Array, Array | None]:
    launch, (x, y, scale, bias) = _prepared(job, x, y, scale, bias)
    return launch.forward(x, y, scale, bias, keep, into)


def backward(
    job: Job,
    x: Array,
    y: Array,
    scale: Array,
    bias: Array | None,
    residual: Array,
    grad: Array,
    needs: Needs,
    into: Into = (),
) -> Gradients:
    launch, (x, y, scale, bias, residual, grad) = _prepared(job, x, y, scale, bias, residual, grad)
    return launch.backward(x, y, scale, bias, residual, grad, tuple(needs), into)
