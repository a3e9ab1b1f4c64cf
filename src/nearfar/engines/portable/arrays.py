"""The array operations that the engine is written in, and the library that has them for an array."""

import importlib
from collections.abc import Hashable
from contextlib import AbstractContextManager
from functools import cache
from typing import Any, Protocol, cast

from nearfar.engines.job import Array, Shape
from nearfar.metrics.binding import Ops


class Arrays(Ops, Hashable, Protocol):
    """The module `<library>_arrays`. Arrays themselves provide operators, `shape` and `reshape`.

    Where the library differentiates, the derivatives of `sqrt` and `power` are 0 at 0.
    """

    def tile_size(self, like: Array) -> int:
        """The most elements in a temporary array on this array's device."""

    def quiet(self) -> AbstractContextManager[Any]:
        """A block in which overflow and NaN cause no warning."""

    def exp(self, values: Array) -> Array: ...

    def log(self, values: Array) -> Array: ...

    def cast(self, values: Array, type_name: str) -> Array: ...

    def detach(self, values: Array) -> Array:
        """The values as constants to the library's automatic derivatives."""

    def round(self, values: Array) -> Array:
        """To a nearest whole number."""

    def power_of_two(self, sizes: Array) -> Array:
        """An exact one that is more than half of a finite size above 0, and at most twice it."""

    def full(self, like: Array, shape: Shape, fill: float) -> Array: ...

    def arange(self, like: Array, count: int) -> Array: ...

    def permute(self, values: Array, order: tuple[int, ...]) -> Array: ...

    def broadcast(self, values: Array, shape: Shape) -> Array: ...

    def contiguous(self, values: Array) -> Array: ...

    def narrow(self, values: Array, axis: int, start: int, length: int) -> Array: ...

    def concatenate(self, parts: list[Array], axis: int) -> Array: ...

    def take(self, values: Array, indices: Array) -> Array:
        """The entries of the last axis at a vector of indices."""

    def sum(self, values: Array, axis: int) -> Array:
        """In any order. Like `largest` and `smallest`, it leaves the axis with length 1."""

    def largest(self, values: Array, axis: int) -> Array: ...

    def smallest(self, values: Array, axis: int) -> Array: ...

    def least(self, values: Array, count: int, carried: Array) -> tuple[Array, Array]:
        """The last axis's `count` least values, ascending, and the same entries of `carried`. Ties go anyhow."""


_LIBRARIES = ("numpy", "torch", "jax")


@cache
def arrays_for(kind: type) -> Arrays:
    packages = (base.__module__.partition(".")[0] for base in kind.__mro__)
    library = next(package for package in packages if package in _LIBRARIES)
    return cast(Arrays, importlib.import_module(f"nearfar.engines.portable.{library}_arrays"))
