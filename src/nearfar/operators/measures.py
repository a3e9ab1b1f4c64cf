"""The measure for a call's arguments, found once for each distinct set of them."""

from typing import Any

from nearfar.frameworks.dispatch import is_compiling, remembered
from nearfar.frameworks.frames import check_parameter_labels
from nearfar.metrics import catalogue
from nearfar.metrics.catalogue import Measure

_resolve = remembered(catalogue.resolve)

norm_measure = remembered(catalogue.minkowski)
floored_measure = remembered(catalogue.floored)


def named_measure(metric: str | None, params: dict[str, Any], *sets: Any) -> Measure:
    """`sets` are the rows as they were given, whose labels a parameter that has any must share."""
    if not params and (metric is None or type(metric) is str) and metric in catalogue.PLAIN:
        return catalogue.PLAIN[metric]
    # As in SciPy, an array that is None is not given.
    names = tuple(name for name, value in params.items() if value is not None or name == "p")
    measure = _resolve(metric, names, params.get("p", 2.0))
    if measure.preparation and not is_compiling():
        check_parameter_labels(params, sets)
    return measure
