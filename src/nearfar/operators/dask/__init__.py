"""Lazy results for Dask arrays. This module itself imports nothing of Dask's."""

import sys
from importlib import import_module
from typing import Any


def holds_dask(x: Any, y: Any = None) -> bool:
    if "dask.array" not in sys.modules:
        return False
    kind = getattr(sys.modules["dask.array"], "Array", ())  # another thread may be importing it
    return isinstance(x, kind) or isinstance(y, kind)


def graphs() -> Any:
    """The module with each operator's lazy form."""
    return import_module("nearfar.operators.dask.operators")
