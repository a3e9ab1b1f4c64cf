"""Matched vectors: plans the kernels' work, and makes their arrays."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, lru_cache

import numpy as np

from nearfar.engines.cpu import host, threads
from nearfar.engines.cpu.costs import cycles_per_vector
from nearfar.engines.cpu.gradients import narrowed, storage
from nearfar.engines.cpu.kernel import compiled, encode_plan
from nearfar.engines.cpu.paired_kernels import Geometry, paired_backward, paired_forward, unit_capacity
from nearfar.engines.cpu.paired_layout import Layout, Run, find_layout
from nearfar.engines.job import Array, Job, Shape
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


class _Launch:
    """All that follows from a job and its inputs' strides."""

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
        self.is_small = geometry.pieces == 1 and (tasks == 1 or self.cycles < threads.LEAST_SHARED_CYCLES)

    @cached_property
    def forward_kernel(self) -> Callable[..., None]:
        job = self.job
        return compiled(paired_forward, job.metric, job.working_type, job.x_type, job.y_type)

    def run(self, kernel: Callable[..., None], x: Array, y: Array, *arrays: Array) -> None:
        x, y = self.layout.copied(x, 0), self.layout.copied(y, 1)
        if self.is_small:
            kernel(None, self.plan, x, y, *arrays)
        else:
            counters = self.geometry.units if self.geometry.pieces > 1 else 0
            threads.run(kernel, threads.team_size(self.cycles), counters, self.plan, x, y, *arrays)

    def reordered(self, per_pair: Array, for_kernel: bool) -> Array:
        """Items for each pair, taken from the result's order to the kernels' or back."""
        if per_pair is None or self.in_order:
            return per_pair if per_pair is None else np.asarray(per_pair, order="C")
        given, wanted = (sorted(self.kept_axes), self.kept_axes)[:: 1 if for_kernel else -1]
        split = per_pair.reshape(-1, *(self.layout.whole[axis] for axis in given))
        return split.transpose(0, *(1 + given.index(axis) for axis in wanted)).copy().reshape(per_pair.shape)

    def empty_gradient(self, type_name: str) -> Array:
        """An array of the broadcast shape, laid out as the backward kernel writes it."""
        whole, order, reduced = self.layout.whole, self.layout.order, self.job.axes
        kept = [axis for axis in order if axis not in reduced]
        split = len(kept)
        while self.layout.is_across and math.prod(whole[axis] for axis in kept[split:]) < self.layout.pairs.length:
            split -= 1
        written = [*kept[:split], *(axis for axis in order if axis in reduced), *kept[split:]]
        gradient = np.empty([whole[axis] for axis in written], storage(type_name))
        return gradient.transpose([written.index(axis) for axis in range(len(whole))])


_launch = lru_cache(maxsize=1024)(_Launch)


def forward(job: Job, x: Array, y: Array | None, keep: bool) -> tuple[Array, Array | None]:
    launch = _launch(job, x.strides, () if y is None else y.strides)
    out = np.empty(job.out_shape, launch.dtype)
    state = np.empty(shape, launch.dtype) if keep and (shape := job.residual_shape) else None
    if launch.is_small and launch.is_direct:
        launch.forward_kernel(None, launch.plan, x, y, out, state, None, None, None)
        return out, state
    geometry, partial = launch.geometry, None
    if geometry.pieces > 1:
        length = geometry.unit_pairs + host.lane_count(job.working_type)
        partial = np.empty(geometry.units * geometry.pieces * job.metric.state_count * length, launch.dtype)
    launch.run(launch.forward_kernel, x, y, out, state, partial, None, None)
    return launch.reordered(out, for_kernel=False), launch.reordered(state, for_kernel=False)


@lru_cache(maxsize=1024)
def _summing_job(whole: Shape, shape: Shape, working_type: str) -> Job:
    aligned = (1,) * (len(whole) - len(shape)) + shape
    axes = tuple(axis for axis, length in enumerate(aligned) if length != whole[axis])
    return Job("paired", _SUM, Params(), whole, None, working_type, None, working_type, shape, axes)


def summed_to(shape: Shape, type_name: str, gradient: Array) -> Array:
    """A gradient of the working type, summed over the axes on which its input was broadcast."""
    job = _summing_job(gradient.shape, shape, gradient.dtype.name)
    return narrowed(forward(job, gradient, None, False)[0], type_name)


def backward(
    job: Job, x: Array, y: Array | None, residual: Array | None, grad: Array, needs: tuple[bool, bool]
) -> tuple[Array | None, Array | None]:
    launch = _launch(job, x.strides, () if y is None else y.strides)
    inputs = (job.x_shape, job.x_type), (job.y_shape or (), job.y_type or "")
    size = math.prod(launch.layout.whole)
    types = [
        (kind if math.prod(shape) == size else job.working_type) if needed else None
        for needed, (shape, kind) in zip(needs, inputs, strict=True)
    ]
    wholes = [launch.empty_gradient(kind) if kind else None for kind in types]
    kernel = compiled(paired_backward, job.metric, job.working_type, job.x_type, job.y_type, *types)
    launch.run(kernel, x, y, launch.reordered(grad, True), launch.reordered(residual, True), *wholes, None)
    dx, dy = (
        whole if whole is None else whole.reshape(shape) if math.prod(shape) == size else summed_to(shape, kind, whole)
        for whole, (shape, kind) in zip(wholes, inputs, strict=True)
    )
    return dx, dy
