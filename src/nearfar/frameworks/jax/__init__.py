"""JAX arrays.

A call is a primitive with a rule for every transform (`derivatives`, for `jobs` and for the pairs
that a `search` has `listed`). Its engine is chosen when a program is lowered: the CPU engine through
a callback (`host`), or else the portable engine in a loop (`portable`, `ranking`).
"""

from contextlib import nullcontext
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nearfar.engines.job import Array, Job, Needs, Shape
from nearfar.engines.portable import jax_arrays
from nearfar.engines.search import Search
from nearfar.frameworks import numpy
from nearfar.frameworks.jax import private, programs
from nearfar.frameworks.jax.programs import as_one as as_one
from nearfar.frameworks.jax.search import knn as knn
from nearfar.frameworks.jax.search import prepare as prepare
from nearfar.frameworks.jax.search import radius as radius
from nearfar.frameworks.searching import check_length_type

NAME = "JAX"
TAKES_NUMPY = True
xp = jnp
arrays = jax_arrays

sealed: Any = programs.sealed
astype = jax_arrays.cast
permute = jnp.transpose
contiguous = jax_arrays.contiguous


def _is_traced(x: Any) -> bool:
    return isinstance(x, jax.core.Tracer)


def adopt(value: Any, name: str) -> Array:
    if isinstance(value, jax.Array):
        return private.gathered(value)
    array = numpy.adopt(value, name)
    if array.dtype.kind in "iu" and array.dtype.itemsize == 8:  # JAX may wrap them round into 32 bits
        array = array.astype(widest_float(array))
    return jnp.asarray(array)


def promoted(x: Array, y: Array) -> tuple[Array, Array]:
    """An array of a weak type does not widen the other."""
    if x.weak_type == y.weak_type:
        return x, y
    weak, strong = (x, y) if x.weak_type else (y, x)
    with jax_arrays.quiet():
        if weak.dtype.itemsize == 8 and not is_complex(weak) and jnp.result_type(weak, strong).itemsize < 8:
            weak = weak.astype(np.float32)
    return (weak, y) if x.weak_type else (x, weak)


def type_name(dtype: Any) -> str:
    return str(getattr(dtype, "name", None) or np.dtype(dtype).name)


def named_type(type_name: str) -> Any:
    return jax.dtypes.canonicalize_dtype(np.dtype(type_name))


def widest_float(x: Array) -> str:
    return "float64" if jax.enable_x64.value else "float32"


def is_complex(x: Array) -> bool:
    return bool(isinstance(x.dtype, np.dtype) and x.dtype.kind == "c")


def device(x: Array) -> None:
    """New arrays are uncommitted, so JAX moves them to where they are used."""


def may_have_gradient(x: Array) -> bool:
    return _is_traced(x)


def known_values(x: Array, waits: bool = True) -> Array | None:
    if _is_traced(x) or not (waits or all(one.platform == "cpu" for one in x.devices())):
        return None
    return np.asarray(x).astype(np.float64)


def run(job: Job, *inputs: Array | None) -> Array:
    return programs.value(job, programs.engine(), False, *inputs)[0]


def run_keeping(job: Job, x: Array, y: Array | None) -> tuple[Array, Array | None]:
    out, *kept = programs.value(job, programs.engine(), True, x, y)
    return out, jax.lax.stop_gradient(kept[0]) if kept else None


def backward(
    job: Job, x: Array, y: Array | None, residual: Array | None, grad: Array, needs: Needs
) -> tuple[Array | None, Array | None]:
    dx, dy = as_one(programs.gradients, job, programs.engine(), needs)(x, y, residual, grad)
    return dx, dy


def scalar(value: Any, type_name: str, like: Array) -> Array:
    return jnp.asarray(value, type_name) if isinstance(value, jax.Array) else np.asarray(value, type_name)


def reshaped(x: Array, shape: Shape) -> Array:
    """JAX's own eager reshape copies."""
    if not is_concrete(x) or [one.platform for one in x.devices()] != ["cpu"]:
        return x.reshape(shape)
    return jax.device_put(np.asarray(x).reshape(shape), *(x.devices() if x.committed else ()), may_alias=True)


def take(x: Array, rows: Array) -> Array:
    return jnp.take(x, rows, axis=0, mode="clip")


def real_pairs(x: Array) -> Array:
    return jnp.stack([x.real, x.imag], -1)


def adopt_lengths(value: Any, name: str, rows: Array) -> Array:
    if not any(map(_is_traced, jax.tree.leaves(value))):
        return jnp.asarray(
            numpy.adopt_lengths(np.asarray(value) if isinstance(value, jax.Array) else value, name, rows)
        )
    lengths = private.gathered(jnp.asarray(value))
    check_length_type(type_name(lengths.dtype), name)
    return lengths.astype(int)


lasting = nullcontext


def owned(corpus: Array) -> Array:
    """A copy, as its owner may donate the original."""
    return jnp.copy(jax.lax.stop_gradient(corpus))


def is_concrete(x: Any) -> bool:
    return not _is_traced(x) and not _is_traced(jnp.zeros(()))


def may_be_mapped(x: Any) -> bool:
    return False


def with_derivatives(search: Search, queries: Array, corpus: Array, found: tuple[Array, ...]) -> Array:
    """What is concrete has none."""
    return found[0]
