"""Fits the axes and strides of a paired job to the kernels' geometry, copying an input only where it must."""

import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nearfar.engines.cpu import host
from nearfar.engines.cpu.copying import c_ordered
from nearfar.engines.job import Array, Job, Shape


class Run(NamedTuple):
    """Axes that step through both inputs as one axis would. Strides are in bytes."""

    length: int
    x_stride: int
    y_stride: int


@dataclass(frozen=True)
class Layout:
    whole: Shape  # the broadcast shape
    order: tuple[int, ...]  # its axes as the kernels go through them, outermost first
    copies: tuple[Shape | None, Shape | None]  # the shape in which each input is first copied, if it is
    is_across: bool
    groups: list[Run]
    pairs: Run
    coordinates: Run

    def copied(self, array: Array, side: int) -> Array:
        shape = self.copies[side]
        if shape is None:
            return array
        return c_ordered(np.broadcast_to(array, self.whole)[tuple(map(slice, shape))].transpose(self.order))

    def extent(self, side: int) -> int:
        """Bytes from an input's first item to the start of the one highest in memory."""
        return sum((run.length - 1) * max(run[1 + side], 0) for run in (*self.groups, self.pairs, self.coordinates))


def _strides(shape: Shape, strides: Shape, whole: Shape) -> Shape:
    missing = (0,) * (len(whole) - len(shape))
    return missing + tuple(stride if length > 1 else 0 for length, stride in zip(shape, strides, strict=True))


def _dense_strides(shape: Shape, order: tuple[int, ...], item_bytes: int) -> Shape:
    return tuple(item_bytes * math.prod(shape[a] for a in order[order.index(axis) + 1 :]) for axis in range(len(shape)))


def contiguous_strides(shape: Shape | None, type_name: str | None) -> Shape:
    return _dense_strides(shape, tuple(range(len(shape))), host.ITEM_BYTES[type_name]) if shape and type_name else ()


def _runs(axes: list[int], whole: Shape, x: Shape, y: Shape) -> list[Run]:
    runs: list[Run] = []
    for axis in axes:
        length = whole[axis]
        if runs and runs[-1][1:] == (x[axis] * length, y[axis] * length):
            length *= runs.pop().length
        runs.append(Run(length, x[axis], y[axis]))
    return runs


def _fitted(
    job: Job, whole: Shape, order: tuple[int, ...], strides: list[Shape], copied: tuple[bool, bool]
) -> Layout | None:
    """The layout in this order of the axes, if the reduced ones make one run and the innermost is contiguous."""
    moving = [axis for axis in order if whole[axis] != 1]
    is_across = bool(moving) and moving[-1] not in job.axes
    items = [host.ITEM_BYTES[name] if name else 0 for name in (job.x_type, job.y_type)]
    copies: list[Shape | None] = [None, None]
    strides = list(strides)
    for side in itertools.compress((0, 1), copied):
        # An outer axis that is broadcast stays so.
        inner = list(itertools.takewhile(lambda axis: axis not in job.axes, reversed(moving)))
        shape = tuple(
            n if strides[side][axis] or axis in job.axes or axis in inner else 1 for axis, n in enumerate(whole)
        )
        copies[side], strides[side] = shape, _strides(shape, _dense_strides(shape, order, items[side]), whole)
    kept = _runs([axis for axis in moving if axis not in job.axes], whole, *strides) or [Run(1, *items)]
    reduced = _runs([axis for axis in moving if axis in job.axes], whole, *strides) or [Run(1, *items)]
    if len(reduced) > 1 or list((kept if is_across else reduced)[-1][1:]) != items:
        return None
    return Layout(whole, order, (copies[0], copies[1]), is_across, kept[:-1], kept[-1], reduced[0])


def _copied_items(layout: Layout) -> int:
    return sum(math.prod(shape) for shape in layout.copies if shape)


def find_layout(job: Job, x_strides: Shape, y_strides: Shape) -> Layout:
    """For a job with at least one pair and one coordinate."""
    y_shape = job.y_shape or ()
    whole = np.broadcast_shapes(job.x_shape, y_shape)
    strides = [_strides(job.x_shape, x_strides, whole), _strides(y_shape, y_strides, whole)]
    lead = strides[math.prod(y_shape) > math.prod(job.x_shape)]
    in_memory = tuple(sorted(range(len(whole)), key=lambda axis: -abs(lead[axis]) or -math.inf))
    reduced_last = tuple(sorted(in_memory, key=lambda axis: axis in job.axes))
    has_y = job.y_shape is not None
    candidates = (
        _fitted(job, whole, order, strides, copied)
        for copied in ((False, False), (False, has_y), (True, False), (True, has_y))
        for order in (in_memory, reduced_last)
    )
    first = next(filter(None, candidates))
    # A copy spells out whatever is broadcast on its inner axes, so another order may need a far smaller one.
    return first if first.copies == (None, None) else min([first, *filter(None, candidates)], key=_copied_items)
