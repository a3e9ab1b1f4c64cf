"""All pairs of rows: brings the arrays into the kernels' form, and runs the plans."""

import ctypes
import math
from collections.abc import Callable
from functools import cache, lru_cache, partial

import numpy as np

from nearfar.engines import refusals
from nearfar.engines.cpu import all_pairs_plans as plans
from nearfar.engines.cpu import threads
from nearfar.engines.cpu.all_pairs_backward import all_pairs_backward
from nearfar.engines.cpu.all_pairs_forward import all_pairs_forward
from nearfar.engines.cpu.copying import c_ordered
from nearfar.engines.cpu.gradients import narrowed
from nearfar.engines.cpu.kernel import compiled, kept_property, scratch_array
from nearfar.engines.cpu.matrices import CONDENSED, FULL, MIRRORED, Sizes
from nearfar.engines.cpu.paired import summed_to
from nearfar.engines.cpu.paired_layout import contiguous_strides
from nearfar.engines.cpu.results import Into, result_array
from nearfar.engines.job import Array, Job, Needs, Shape
from nearfar.engines.portable import numpy_arrays
from nearfar.metrics.binding import bind
from nearfar.metrics.ranges import has_lost_digits

_lost_digits = bind(has_lost_digits, {"ops": numpy_arrays})


def matrices(array: Array) -> Array:
    """The array with at most one batch axis, and with contiguous rows."""
    if array.ndim > 3:
        array = array.reshape(math.prod(array.shape[:-2]), *array.shape[-2:])
    if array.strides[-1] == array.itemsize or array.shape[-1] == 1:
        return array
    if 0 not in array.strides:
        return c_ordered(array)
    # What is broadcast, as the gradient of a sum is, stays so.
    distinct = array[tuple(slice(None if stride else 1) for stride in array.strides[:-1])]
    return np.broadcast_to(c_ordered(distinct), array.shape)


def outer_strides(strides: Shape) -> tuple[int, int]:
    return strides[0] if len(strides) == 3 else 0, strides[-2]


