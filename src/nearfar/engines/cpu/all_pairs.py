"""All pairs of rows: brings the arrays into the kernels' form, and runs the plans."""

import math
from collections.abc import Callable
from functools import cache, cached_property, lru_cache, partial

import numpy as np

from nearfar.engines.cpu import all_pairs_plans as plans
from nearfar.engines.cpu import threads
from nearfar.engines.cpu.all_pairs_backward import all_pairs_backward
from nearfar.engines.cpu.all_pairs_forward import all_pairs_forward
from nearfar.engines.cpu.gradients import narrowed, storage
from nearfar.engines.cpu.kernel import compiled, scratch_array
from nearfar.engines.cpu.matrices import CONDENSED, FULL, MIRRORED, Sizes
from nearfar.engines.cpu.paired import summed_to
from nearfar.engines.job import Array, Job, Shape


def _matrices(array: Array) -> Array:
    """The array with at most one batch axis, and with contiguous rows."""
    if array.ndim > 3:
        array = array.reshape(math.prod(array.shape[:-2]), *array.shape[-2:])
    if array.strides[-1] == array.itemsize or array.shape[-1] == 1:
        return array
    # What is broadcast, as the gradient of a sum is, stays so.
    distinct = array[tuple(slice(None if stride else 1) for stride in array.strides[:-1])]
    return np.broadcast_to(np.ascontiguousarray(distinct), array.shape)


def _outer_strides(strides: Shape) -> tuple[int, int]:
    return strides[0] if len(strides) == 3 else 0, strides[-2]


class _Launch:
    """All that follows from a job and its inputs' strides."""

    def __init__(self, job: Job, x_strides: Shape, y_strides: Shape) -> None:
        self.job, self.dtype = job, np.dtype(job.working_type)
        entries = FULL if job.y_shape else CONDENSED if job.condensed else MIRRORED
        *batch, n, d = job.x_shape
        m = (job.y_shape or job.x_shape)[-2]
        self.sizes = Sizes(math.prod(batch), n, m, d, entries, *_outer_strides(x_strides), *_outer_strides(y_strides))
        self.variant = job.metric, job.working_type, job.x_type, job.y_type or job.x_type
        self.forward_cycles = plans.forward_cycles(job, self.sizes)
        self.backward_cycles = plans.backward_cycles(job, self.sizes)
        self.forward_plan = cache(partial(plans.plan_forward, job, self.sizes))
        self.backward_plan = lru_cache(maxsize=8)(partial(plans.plan_backward, job, self.sizes))

    @cached_property
    def forward_kernel(self) -> Callable[..., None]:
        return compiled(all_pairs_forward, *self.variant)


_launch = lru_cache(maxsize=1024)(_Launch)


def forward(job: Job, x: Array, y: Array | None, keep: bool) -> tuple[Array, Array | None]:
    x = _matrices(x)
    y = x if y is None else _matrices(y)
    launch = _launch(job, x.strides, y.strides)
    out = np.empty(job.out_shape, launch.dtype)
    if out.size:
        plan = launch.forward_plan(threads.team_size(launch.forward_cycles))
        scratch = scratch_array(plan.team_size, plan.scratch_bytes)
        if plan.team_size == 1:
            launch.forward_kernel(None, plan.encoded, x, y, out, scratch, None, None, None)
        else:
            threads.run(launch.forward_kernel, plan.team_size, 0, plan.encoded, x, y, out, scratch, None, None, None)
    return out, out if keep and job.metric.recover else None


def backward(
    job: Job, x: Array, y: Array | None, residual: Array | None, grad: Array, needs: tuple[bool, bool]
) -> tuple[Array | None, Array | None]:
    inputs = (job.x_shape, job.x_type), (job.y_shape or (), job.y_type or "")
    if not grad.size or not x.size:
        dx, dy = (
            np.zeros(shape, storage(kind)) if needed else None
            for needed, (shape, kind) in zip(needs, inputs, strict=True)
        )
        return dx, dy
    rows = _matrices(x)
    columns = rows if y is None else _matrices(y)
    grad = _matrices(grad[..., None, :] if job.condensed else grad)
    launch = _launch(job, rows.strides, columns.strides)
    plan = launch.backward_plan(threads.team_size(launch.backward_cycles), _outer_strides(grad.strides))
    sums = [
        np.empty((copies, *shape), launch.dtype) if needed else None
        for needed, copies, (shape, _) in zip(needs, plan.copies, inputs, strict=True)
    ]
    kernel = compiled(all_pairs_backward, *launch.variant, (True, True) if y is None else tuple(needs))
    residual = residual if residual is None else np.ascontiguousarray(residual)
    scratch = scratch_array(plan.team_size, plan.scratch_bytes)
    arrays = rows, columns, grad, residual, sums[0], sums[y is not None], scratch
    threads.run(kernel, plan.team_size, plan.counters, plan.encoded, *arrays)
    dx, dy = (
        None if total is None else narrowed(total[0], kind) if len(total) == 1 else summed_to(shape, kind, total)
        for total, (shape, kind) in zip(sums, inputs, strict=True)
    )
    return dx, dy
