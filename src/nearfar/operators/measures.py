"""The measure for a call's arguments, found once for each distinct set of them."""

from typing import Any

from nearfar.frameworks.dispatch import remembered
from nearfar.metrics import catalogue
from nearfar.metrics.catalogue import Measure

_resolve = remembered(catalogue.resolve)

norm_measure = remembered(catalogue.minkowski)
floored_measure = remembered(catalogue.floored)


def named_measure(metric: str | None, params: dict[str, Any]) -> Measure:
    return _resolve(metric, **params)
