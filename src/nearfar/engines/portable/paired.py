"""Matched vectors. The reduced axes are moved to the front and joined, as `Pairs` wants them."""

import math

from nearfar.engines import refusals
from nearfar.engines.job import Array, Job, Needs, Shape
from nearfar.engines.portable.pairs import Pairs
from nearfar.engines.portable.tiles import common_shape


def _order(job: Job) -> tuple[int, ...]:
    rank = max(len(job.x_shape), len(job.y_shape or ()))
    return (*job.axes, *(axis for axis in range(rank) if axis not in job.axes))


def _padded(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + tuple(shape)


def _arranged(pairs: Pairs, x: Array, y: Array | None) -> tuple[Array, Array]:
    order, count = _order(pairs.job), len(pairs.job.axes)

    def arrange(values: Array) -> Array:
        moved = pairs.arrays.permute(values.reshape(_padded(values.shape, len(order))), order)
        return moved.reshape((math.prod(moved.shape[:count]), *moved.shape[count:]))

    x = arrange(x)
    return x, pairs.arrays.full(x, (1,) * len(x.shape), 0.0) if y is None else arrange(y)


def _restored(pairs: Pairs, gradient: Array, shape: Shape, type_name: str) -> Array:
    order = _order(pairs.job)
    padded = _padded(shape, len(order))
    moved = gradient.reshape(tuple(padded[axis] for axis in order))
    return pairs.delivered(pairs.arrays.permute(moved, tuple(map(order.index, sorted(order)))), shape, type_name)


def forward(job: Job, x: Array, y: Array | None, keep: bool, tiled: bool = True) -> tuple[Array, Array | None]:
    if tiled and refusals.is_on_host(x):
        refusals.check_result(job, keep, copies=2)  # in tiles, and joined
    pairs = Pairs(job, x, y, tiled=tiled)
    kept_shape = job.residual_shape if keep else None
    out, *state = pairs.values(*_arranged(pairs, x, y), kept_shape is not None)
    residual = kept_shape and pairs.delivered(pairs.arrays.concatenate(state, 0), kept_shape, job.working_type)
    return pairs.delivered(out, job.out_shape, job.working_type), residual


def tangent(job: Job, x: Array, y: Array | None, tiled: bool = True) -> Array:
    pairs = Pairs(job, x, y, tiled=tiled)
    return pairs.delivered(pairs.tangents(*_arranged(pairs, x, y))[0], job.out_shape, job.working_type)


def backward(
    job: Job, x: Array, y: Array | None, residual: Array | None, grad: Array, needs: Needs, tiled: bool = True
) -> tuple[Array | None, Array | None]:
    pairs = Pairs(job, x, y, grad, tiled=tiled)
    x, y = _arranged(pairs, x, y)
    shape = (1, *common_shape((x, y))[1:])
    state = () if residual is None else tuple(one.reshape(shape) for one in residual)
    found = iter(pairs.gradients(x, y, grad.reshape(shape), state, needs))
    dx = _restored(pairs, next(found), job.x_shape, job.x_type) if needs[0] else None
    return dx, _restored(pairs, next(found), job.y_shape or (), job.y_type or "") if needs[1] else None
