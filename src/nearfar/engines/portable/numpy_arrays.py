"""`Arrays` for NumPy."""

from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np

from nearfar.engines.job import Array, Shape

# A few temporaries of this size stay in a core's cache.
_TILE_SIZE = 2**17

abs = np.abs
sign = np.sign
sqrt = np.sqrt
exp = np.exp
log = np.log
divide = np.divide
power = np.power
log = np.log
round = np.rint
maximum = np.maximum
minimum = np.minimum
where = np.where
permute = np.transpose
broadcast = np.broadcast_to
concatenate = np.concatenate
contiguous = partial(np.asarray, order="C")
take = partial(np.take, axis=-1)
sum = partial(np.sum, keepdims=True)
largest = partial(np.max, keepdims=True)
smallest = partial(np.min, keepdims=True)


def constant(like: Array, single: float, double: float) -> Array:
    return np.float64(double) if like.dtype == np.float64 else np.float32(single)


def power_of_two(sizes: Array) -> Array:
    return np.ldexp(sizes.dtype.type(0.5), np.frexp(sizes)[1])


def tile_size(like: Array) -> int:
    return _TILE_SIZE


def quiet() -> AbstractContextManager[Any]:
    return np.errstate(all="ignore")


def cast(values: Array, type_name: str) -> Array:
    return values.astype(type_name, copy=False)


def detach(values: Array) -> Array:
    return values


def full(like: Array, shape: Shape, fill: float) -> Array:
    return np.full(shape, fill, like.dtype)


def arange(like: Array, count: int) -> Array:
    return np.arange(count, dtype=np.int64)


def narrow(values: Array, axis: int, start: int, length: int) -> Array:
    return values[(slice(None),) * axis + (slice(start, start + length),)]


def least(values: Array, count: int, carried: Array) -> tuple[Array, Array]:
    places = np.argpartition(values, count - 1)[..., :count]
    places = np.take_along_axis(places, np.take_along_axis(values, places, -1).argsort(), -1)
    return np.take_along_axis(values, places, -1), np.take_along_axis(carried, places, -1)
