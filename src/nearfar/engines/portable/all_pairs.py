"""Every pair of rows, as x of shape (d, ..., n, 1) against y of shape (d, ..., 1, m)."""

from collections.abc import Callable

from nearfar.engines import refusals
from nearfar.engines.job import Array, Job, Needs
from nearfar.engines.portable import triangles
from nearfar.engines.portable.pairs import Pairs
from nearfar.metrics.definition import Values


def as_columns(pairs: Pairs, values: Array) -> Array:
    """(..., n, d) as (d, ..., n), copied so that a tile reads whole cache lines."""
    last = len(values.shape) - 1
    return pairs.arrays.contiguous(pairs.arrays.permute(values, (last, *range(last))))


def restored(pairs: Pairs, gradient: Array, like: Array, type_name: str) -> Array:
    *rows, d = like.shape
    moved = pairs.arrays.permute(gradient.reshape((d, *rows)), (*range(1, len(rows) + 1), 0))
    return pairs.delivered(moved, like.shape, type_name)


def _every_pair(pairs: Pairs, compute: Callable[[Array, Array], Values], x: Array, y: Array | None) -> Array:
    def block(x: Array, y: Array) -> Array:
        return compute(*triangles.crossed(x, y))[0]

    if y is not None:
        out = block(as_columns(pairs, x), as_columns(pairs, y))
    elif pairs.job.condensed:
        out = triangles.condensed(pairs, block, as_columns(pairs, x), x.shape[-2])
    else:
        out = triangles.mirrored(pairs, block, as_columns(pairs, x))
    return pairs.delivered(out, pairs.job.out_shape, pairs.job.working_type)


def forward(job: Job, x: Array, y: Array | None, keep: bool, tiled: bool = True) -> tuple[Array, Array | None]:
    if tiled and refusals.is_on_host(x):
        refusals.check_result(job, keep, copies=2)  # in tiles, and joined
    pairs = Pairs(job, x, y, tiled=tiled)
    out = _every_pair(pairs, pairs.values, x, y)
    return out, out if keep and job.residual_shape is not None else None


def tangent(job: Job, x: Array, y: Array | None, tiled: bool = True) -> Array:
    pairs = Pairs(job, x, y, tiled=tiled)
    return _every_pair(pairs, pairs.tangents, x, y)


def backward(
    job: Job, x: Array, y: Array | None, residual: Array | None, grad: Array, needs: Needs, tiled: bool = True
) -> tuple[Array | None, Array | None]:
    pairs = Pairs(job, x, y, grad, tiled=tiled)
    grad, *kept = (one.reshape((1, *job.out_shape)) for one in (grad, residual) if one is not None)
    columns = as_columns(pairs, x)
    if y is None:
        if not needs[0]:
            return None, None
        with pairs.arrays.quiet():
            if job.condensed:
                dx = triangles.condensed_gradient(pairs, columns, x.shape[-2], (grad, *kept))
            else:
                dx = triangles.strip_gradient(pairs, columns, x.shape[-2], (grad, *kept))
        return restored(pairs, dx, x, job.x_type), None
    found = iter(pairs.gradients(*triangles.crossed(columns, as_columns(pairs, y)), grad, tuple(kept), needs))
    dx = restored(pairs, next(found), x, job.x_type) if needs[0] else None
    return dx, restored(pairs, next(found), y, job.y_type or "") if needs[1] else None
