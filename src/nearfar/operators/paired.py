"""Operators on matched vectors."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

from nearfar.engines.job import Array, Shape
from nearfar.frameworks.dispatch import adopt, framework_of, led_by
from nearfar.frameworks.folding import Rearrangement
from nearfar.frameworks.replay import replayed
from nearfar.metrics.catalogue import Measure
from nearfar.operators.dask import graphs, holds_dask
from nearfar.operators.measures import named_measure, norm_measure
from nearfar.operators.plans import aligned, normalized_axes, plan_paired
from nearfar.operators.prepared_rows import preparer
from nearfar.operators.result_types import resolve_types

Axis: TypeAlias = int | Sequence[int] | None

_COSINE_SIMILARITY = named_measure("cosine_similarity", {})


def apply_paired(measure: Measure, x: Any, y: Any, axis: Axis, keepdims: bool, dtype: Any) -> Array:
    framework, x, y = adopt(x, y)
    widest = framework.widest_float(x)
    plan = plan_paired(framework, measure, x.shape, y.shape, x.dtype, y.dtype, axis, keepdims, dtype, widest)
    return plan.run(framework, x, y)


def _prepared_paired(
    measure: Measure, params: dict[str, Any], x: Any, y: Any, axis: Axis, keepdims: bool, dtype: Any
) -> Array:
    """The reduced axes are first joined, in their order, as the last one."""
    framework, x, y = adopt(led_by(x, "x", *params.values()), y)
    widest = framework.widest_float(x)
    plan = plan_paired(framework, measure, x.shape, y.shape, x.dtype, y.dtype, axis, keepdims, dtype, widest)
    rank = max(x.ndim, y.ndim)
    axes = normalized_axes(axis, rank)
    kept = [one for one in range(rank) if one not in axes]

    def as_rows(values: Array, shape: Shape) -> Array:
        joined = (*[shape[one] for one in kept], math.prod([shape[one] for one in axes]))
        return Rearrangement(shape, (*kept, *axes), joined).apply(framework.permute, values)

    x, y = map(as_rows, (x, y), aligned(tuple(x.shape), tuple(y.shape)))
    prepare = preparer(framework, measure, params, x, plan.job.working_type)
    return apply_paired(measure, prepare(x), prepare(y), -1, False, dtype).reshape(plan.shape)


@replayed
def paired(
    x: Any,
    y: Any,
    metric: str | None = None,
    *,
    axis: Axis = -1,
    keepdims: bool = False,
    dtype: Any = None,
    **params: Any,
) -> Array:
    """The distance or similarity of each vector in `x` and its match in `y`.

    The vectors lie along `axis`, where the lengths must match; the other axes broadcast.
    `metric` defaults to Euclidean, or to Minkowski when `p` is given.
    """
    if holds_dask(x, y):
        return graphs().paired(x, y, metric, axis, keepdims, dtype, params)
    measure = named_measure(metric, params, *((x, y) if axis in (-1, 1) else ()))
    if measure.preparation:
        return _prepared_paired(measure, params, x, y, axis, keepdims, dtype)
    return apply_paired(measure, x, y, axis, keepdims, dtype)


@replayed
def cosine_similarity(x: Any, y: Any, axis: Axis = -1, *, keepdims: bool = False, dtype: Any = None) -> Array:
    """The cosine of the angle between matched vectors, in [-1, 1]; 0 if either is the zero vector."""
    if holds_dask(x, y):
        return graphs().paired(x, y, "cosine_similarity", axis, keepdims, dtype, {})
    return apply_paired(_COSINE_SIMILARITY, x, y, axis, keepdims, dtype)


@replayed
def vector_norm(x: Any, p: float = 2, axis: Axis = None, *, keepdims: bool = False, dtype: Any = None) -> Array:
    """The p-norm over one axis, several, or by default all.

    `p` is any real number or infinity; 0 counts the non-zeros. Complex input gives a real result.
    """
    if holds_dask(x):
        return graphs().vector_norm(x, p, axis, keepdims, dtype)
    measure = norm_measure(p)
    framework = framework_of(x)
    x = framework.adopt(x, "x")
    if framework.is_complex(x):
        return _complex_norm(x, p, axis, keepdims, dtype)
    widest = framework.widest_float(x)
    plan = plan_paired(framework, measure, x.shape, None, x.dtype, None, axis, keepdims, dtype, widest)
    return plan.run(framework, x, None)


def _complex_norm(x: Array, p: float, axis: Axis, keepdims: bool, dtype: Any) -> Array:
    framework = framework_of(x)
    axes = normalized_axes(axis, x.ndim)
    parts = framework.real_pairs(x)
    if p == 2:
        out = vector_norm(parts, 2, (*axes, x.ndim), keepdims=keepdims, dtype=dtype)
        return out.reshape(out.shape[:-1]) if keepdims else out
    types = resolve_types(framework, parts.dtype, None, dtype, "float64")
    widened = dtype if types.result == "float64" else None
    if p >= 0:
        return vector_norm(vector_norm(parts, 2, -1, dtype=widened), p, axes, keepdims=keepdims, dtype=dtype)
    # This norm is below every modulus, so it may fit where they do not. Half of a modulus always fits.
    largest = vector_norm(parts, math.inf, (*axes, x.ndim), keepdims=True)
    scale = framework.xp.where(largest > 1, 0.5, framework.xp.ones_like(largest))
    out = vector_norm(vector_norm(parts * scale, 2, -1, dtype=widened), p, axes, keepdims=keepdims)
    return framework.astype(framework.contiguous(out / scale.reshape(out.shape)), types.result)
