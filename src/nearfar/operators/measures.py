"""The measure for a call's arguments, found once for each distinct set of them."""

from typing import Any

from nearfar.metrics import catalogue
from nearfar.metrics.catalogue import Measure
from nearfar.operators.plans import remembered

_resolve = remembered(catalogue.resolve)
_minkowski = remembered(catalogue.minkowski)


def named_measure(metric: str | None, params: dict[str, Any]) -> Measure:
    try:
        return _resolve(metric, **params)
    except TypeError:  # perhaps only unhashable: let the catalogue name the argument
        return catalogue.resolve(metric, **params)


def norm_measure(p: float, shift: float = 0.0) -> Measure:
    try:
        return _minkowski(p, shift)
    except TypeError:
        return catalogue.minkowski(p, shift)
