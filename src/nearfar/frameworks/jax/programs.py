"""Compiled functions that are kept between calls, so that an eager call is one dispatch and no tracing."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from typing import Any

import jax

from nearfar.engines.choice import chosen
from nearfar.engines.job import Array, Job, Needs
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
    def nearfar(*arrays: Array) -> Any:
        return function(*(one() if type(one) is weakref.ref else one for one in constants), *arrays)

    return jax.jit(nearfar)


def as_one(function: Callable[..., Any], *constants: Hashable) -> Callable[..., Any]:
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
