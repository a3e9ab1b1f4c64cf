"""Lazy results for Dask arrays. This module itself imports nothing of Dask's."""

import sys
from importlib import import_module
from typing import Any


def holds_dask(x: Any, y: Any = None) -> bool:
    # Asked first, since `torch.compile` would guard on what `sys.modules` holds.
    if not (hasattr(x, "__dask_graph__") or hasattr(y, "__dask_graph__")):
        return False
    kind = getattr(sys.modules.get("dask.array"), "Array", ())
    return isinstance(x, kind) or isinstance(y, kind)


def graphs() -> Any:
    """The module with each operator's lazy form."""
    return import_module("nearfar.operators.dask.operators")
