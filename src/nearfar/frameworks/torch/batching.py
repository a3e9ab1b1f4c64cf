"""`vmap` as one larger job, so that a batch runs on the same kernels as a single call."""

from dataclasses import replace
from typing import Any

import torch

from nearfar.engines.job import Array, Job
from nearfar.frameworks.folding import Folding, folded


def in_front(tensor: Array | None, axis: int | None, size: int, place: int = 0) -> Array:
    """The tensor with its batch axis at `place`. One that has none is repeated `size` times, as a view."""
    if tensor is None:
        return None
    if axis is not None:
        return tensor.movedim(axis, place)
    return tensor.unsqueeze(place).expand(*tensor.shape[:place], size, *tensor.shape[place:])


def batched(job: Job, size: int, x: Array, y: Array | None, *rest: Array | None) -> tuple[Job, tuple[Array, ...]]:
    """The job for inputs with a batch axis in front, and those inputs, x and y with one rank."""
    rank = max(x.ndim, 0 if y is None else y.ndim)
    x, y = (
        one if one is None else one.reshape(one.shape[0], *(1,) * (rank - one.ndim), *one.shape[1:]) for one in (x, y)
    )
    shapes: dict[str, Any] = {"x_shape": tuple(x.shape), "y_shape": None if y is None else tuple(y.shape)}
    whole = replace(job, **shapes, out_shape=(size, *job.out_shape), axes=tuple(axis + 1 for axis in job.axes))
    return whole, (x, y, *rest)


def with_more_rows(job: Job, x: Array, axis: int) -> tuple[Job, Array]:
    """For a log-sum-exp in which only x is mapped, the job that takes all its rows at once, and those rows."""
    rows = x.movedim(axis, -3).flatten(-3, -2)
    return replace(job, x_shape=tuple(rows.shape), out_shape=tuple(rows.shape[:-1])), rows


def as_all_pairs(job: Job) -> tuple[Job, Folding] | None:
    """For a batched job in which neither input covers the other, the job that repeats neither."""
    x, y = job.x_shape, job.y_shape
    if y is None:
        return None
    if job.pattern == "paired":
        return None if torch.broadcast_shapes(x, y) in (x, y) else folded(job)
    if x[0] == y[0]:
        return None
    crossed: dict[str, Any] = {"x_shape": (*x[:-1], 1, x[-1]), "y_shape": (*y[:-2], 1, *y[-2:])}
    return folded(replace(job, pattern="paired", **crossed, axes=(len(x),)))
