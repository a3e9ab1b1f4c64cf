"""Finds the framework of a call's arrays, importing none that the caller has not."""

import importlib
from typing import Any, Protocol, cast

from nearfar.engines.job import Array, Job


class Framework(Protocol):
    """The module `frameworks.<name>`. Its operations carry gradients where the framework has them."""

    NAME: str

    def adopt(self, value: Any, name: str) -> Array:
        """The argument called `name` as an array that the engines can read."""

    def type_name(self, dtype: Any) -> str: ...

    def widest_float(self, x: Array) -> str:
        """The widest real type on the array's device."""

    def run(self, job: Job, x: Array, y: Array | None) -> Array: ...

    def astype(self, x: Array, type_name: str) -> Array: ...

    def permute(self, x: Array, order: tuple[int, ...]) -> Array: ...

    def contiguous(self, x: Array) -> Array: ...

    def real_pairs(self, x: Array) -> Array:
        """A complex array as a real one with one more axis, of length 2."""


_MODULE_BY_PACKAGE = {"torch": "nearfar.frameworks.torch"}
_by_type: dict[type, Framework] = {}


def framework_of(value: Any) -> Framework:
    """Whatever belongs to no other framework counts as NumPy."""
    kind = type(value)
    if kind not in _by_type:
        packages = (base.__module__.partition(".")[0] for base in kind.__mro__)
        module = next(filter(None, map(_MODULE_BY_PACKAGE.get, packages)), "nearfar.frameworks.numpy")
        _by_type[kind] = cast(Framework, importlib.import_module(module))
    return _by_type[kind]


def adopt(x: Any, y: Any) -> tuple[Framework, Array, Array]:
    framework = framework_of(x)
    if type(y) is not type(x) and framework_of(y) is not framework:
        raise TypeError(
            f"x and y must be arrays of one framework, got {type(x).__name__} ({framework.NAME}) "
            f"and {type(y).__name__} ({framework_of(y).NAME})"
        )
    return framework, framework.adopt(x, "x"), framework.adopt(y, "y")