class Launch:
    """All that follows from a job and the strides of its `matrices`, for which addresses may stand."""

    def __init__(self, job: Job, x_strides: Shape, y_strides: Shape) -> None:
        self.job, self.dtype = job, np.dtype(job.working_type)
        entries = FULL if job.y_shape else CONDENSED if job.condensed else MIRRORED
        *batch, n, d = job.x_shape
        m = (job.y_shape or job.x_shape)[-2]
        self.sizes = Sizes(math.prod(batch), n, m, d, entries, *outer_strides(x_strides), *outer_strides(y_strides))
        self.variant = job.metric, job.working_type, job.x_type, job.y_type or job.x_type
        self.is_empty, self.is_large = 0 in job.out_shape or d == 0, refusals.is_large(job)
        item_length = job.out_shape[-1] if job.condensed else n * m
        self.dense_strides = item_length * self.dtype.itemsize, m * self.dtype.itemsize
        self.forward_cycles = plans.forward_cycles(job, self.sizes)
        self.backward_cycles = plans.backward_cycles(job, self.sizes)
        self.may_cut = plans.may_cut(job, self.sizes)
        self.forward_plan = cache(partial(plans.plan_forward, job, self.sizes))
        self.backward_plan = lru_cache(maxsize=8)(partial(plans.plan_backward, job, self.sizes))
        self.backward_kernel = cache(partial(compiled, all_pairs_backward, *self.variant))

    @kept_property
    def forward_kernel(self) -> Callable[..., None]:
        return compiled(all_pairs_forward, *self.variant)

    def forward(self, x: Array, y: Array | None, keep: bool, into: Into = ()) -> tuple[Array, Array | None]:
        if self.is_large:
            refusals.check_result(self.job, keep, into=into)
        out, y = result_array(into, 0, self.job.out_shape, self.dtype), x if y is None else y
        if out.size:
            plan = self.forward_plan(threads.team_size(self.forward_cycles))
            scratch = scratch_array(plan.team_size, plan.scratch_bytes)
            if plan.team_size == 1:
                self.forward_kernel(None, plan.encoded, x, y, out, scratch, None, None, None)
            else:
                threads.run(self.forward_kernel, plan.team_size, 0, plan.encoded, x, y, out, scratch, None, None, None)
        return out, out if keep and self.job.metric.recover else None

    def _sums(self, into: Into, place: int, shape: Shape, copies: int) -> Array:
        if self.is_empty:
            return np.zeros(shape, self.dtype)
        return result_array(into, place, shape if copies == 1 else (copies, *shape), self.dtype)

    def _has_lost_digits(self, residual: Array | None) -> bool:
        """Such a pair is summed again, from its whole rows."""
        if isinstance(residual, int):
            memory: Array = ctypes.c_char * (math.prod(self.job.out_shape) * self.dtype.itemsize)
            residual = np.frombuffer(memory.from_address(residual), self.dtype)
        return residual is not None and bool(_lost_digits(residual).any())

    def backward(
        self,
        x: Array,
        y: Array | None,
        residual: Array | None,
        grad: Array,
        needs: Needs,
        strides: Shape = (),
        into: Into = (),
    ) -> tuple[Array | None, Array | None]:
        """`residual` is C-contiguous, and so is `grad` unless its batch and row `strides` are given."""
        job, y_shape = self.job, self.job.y_shape or ()
        if self.is_large:
            refusals.check_gradients(job, job.x_shape if needs[0] else None, y_shape if needs[1] else None, into=into)
        plan = plans.Plan(None, 0, 0)
        if not self.is_empty:
            is_cut = self.may_cut and not self._has_lost_digits(residual)
            plan = self.backward_plan(threads.team_size(self.backward_cycles), strides or self.dense_strides, is_cut)
        dx = self._sums(into, 0, job.x_shape, plan.copies[0]) if needs[0] else None
        dy = self._sums(into, 1, y_shape, plan.copies[1]) if needs[1] else None
        if plan.team_size:
            kernel = self.backward_kernel((True, True) if y is None else needs)
            arrays = (x, x, grad, residual, dx, dx) if y is None else (x, y, grad, residual, dx, dy)
            threads.run(
                kernel,
                plan.team_size,
                plan.counters,
                plan.encoded,
                *arrays,
                scratch_array(plan.team_size, plan.scratch_bytes),
            )
        return finished(dx, job.x_shape, job.x_type), finished(dy, y_shape, job.y_type or "")


def finished(sums: Array | None, shape: Shape, type_name: str) -> Array | None:
    if sums is None:
        return None
    return narrowed(sums, type_name) if sums.ndim == len(shape) else summed_to(shape, type_name, sums)


_launch = lru_cache(maxsize=1024)(Launch)


def by_address(job: Job) -> Launch:
    """The job for C-contiguous arrays that are given as addresses."""
    x_strides = contiguous_strides(job.x_shape, job.x_type)
    return Launch(job, x_strides[-3:], (contiguous_strides(job.y_shape, job.y_type) or x_strides)[-3:])


def _prepared(job: Job, x: Array, y: Array | None) -> tuple[Launch, Array, Array | None]:
    x, y = matrices(x), None if y is None else matrices(y)
    return _launch(job, x.strides, (x if y is None else y).strides), x, y


def forward(job: Job, x: Array, y: Array | None, keep: bool, into: Into = ()) -> tuple[Array, Array | None]:
    launch, x, y = _prepared(job, x, y)
    return launch.forward(x, y, keep, into)


def backward(
    job: Job, x: Array, y: Array | None, residual: Array | None, grad: Array, needs: Needs, into: Into = ()
) -> tuple[Array | None, Array | None]:
    launch, x, y = _prepared(job, x, y)
    grad = matrices(grad[..., None, :] if job.condensed else grad)
    residual = None if residual is None else np.ascontiguousarray(residual)
    return launch.backward(x, y, residual, grad, (needs[0], needs[1]), outer_strides(grad.strides), into)
