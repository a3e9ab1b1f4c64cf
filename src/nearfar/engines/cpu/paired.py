"""Matched vectors: plans the kernels' work, and makes their arrays."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from nearfar.engines import refusals
from nearfar.engines.cpu import host, threads
from nearfar.engines.cpu.costs import cycles_per_vector
from nearfar.engines.cpu.gradients import narrowed, storage
from nearfar.engines.cpu.kernel import compiled, encode_plan, kept_property
from nearfar.engines.cpu.paired_kernels import Geometry, paired_backward, paired_forward, unit_capacity
from nearfar.engines.cpu.paired_layout import Layout, Run, contiguous_strides, find_layout
from nearfar.engines.cpu.results import Into, result_array
from nearfar.engines.job import Array, Job, Needs, Shape
from nearfar.metrics.catalogue import METRICS
from nearfar.metrics.definition import Params, Value, Values

# Items of one input in a task: enough to hide claiming it, and to keep the prefetcher running.
_LEAST_TASK_ITEMS, _MOST_TASK_ITEMS = 1 << 13, 1 << 18
# The tasks that a job is cut into, size allowing, so that threads finish together.
_TASKS = 64
# Reading an input from the outer caches or memory, and folding and finishing a pair.
_CYCLES_PER_BYTE, _CYCLES_PER_PAIR = 0.05, 4


def _coordinate(x: Value, y: Value, scales: Values, params: Params) -> Values:
    return (x,)


_SUM = replace(METRICS["cityblock"], name="sum", terms=_coordinate)


def _geometry(layout: Layout, working_type: str) -> Geometry:
    lanes, capacity = host.lane_count(working_type), unit_capacity(working_type)
    group_pairs, d = layout.pairs.length, layout.coordinates.length
    groups = math.prod(group.length for group in layout.groups)
    task_items = min(max(groups * group_pairs * d // _TASKS, _LEAST_TASK_ITEMS), _MOST_TASK_ITEMS)
    wanted = capacity if layout.is_across else min(max(task_items // max(d, 1), 1), capacity // 4)
    unit_pairs = -(-group_pairs // -(-group_pairs // wanted))
    if unit_pairs > lanes:
        unit_pairs = -(-unit_pairs // lanes) * lanes
    group_units = -(-group_pairs // unit_pairs)
    units, unit_items = groups * group_units, max(unit_pairs * d, 1)
    pieces = min(unit_items // task_items, _TASKS // units, d // lanes)
    piece_length = -(-d // (pieces * lanes)) * lanes if pieces > 1 else max(d, 1)
    pieces = max(-(-d // piece_length), 1)
    return Geometry(
        layout.is_across,
        *layout.coordinates,
        *layout.pairs,
        group_axes=len(layout.groups),
        pairs=groups * group_pairs,
        unit_pairs=unit_pairs,
        group_units=group_units,
        units=units,
        task_units=max(task_items // unit_items, 1) if pieces == 1 else 1,
        pieces=pieces,
        piece_length=piece_length,
        x_extent=layout.extent(0),
        y_extent=layout.extent(1),
    )


class _Gradient(NamedTuple):
    """An array of the broadcast shape as the backward kernel writes it, and the input whose gradient it holds."""

    written_shape: Shape
    written_type: str
    order: tuple[int, ...] | None  # the transposition to the broadcast shape, if one is needed
    shape: Shape
    type_name: str

    def finished(self, written: Array) -> Array:
        whole = written if self.order is None else written.transpose(self.order)
        if whole.shape == self.shape:
            return whole
        return (
            whole.reshape(self.shape)
            if whole.size == math.prod(self.shape)
            else summed_to(self.shape, self.type_name, whole)
        )


class Launch:
    """All that follows from a job and its inputs' strides. If `is_direct`, addresses may stand for arrays."""

    def __init__(self, job: Job, x_strides: Shape, y_strides: Shape) -> None:
        self.job, self.dtype, lanes = job, np.dtype(job.working_type), host.lane_count(job.working_type)
        if 0 in job.x_shape or 0 in (job.y_shape or ()):
            whole = np.broadcast_shapes(job.x_shape, job.y_shape or ())
            pairs = Run(max(math.prod(job.out_shape), 1), 0, 0)
            self.layout = Layout(whole, tuple(range(len(whole))), (None, None), False, [], pairs, Run(0, 0, 0))
        else:
            self.layout = find_layout(job, x_strides, y_strides)
        layout = self.layout
        self.geometry = geometry = _geometry(layout, job.working_type)
        tasks = -(-geometry.units // geometry.task_units) * geometry.pieces if math.prod(job.out_shape) else 0
        self.plan = encode_plan(tasks, job.params, geometry, layout.groups[::-1])
        item_bytes = sum(host.ITEM_BYTES[name] for name in (job.x_type, job.y_type) if name)
        per_item = item_bytes * _CYCLES_PER_BYTE + cycles_per_vector(job.metric) / lanes
        self.cycles = geometry.pairs * (geometry.d * per_item + _CYCLES_PER_PAIR)
        self.kept_axes = [axis for axis in layout.order if axis not in job.axes and layout.whole[axis] != 1]
        self.in_order = self.kept_axes == sorted(self.kept_axes)
        self.is_direct = self.in_order and layout.copies == (None, None)
        is_serial = geometry.pieces == 1 and (tasks == 1 or self.cycles < threads.LEAST_SHARED_CYCLES)
        self.is_large = refusals.is_large(job)
        self.is_bare = is_serial and self.is_direct
        self.state_shape, self.backward_route = job.residual_shape, cache(self._backward_route)

    @kept_property
    def forward_kernel(self) -> Callable[..., None]:
        job = self.job
        return compiled(paired_forward, job.metric, job.working_type, job.x_type, job.y_type)

    def _run(self, kernel: Callable[..., None], x: Array, y: Array, *arrays: Array) -> None:
        counters = self.geometry.units if self.geometry.pieces > 1 else 0
        x, y = self.layout.copied(x, 0), self.layout.copied(y, 1)
        threads.run(kernel, threads.team_size(self.cycles), counters, self.plan, x, y, *arrays)

    def _reordered(self, per_pair: Array, for_kernel: bool) -> Array:
        """Items for each pair, taken from the result's order to the kernels' or back."""
        if per_pair is None or self.in_order:
            return per_pair
        given, wanted = (sorted(self.kept_axes), self.kept_axes)[:: 1 if for_kernel else -1]
        split = per_pair.reshape(-1, *(self.layout.whole[axis] for axis in given))
        return split.transpose(0, *(1 + given.index(axis) for axis in wanted)).copy().reshape(per_pair.shape)

    def forward(self, x: Array, y: Array | None, keep: bool, into: Into = ()) -> tuple[Array, Array | None]:
        if self.is_large:
            refusals.check_result(self.job, keep, copies=1 if self.in_order else 2, into=into)
        out = result_array(into, 0, self.job.out_shape, self.dtype)
        state = result_array(into, 1, self.state_shape, self.dtype) if keep and self.state_shape else None
        if self.is_bare:
            self.forward_kernel(None, self.plan, x, y, out, state, None, None, None)
            return out, state
        job, geometry, partial = self.job, self.geometry, None
        if geometry.pieces > 1:
            length = geometry.unit_pairs + host.lane_count(job.working_type)
            partial = np.empty(geometry.units * geometry.pieces * job.metric.state_count * length, self.dtype)
        self._run(self.forward_kernel, x, y, out, state, partial, None, None)
        return self._reordered(out, for_kernel=False), self._reordered(state, for_kernel=False)

    def _gradient(self, shape: Shape, type_name: str) -> _Gradient:
        whole, order, reduced = self.layout.whole, self.layout.order, self.job.axes
        kept = [axis for axis in order if axis not in reduced]
        split = len(kept)
        while self.layout.is_across and math.prod(whole[axis] for axis in kept[split:]) < self.layout.pairs.length:
            split -= 1
        written = [*kept[:split], *(axis for axis in order if axis in reduced), *kept[split:]]
        moving = [axis for axis in written if whole[axis] != 1]
        written_type = type_name if math.prod(shape) == math.prod(whole) else self.job.working_type
        if moving == sorted(moving):
            return _Gradient(whole, written_type, None, shape, type_name)
        back = tuple(written.index(axis) for axis in range(len(whole)))
        return _Gradient(tuple(whole[axis] for axis in written), written_type, back, shape, type_name)

    def _backward_route(self, needs: Needs) -> tuple[Callable[..., None], _Gradient | None, _Gradient | None]:
        job = self.job
        for_x = self._gradient(job.x_shape, job.x_type) if needs[0] else None
        for_y = self._gradient(job.y_shape or (), job.y_type or "") if needs[1] else None
        types = (one and one.written_type for one in (for_x, for_y))
        return compiled(paired_backward, job.metric, job.working_type, job.x_type, job.y_type, *types), for_x, for_y

    def backward(
        self, x: Array, y: Array | None, residual: Array | None, grad: Array, needs: Needs, into: Into = ()
    ) -> tuple[Array | None, Array | None]:
        """`residual` and `grad` are C-contiguous."""
        kernel, for_x, for_y = self.backward_route(needs)
        if self.is_large:
            refusals.check_gradients(self.job, *(one and one.written_shape for one in (for_x, for_y)), into=into)
        dx = for_x and result_array(into, 0, for_x.written_shape, storage(for_x.written_type))
        dy = for_y and result_array(into, 1, for_y.written_shape, storage(for_y.written_type))
        if self.is_bare:
            kernel(None, self.plan, x, y, grad, residual, dx, dy, None)
        else:
            self._run(kernel, x, y, self._reordered(grad, True), self._reordered(residual, True), dx, dy, None)
        return for_x and for_x.finished(dx), for_y and for_y.finished(dy)


_launch = lru_cache(maxsize=1024)(Launch)


def by_address(job: Job) -> Launch | None:
    """The job for C-contiguous arrays that are given as addresses, unless it would copy one."""
    launch = Launch(job, contiguous_strides(job.x_shape, job.x_type), contiguous_strides(job.y_shape, job.y_type))
    return launch if launch.is_direct else None


def forward(job: Job, x: Array, y: Array | None, keep: bool, into: Into = ()) -> tuple[Array, Array | None]:
    return _launch(job, x.strides, () if y is None else y.strides).forward(x, y, keep, into)


def backward(
    job: Job, x: Array, y: Array | None, residual: Array | None, grad: Array, needs: Needs, into: Into = ()
) -> tuple[Array | None, Array | None]:
    launch = _launch(job, x.strides, () if y is None else y.strides)
    residual = None if residual is None else np.ascontiguousarray(residual)
    return launch.backward(x, y, residual, np.ascontiguousarray(grad), (needs[0], needs[1]), into)


@lru_cache(maxsize=1024)
def _summing_job(whole: Shape, shape: Shape, working_type: str) -> Job:
    aligned = (1,) * (len(whole) - len(shape)) + shape
    axes = tuple(axis for axis, length in enumerate(aligned) if length != whole[axis])
    return Job("paired", _SUM, Params(), whole, None, working_type, None, working_type, shape, axes)


def summed_to(shape: Shape, type_name: str, gradient: Array) -> Array:
    """A gradient of the working type, summed over the axes on which its input was broadcast."""
    job = _summing_job(gradient.shape, shape, gradient.dtype.name)
    return narrowed(forward(job, gradient, None, False)[0], type_name)
