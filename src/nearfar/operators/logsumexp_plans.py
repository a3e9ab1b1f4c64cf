"""Turns the shapes and types of a log-sum-exp into a checked job."""

import math
import numbers
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from nearfar.engines.job import Array, Job, Shape
from nearfar.frameworks.dispatch import Framework, remembered, takes
from nearfar.frameworks.folding import Rearrangement
from nearfar.metrics.catalogue import Measure, nearest_float
from nearfar.operators.plans import aligned, broadcast, check_sets
from nearfar.operators.result_types import resolve_types

Form: TypeAlias = tuple[Shape, Any]  # an array's shape and dtype

_LARGEST = {name: float(np.finfo(name).max) for name in ("float32", "float64")}
# A repeated side has a gradient for each repeat. Up to this many items, those are not worth splitting a call for.
_SPARE_ITEMS = 1 << 20


def as_number(value: Any, name: str) -> float | None:
    """A scale or a bias that is known on the host, and so has no gradient. None for any other array."""
    if isinstance(value, (float, int)):
        return nearest_float(value)
    if isinstance(value, np.generic) or (type(value) is np.ndarray and value.ndim == 0):
        value = value.item()
    if isinstance(value, numbers.Real):
        return nearest_float(value)
    if not (hasattr(value, "shape") or isinstance(value, (list, tuple))):
        raise TypeError(f"{name} must be a real number or an array, got {value!r}")
    return None


def check_framework(expected: Framework, given: Framework, name: str) -> None:
    if not takes(expected, given):
        raise TypeError(f"{name} must be a number or, like x, an array of {expected.NAME}; got one of {given.NAME}")


def check_number(number: float, name: str, working_type: str) -> None:
    if not (abs(number) <= _LARGEST[working_type] or (name == "bias" and number == -math.inf)):
        expected = "-inf or a finite number" if name == "bias" else "a finite number"
        raise ValueError(f"{name} must be {expected} that fits {working_type}, got {number}")


def _spread(framework: Framework, array: Array, shape: Shape) -> Array:
    return array if array.shape == shape else framework.xp.broadcast_to(array, shape)


def _cut(array: Array | None, axis: int, part: slice) -> Array:
    """Along an axis counted from the last, unless the array broadcasts there."""
    if array is None or array.ndim < -axis or array.shape[axis] == 1:
        return array
    return array[(..., part, *[slice(None)] * (-axis - 1))]


@dataclass(frozen=True, slots=True)
class LogSumExpPlan:
    """Batch axes that only x has become more of its rows. Along any other, what lacks it is repeated as a view."""

    measure: Measure
    job: Job
    shape: Shape
    folding: tuple[Rearrangement, Rearrangement] | None  # for x and the result
    repeats: bool  # whether x or y lacks some of the job's batch axes
    halved: int | None  # a batch axis, from the last, along which repeats would make the gradients too large

    def _in_halves(self, framework: Framework, axis: int, x: Array, y: Array, scale: Array, bias: Array) -> Array:
        job, middle, results = self.job, self.shape[axis - 1] // 2, []
        x, y = framework.astype(x, job.x_type), framework.astype(y, job.y_type or "")
        for half in (slice(middle), slice(middle, None)):
            x_part, y_part, bias_part = _cut(x, axis - 2, half), _cut(y, axis - 2, half), _cut(bias, axis - 1, half)
            sides = (x_part.shape, x.dtype), (y_part.shape, y.dtype)
            bias_form = None if bias is None else (bias_part.shape, bias.dtype)
            plan = plan_logsumexp(framework, self.measure, *sides, None, bias_form, job.working_type)
            results.append(plan.run(framework, x_part, y_part, scale, bias_part))
        return framework.xp.concatenate(results, axis - 1)

    def run(self, framework: Framework, x: Array, y: Array, scale: Array, bias: Array | None) -> Array:
        if self.halved is not None:
            return self._in_halves(framework, self.halved, x, y, scale, bias)
        job, y_shape = self.job, self.job.y_shape or ()
        if self.folding:
            x = self.folding[0].apply(framework.permute, x)
        if self.repeats:
            x = _spread(framework, framework.astype(x, job.x_type), job.x_shape)
            y = _spread(framework, framework.astype(y, job.y_type or ""), y_shape)
        bias = None if bias is None else _spread(framework, bias, y_shape[:-1])
        out = framework.run(job, x, y, _spread(framework, scale, y_shape[:-2]), bias)
        return framework.contiguous(self.folding[1].apply(framework.permute, out)) if self.folding else out


