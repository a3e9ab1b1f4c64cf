"""`Arrays` for JAX."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from nearfar.engines.job import Array, Shape

# The platform is known only when a program is lowered, so this is an accelerator's: a dozen temporaries of 16 MiB.
_TILE_SIZE = 2**22

sign = jnp.sign
exp = jnp.exp
log = jnp.log
round = jnp.round
maximum = jnp.maximum
minimum = jnp.minimum
where = jnp.where
permute = jnp.transpose
broadcast = jnp.broadcast_to
concatenate = jnp.concatenate
detach = lax.stop_gradient
take = partial(jnp.take, axis=-1, mode="clip")
sum = partial(jnp.sum, keepdims=True)


@contextmanager
def quiet() -> Iterator[None]:
    """JAX warns of no value, but its user may have forbidden implicit promotion."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def full(like: Array, shape: Shape, fill: float) -> Array:
    return jnp.full(shape, fill, like.dtype)


def constant(like: Array, single: float, double: float) -> Array:
    return full(like, (), double if like.dtype == jnp.float64 else single)


@jax.custom_jvp
def abs(value: Array) -> Array:
    """JAX's own has the derivative 1 at 0."""
    return jnp.abs(value)


abs.defjvps(lambda tangent, _, value: tangent * sign(value))


def divide(numerator: Array, denominator: Array) -> Array:
    """XLA would multiply by the reciprocal of a denominator that it can see is broadcast, which rounds or vanishes."""
    return numerator / where(numerator != numerator, numerator, denominator)


def sqrt(value: Array) -> Array:
    is_zero = value == 0.0
    return where(is_zero, 0.0, jnp.sqrt(where(is_zero, 1.0, value)))


def power(base: Array, exponent: float) -> Array:
    is_zero = base == 0.0
    return where(is_zero, 0.0 if exponent > 0 else math.inf, jnp.power(where(is_zero, 1.0, base), exponent))


def power_of_two(sizes: Array) -> Array:
    bits = lax.bitcast_convert_type(sizes, f"int{8 * sizes.dtype.itemsize}")
    return lax.bitcast_convert_type(bits & (-1 << np.finfo(sizes.dtype).nmant), sizes.dtype)


def tile_size(like: Array) -> int:
    return _TILE_SIZE


def cast(values: Array, type_name: str) -> Array:
    """Unless JAX's 64-bit types are on, "int64" is int32."""
    return values.astype(jax.dtypes.canonicalize_dtype(jnp.dtype(type_name)))


def arange(like: Array, count: int) -> Array:
    return jnp.arange(count)


def contiguous(values: Array) -> Array:
    return values


def narrow(values: Array, axis: int, start: int, length: int) -> Array:
    return lax.slice_in_dim(values, start, start + length, axis=axis)


def _with_nan(extreme: Array, values: Array, axis: int) -> Array:
    """XLA's extremes on a CPU can skip NaN."""
    return where((values != values).any(axis, keepdims=True), math.nan, extreme)


def largest(values: Array, axis: int) -> Array:
    return _with_nan(values.max(axis, keepdims=True), values, axis)


def smallest(values: Array, axis: int) -> Array:
    return _with_nan(values.min(axis, keepdims=True), values, axis)


def least(values: Array, count: int, carried: Array) -> tuple[Array, Array]:
    """Ties go to the first."""
    found, places = lax.top_k(-values, count)
    return -found, jnp.take_along_axis(carried, places, -1)
