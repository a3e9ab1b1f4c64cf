"""A job's arithmetic, counted by running its metric's own definition on values that record it.

Only what is done for every coordinate counts, as on ordinary data, where each scale is 1. Any
operation is one flop, be it an addition, a comparison or a power.
"""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from nearfar.engines.job import Job, Needs
from nearfar.metrics.binding import bind
from nearfar.metrics.definition import Product

_PER_PAIR = 0.5  # stands for any value that does not depend on the coordinate, and is neither 0 nor 1


class _Recorded:
    """A value of one coordinate, which knows the operations that made it."""

    def __init__(self, operations: frozenset[object] = frozenset()) -> None:
        self.operations = operations

    def __mul__(self, other: Any) -> Any:
        return self if isinstance(other, float) and other == 1 else _operation(self, other)

    def __add__(self, other: Any) -> Any:
        return self if isinstance(other, float) and other == 0 else _operation(self, other)

    def _other(self, *other: Any) -> Any:
        return _operation(self, *other)

    __truediv__ = __rmul__ = __mul__
    __sub__ = __radd__ = __add__
    __neg__ = __rsub__ = __rtruediv__ = __lt__ = __le__ = __gt__ = __ge__ = __and__ = __or__ = _other
    __eq__ = __ne__ = _other


def _operations(values: Iterable[Any]) -> frozenset[object]:
    return frozenset().union(*(value.operations for value in values if isinstance(value, _Recorded)))


def _operation(*operands: Any) -> Any:
    if not any(isinstance(operand, _Recorded) for operand in operands):
        return _PER_PAIR
    return _Recorded(_operations(operands) | {object()})


class _RecordingOps:
    def divide(self, numerator: Any, denominator: Any) -> Any:
        return numerator / denominator

    def __getattr__(self, name: str) -> Any:
        return _operation


def _per_coordinate(job: Job, function: Any, *state: Any) -> tuple[Any, ...]:
    x = _Recorded() if job.metric.width == 1 else (_Recorded(), _Recorded())
    y = 0.0 if job.pattern == "paired" and job.y_shape is None else x
    return tuple(bind(function, {"ops": _RecordingOps()})(x, y, *state, job.params))


def _coordinates(job: Job) -> int:
    """Of all the pairs together. One set against itself has a triangle of them."""
    if job.pattern == "paired":
        return math.prod(np.broadcast_shapes(job.x_shape, job.y_shape or ()))
    *batch, n, d = job.x_shape
    is_mirrored = job.y_shape is None and not job.condensed
    return d * (math.prod(batch) * n * (n + 1) // 2 if is_mirrored else math.prod(job.out_shape))


def forward_flops(job: Job) -> int:
    metric, scaling = job.metric, job.metric.scaling
    if job.pattern == "all_pairs" and metric.product is Product.ANGLE:
        # A square, a sum and a product make each row a unit vector; each pair is then a dot product.
        return 3 * sum(math.prod(shape) for shape in (job.x_shape, job.y_shape) if shape) + 2 * _coordinates(job)
    if scaling and scaling.suspect is None:
        folded = _per_coordinate(job, scaling.sizes)
    else:
        folded = _per_coordinate(job, metric.terms, (1.0,) * metric.scale_count)
    return (len(_operations(folded)) + len(folded)) * _coordinates(job)


def backward_flops(job: Job, needs: Needs = (True, True)) -> int:
    """Of a paired job whose state is known."""
    metric, scales = job.metric, (1.0,) * job.metric.scale_count
    weights = bind(metric.weights, {"ops": _RecordingOps()})(
        _PER_PAIR, (_PER_PAIR,) * metric.total_count, scales, job.params
    )
    slopes = _per_coordinate(job, metric.slopes, (_PER_PAIR,) * len(weights), scales)
    return len(_operations(slope for slope, is_needed in zip(slopes, needs, strict=True) if is_needed)) * _coordinates(
        job
    )