def _columns_shape(y: Shape, bias: Shape) -> Shape:
    """(..., m) for y and the bias together."""
    if bias[-1:] not in ((), (1,), (y[-2],)):
        raise ValueError(f"bias must have one entry for each row of y, got shapes {bias} and {y}")
    return (*broadcast(*aligned(y[:-2], bias[:-1]), (y, bias), ("y", "bias")), y[-2])


@remembered
def plan_logsumexp(
    framework: Framework, measure: Measure, x: Form, y: Form, scale: Form | None, bias: Form | None, widest: str
) -> LogSumExpPlan:
    """`scale` and `bias` are None unless they are arrays."""
    x_type, y_type, working_type, _ = resolve_types(framework, x[1], y[1], None, widest)
    for name, form in (("scale", scale), ("bias", bias)):
        # As in PyTorch's own arithmetic, a 0-d array does not widen the result.
        if form and resolve_types(framework, x[1], form[1], None, widest, ("x", name)).working == "float64" and form[0]:
            working_type = "float64"
    if bias and framework.type_name(bias[1]) == "bool":
        raise TypeError(
            "bias must hold numbers, got dtype bool: to mask rows of y, pass 0 to keep and -inf to leave out"
        )
    x_shape, y_shape, bias_shape = tuple(x[0]), tuple(y[0]), tuple(bias[0]) if bias else ()
    check_sets(x_shape, y_shape)
    if scale and len(scale[0]):
        raise ValueError(f"scale must be a number or a 0-d array, got shape {tuple(scale[0])}")
    (*columns, m), (n, d) = _columns_shape(y_shape, bias_shape), x_shape[-2:]
    broadcast(*aligned(x_shape[:-2], y_shape[:-2]), (x_shape, y_shape))
    x_batch, y_batch = aligned(x_shape[:-2], tuple(columns))
    whole = broadcast(x_batch, y_batch, (x_shape, bias_shape), ("x", "bias"))

    rank, folding = len(whole), None
    own = [axis for axis in range(rank) if y_batch[axis] != whole[axis]]
    rows = n * math.prod([whole[axis] for axis in own])
    x_kept = tuple(1 if axis in own else x_batch[axis] for axis in range(rank))
    y_kept = aligned(y_shape[:-2], y_batch)[0]
    if own:
        order = (*(axis for axis in range(rank) if axis not in own), *own, rank)
        back = tuple(order.index(axis) for axis in range(rank + 1))
        for_x = Rearrangement((*x_batch, n, d), (*order, rank + 1), (*x_kept, rows, d))
        folding = for_x, Rearrangement(tuple((*whole, n)[axis] for axis in order), back, (*whole, n))
    # What is repeated goes in the working type, so that only the sum of its gradient's parts is rounded.
    x_type = x_type if x_kept == y_batch else working_type
    y_type = y_type if y_kept == y_batch else working_type
    shapes = (*y_batch, rows, d), (*y_batch, m, d)
    job = Job("logsumexp", measure.metric, measure.params, *shapes, x_type, y_type, working_type, (*y_batch, rows))
    repeated = [axis for axis in range(rank) if x_kept[axis] != y_batch[axis] or y_kept[axis] != y_batch[axis]]
    given = math.prod(x_shape) + math.prod(y_shape) + math.prod(bias_shape) + math.prod(job.out_shape)
    is_large = repeated and math.prod(shapes[0]) + math.prod(shapes[1]) > 2 * given + _SPARE_ITEMS
    halved = repeated[0] - rank if is_large else None
    return LogSumExpPlan(measure, job, (*whole, n), folding, not x_shape[:-2] == y_shape[:-2] == y_batch, halved)
