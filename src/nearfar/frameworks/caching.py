"""Caches that `torch.compile` never sees. It warns of them, and would guard on what they hold."""

import sys
from collections.abc import Callable
from functools import lru_cache, wraps
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# Room for every shape in a large model, at about a kilobyte each.
REMEMBERED_CALLS = 1024


def is_compiling() -> bool:
    """Whether `torch.compile` is reading this code."""
    return getattr(sys.modules.get("torch.compiler"), "is_dynamo_compiling", bool)()


def uncompiled(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """For use while `is_compiling`: the function as it is, outside the graph."""
    disabled: Callable[Arguments, Result] = sys.modules["torch"].compiler.disable(function)
    return disabled


def remembered(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """The pure function with a cache, which compiled code and unhashable arguments go past."""
    cached: Callable[..., Result] = lru_cache(REMEMBERED_CALLS, typed=True)(function)

    @wraps(function)
    def lookup(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        if not is_compiling():
            try:
                return cached(*arguments, **keywords)
            except TypeError:  # a list or a symbolic size; the function's own error comes again below
                pass
        return function(*arguments, **keywords)

    return lookup
