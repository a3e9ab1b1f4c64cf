"""Compiled functions that are kept between calls, so that an eager call is one dispatch and no tracing."""

import weakref
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import jax
from jax import lax

from nearfar.engines.choice import chosen
from nearfar.engines.job import Array, Job, Needs
from nearfar.engines.portable.jax_arrays import quiet
from nearfar.engines.screens import screens
from nearfar.frameworks.caching import REMEMBERED_CALLS
from nearfar.frameworks.jax.derivatives import Call, Operands, placed
from nearfar.frameworks.jax.jobs import OfJob
from nearfar.frameworks.searching import Preparations


def engine() -> str | None:
    if chosen.name == "gpu":
        raise ValueError("the gpu engine needs CUDA tensors, got JAX arrays, for which a GPU runs the portable engine")
    return chosen.name


@lru_cache(REMEMBERED_CALLS)
def _compiled(function: Callable[..., Any], constants: tuple[Any, ...], *modes: Any) -> Callable[..., Any]:
    @quiet()
    def nearfar(*arrays: Array) -> Any:
        return function(*(one() if type(one) is weakref.ref else one for one in constants), *arrays)

    return jax.jit(nearfar)


def as_one(function: Callable[..., Any], *constants: Any) -> Callable[..., Any]:
    # The cache must not keep an index alive.
    constants = tuple([weakref.ref(one) if type(one) is Preparations else one for one in constants])
    return _compiled(function, constants, chosen.name, screens.are_on)


def _value(job: Job, engine: str | None, keep: bool, *inputs: Array | None) -> Sequence[Array]:
    return OfJob(job).apply(Call(OfJob(job), engine, keep=keep), Operands(inputs))


def value(job: Job, engine: str | None, keep: bool, *inputs: Array | None) -> Sequence[Array]:
    """The result and, if it is to be kept and there is one, the residual."""
    results: Sequence[Array] = _compiled(_value, (job, engine, keep))(*inputs)
    return results


def gradients(job: Job, engine: str | None, needs: Needs, x: Array, y: Array, residual: Array, grad: Array) -> Any:
    operands = Operands((x, y), residual, grad.astype(job.working_type))
    return placed(OfJob(job).apply(Call(OfJob(job), engine, needs), operands), needs)


def _sealed(function: Callable[..., Array], constants: tuple[Any, ...], *arrays: Array) -> Array:
    @quiet()
    def compute(*arrays: Array) -> Array:
        return function(*constants, *arrays)

    @jax.custom_jvp
    def value(*arrays: Array) -> Array:
        return lax.optimization_barrier(compute(*lax.optimization_barrier(arrays)))

    # What a derivative keeps would change the value's fusion, so it has a copy of its own.
    value.defjvp(lambda primals, tangents: (value(*primals), jax.jvp(compute, primals, tangents)[1]))
    return value(*arrays)


def sealed(function: Callable[..., Array], *constants: Any) -> Callable[..., Array]:
    """XLA rounds differently when it folds constants, and contracts the products and sums that it happens to fuse."""
    return as_one(_sealed, function, constants)
