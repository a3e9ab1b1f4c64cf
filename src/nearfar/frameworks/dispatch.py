"""Finds the framework of a call's arrays, importing none that the caller has not."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any, Protocol

from numpy import ndarray

from nearfar.engines import choice
from nearfar.engines.job import Array, Job, Needs, Shape
from nearfar.engines.search import Search
from nearfar.frameworks import numpy
from nearfar.frameworks.caching import is_compiling as is_compiling
from nearfar.frameworks.caching import remembered as remembered
from nearfar.frameworks.frames import check_labels, labels_of
from nearfar.frameworks.searching import Preparations


class Framework(Protocol):
    """The module `frameworks.<name>`. Its operations carry gradients where the framework has them."""

    NAME: str
    TAKES_NUMPY: bool  # whether what counts as NumPy may stand beside its own arrays
    xp: Any  # the library itself
    arrays: Any  # its `portable.arrays.Arrays`
    sealed: Any  # None, or an `as_one` whose bits do not depend on the program around it, where they otherwise would

    def adopt(self, value: Any, name: str) -> Array:
        """The argument called `name` as an array that the engines can read."""

    def promoted(self, x: Array, y: Array) -> tuple[Array, Array]:
        """Two adopted arrays, in the types that the framework would give them together."""

    def as_one(self, function: Callable[..., Any], *constants: Any) -> Callable[..., Any]:
        """The function of the arrays that follow its hashable constants: one program where each step would be one."""

    def device(self, x: Array) -> Any:
        """What `xp` takes as the `device` of an array that is to be used with this one."""

    def may_have_gradient(self, x: Array) -> bool: ...

    def type_name(self, dtype: Any) -> str: ...

    def named_type(self, type_name: str) -> Any:
        """The `dtype` of a result that is asked for by this name."""

    def widest_float(self, x: Array) -> str:
        """The widest real type on the array's device."""

    def is_complex(self, x: Array) -> bool: ...

    def known_values(self, x: Array, waits: bool = True) -> Array | None:
        """As a float64 NumPy array; None if it is traced or differentiated or, unless one `waits`, on a device."""

    def run(self, job: Job, *inputs: Array | None) -> Array:
        """The inputs are x and y, and whatever else the job's pattern takes."""

    def run_keeping(self, job: Job, x: Array, y: Array | None) -> tuple[Array, Array | None]:
        """The result and the job's residual, which carries no gradient."""

    def backward(
        self, job: Job, x: Array, y: Array | None, residual: Array | None, grad: Array, needs: Needs
    ) -> tuple[Array | None, Array | None]:
        """The engine's `backward`, for a `grad` of any real type. A missing residual is computed."""

    def astype(self, x: Array, type_name: str) -> Array: ...

    def scalar(self, value: Any, type_name: str, like: Array) -> Array:
        """A float, or a 0-d array, as a 0-d array on the device of `like`, without waiting for that device."""

    def reshaped(self, x: Array, shape: Shape) -> Array:
        """A view if there can be one."""

    def permute(self, x: Array, order: tuple[int, ...]) -> Array: ...

    def contiguous(self, x: Array) -> Array: ...

    def take(self, x: Array, rows: Array) -> Array:
        """Entries of the first axis. The gradient is repeatable if none is taken twice."""

    def real_pairs(self, x: Array) -> Array:
        """A complex array as a real one with one more axis, of length 2."""

    def adopt_lengths(self, value: Any, name: str, rows: Array) -> Array:
        """Counts of `rows` as int64 on their device, checked wherever that needs no wait for a device."""

    def lasting(self) -> AbstractContextManager[Any]:
        """A block whose arrays any later call may use, whatever mode the framework is in now."""

    def owned(self, corpus: Array) -> Array:
        """A C-contiguous copy that carries no gradient."""

    def is_concrete(self, x: Any) -> bool:
        """Whether operations on an argument give values now, as they do not under a transform or a compiler."""

    def may_be_mapped(self, x: Any) -> bool:
        """Whether an argument is a concrete array in main memory that it does not own, such as a file's."""

    def with_derivatives(self, search: Search, queries: Array, corpus: Array, found: tuple[Array, ...]) -> Array:
        """The values of what `knn` or `radius` has found in detached arrays, with the derivatives that they lack."""

    def prepare(self, search: Search, corpus: Array, preparations: Preparations) -> None: ...

    def knn(self, search: Search, queries: Array, corpus: Array, lengths: Any, k: int, kept: Any) -> Any:
        """The engine's, for queries that may have a batch of 1. `kept` is the corpus's `Preparations`, or None."""

    def radius(self, search: Search, queries: Array, corpus: Array, lengths: Any, limits: Any, kept: Any) -> Any:
        """Likewise. `lengths` and `limits` are each two of the engine's arguments."""


_JAX_TYPES = ("jax", "Array"), ("jax.core", "Tracer"), ("jax", "ShapeDtypeStruct")


def _framework_of_type(kind: type) -> Framework:
    if issubclass(kind, getattr(sys.modules.get("torch"), "Tensor", ())):
        from nearfar.frameworks import torch

        return torch
    if any(issubclass(kind, getattr(sys.modules.get(module), name, ())) for module, name in _JAX_TYPES):
        from nearfar.frameworks import jax

        return jax
    return numpy


_known_framework = cache(_framework_of_type)


def framework_of(value: Any) -> Framework:
    """Whatever belongs to no other framework counts as NumPy."""
    kind: type = type(value)
    if kind is ndarray:
        return numpy
    return _framework_of_type(kind) if is_compiling() else _known_framework(kind)


def takes(framework: Framework, other: Framework) -> bool:
    return other is framework or (other is numpy and framework.TAKES_NUMPY)


def led_by(x: Any, name: str, *parameters: Any) -> Any:
    """The first argument, which decides a call's framework, in that of a parameter that takes it."""
    for parameter in parameters:
        if (framework := framework_of(parameter)).TAKES_NUMPY and framework_of(x) is numpy:
            return framework.adopt(x, name)
    return x


def adopt(x: Any, y: Any, names: tuple[str, str] = ("x", "y")) -> tuple[Framework, Array, Array]:
    framework = framework_of(x)
    if isinstance(y, str):
        raise TypeError(f"{names[1]} must be an array, got {y!r}; to name a metric, pass metric={y!r}")
    if type(y) is not type(x) and not takes(framework, other := framework_of(y)):
        if not takes(other, framework):
            raise TypeError(
                f"{names[0]} and {names[1]} must be arrays of one framework, got {type(x).__name__} "
                f"({framework.NAME}) and {type(y).__name__} ({other.NAME})"
            )
        framework = other
    first, second = framework.adopt(x, names[0]), framework.adopt(y, names[1])
    if first is not x and second is not y:
        check_labels(labels_of(x, first), labels_of(y, second), names)
    return framework, *framework.promoted(first, second)


@cache
def _jit_context(make: Callable[[], Any]) -> Any:
    return make()


@contextmanager
def engine(name: str) -> Iterator[None]:
    """Run this thread's calls in this block on one engine: "cpu", "gpu" or "portable".

    A call that the engine cannot serve raises `ValueError`. A backward pass runs on the engine of
    its forward pass, inside the block or after it.
    """
    # Without a context of its own, `jax.jit` would reuse what it has traced for another engine.
    make = None if is_compiling() else getattr(sys.modules.get("jax"), "make_user_context", None)
    with choice.engine(name), _jit_context(make)(name) if make else nullcontext():
        yield
