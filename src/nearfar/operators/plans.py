"""Turns shapes and types into a checked job, with the rearrangement that a broadcast needs.

Planning reads no data, so a repeated call finds its plan in a cache.
"""

import operator
from dataclasses import dataclass
from typing import Any

from nearfar.engines.job import Array, Job, Shape
from nearfar.frameworks.dispatch import Framework, remembered
from nearfar.frameworks.folding import Folding, folded
from nearfar.metrics.catalogue import Measure
from nearfar.operators.result_types import Types, resolve_types

_FLOAT_BYTES = {"float16": 2, "bfloat16": 2, "float32": 4}


@dataclass(frozen=True, slots=True)
class Plan:
    job: Job
    result_type: str
    folding: Folding | None = None  # where a broadcast is folded into the rows of an all-pairs job

    @property
    def shape(self) -> Shape:
        return self.folding[2].joined if self.folding else self.job.out_shape

    def run(self, framework: Framework, x: Array, y: Array | None) -> Array:
        if self.folding is None and self.result_type == self.job.working_type:
            return framework.run(self.job, x, y)
        return framework.as_one(Plan._run_in_steps, self, framework)(x, y)

    def _run_in_steps(self, framework: Framework, x: Array, y: Array | None) -> Array:
        job = self.job
        if self.folding is None:
            out = framework.run(job, x, y)
        else:
            for_x, for_y, for_out = self.folding
            out = framework.run(job, for_x.apply(framework.permute, x), for_y.apply(framework.permute, y))
            out = framework.contiguous(for_out.apply(framework.permute, out))
        return out if self.result_type == job.working_type else framework.astype(out, self.result_type)


def _plan(pattern: Any, measure: Measure, types: Types, x: Shape, y: Shape | None, out: Shape, **details: Any) -> Plan:
    details["copied_item_bytes"] = 0 if types.result == types.working else _FLOAT_BYTES[types.result]
    job = Job(pattern, measure.metric, measure.params, x, y, types.x, types.y, types.working, out, **details)
    return Plan(job, types.result)


def normalized_axes(axis: Any, rank: int) -> tuple[int, ...]:
    """`axis` (None, an integer or a tuple of them) as ascending axes from 0."""
    if axis is None:
        return tuple(range(rank))
    try:
        given = [operator.index(one) for one in (axis if isinstance(axis, (tuple, list)) else (axis,))]
    except TypeError:
        raise TypeError(f"axis must be an integer, a tuple of integers or None, got {axis!r}") from None
    if any(not -rank <= one < rank for one in given):
        raise ValueError(f"axis {axis} is out of range for input with {rank} axes")
    axes = tuple(sorted({one % rank for one in given}))
    if len(axes) < len(given):
        raise ValueError(f"axis must name each axis once, got {axis}")
    return axes


def aligned(x: Shape, y: Shape) -> tuple[Shape, Shape]:
    return (1,) * (len(y) - len(x)) + x, (1,) * (len(x) - len(y)) + y


def broadcast(x: Shape, y: Shape, given: tuple[Shape, Shape], names: tuple[str, str] = ("x", "y")) -> Shape:
    if any(a != b and a != 1 and b != 1 for a, b in zip(x, y, strict=True)):
        raise ValueError(f"{names[0]} and {names[1]} must have shapes that broadcast, got {given[0]} and {given[1]}")
    return tuple(b if a == 1 else a for a, b in zip(x, y, strict=True))


def check_sets(x: Shape, y: Shape | None, names: tuple[str, str] = ("x", "y")) -> None:
    for name, shape in zip(names, (x, y), strict=True):
        if shape is not None and len(shape) < 2:
            raise ValueError(f"{name} must have shape (..., rows, features), got {tuple(shape)}")
    if y is not None and y[-1] != x[-1]:
        raise ValueError(
            f"{names[0]} and {names[1]} must have the same number of features, got shapes {tuple(x)} and {tuple(y)}"
        )


def _folded(measure: Measure, types: Types, x: Shape, y: Shape, axes: tuple[int, ...], out: Shape) -> Plan:
    job, folding = folded(_plan("paired", measure, types, x, y, out, axes=axes).job)
    return Plan(job, types.result, folding)


@remembered
def plan_paired(
    framework: Framework,
    measure: Measure,
    x_shape: Shape,
    y_shape: Shape | None,
    x_dtype: Any,
    y_dtype: Any,
    axis: Any,
    keepdims: bool,
    dtype: Any,
    widest: str,
) -> Plan:
    types = resolve_types(framework, x_dtype, y_dtype, dtype, widest)
    x_shape, y_shape = tuple(x_shape), None if y_shape is None else tuple(y_shape)
    x, y = aligned(x_shape, x_shape if y_shape is None else y_shape)
    axes = normalized_axes(axis, len(x))
    if any(x[one] != y[one] for one in axes):
        raise ValueError(f"x and y must have the same length on axis {axis}, got shapes {x_shape} and {y_shape}")
    whole = broadcast(x, y, (x_shape, y_shape or ()))
    out = tuple(1 if one in axes else size for one, size in enumerate(whole) if keepdims or one not in axes)
    if whole not in (x, y):
        return _folded(measure, types, x, y, axes, out)
    return _plan("paired", measure, types, x_shape, y_shape, out, axes=axes)


@remembered
def plan_all_pairs(
    framework: Framework,
    measure: Measure,
    x_shape: Shape,
    y_shape: Shape | None,
    x_dtype: Any,
    y_dtype: Any,
    condensed: bool,
    dtype: Any,
    widest: str,
) -> Plan:
    types = resolve_types(framework, x_dtype, y_dtype, dtype, widest)
    check_sets(x_shape, y_shape)
    x_shape = tuple(x_shape)
    batch, n, d = x_shape[:-2], x_shape[-2], x_shape[-1]
    if y_shape is None:
        out = (*batch, n * (n - 1) // 2) if condensed else (*batch, n, n)
        return _plan("all_pairs", measure, types, x_shape, None, out, condensed=condensed)
    y_shape = tuple(y_shape)
    m = y_shape[-2]
    if y_shape[:-2] == batch:
        return _plan("all_pairs", measure, types, x_shape, y_shape, (*batch, n, m))
    x_batch, y_batch = aligned(batch, y_shape[:-2])
    out = (*broadcast(x_batch, y_batch, (x_shape, y_shape)), n, m)
    return _folded(measure, types, (*x_batch, n, 1, d), (*y_batch, 1, m, d), (len(out),), out)
