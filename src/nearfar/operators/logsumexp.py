"""The log of a sum of exponentials over all pairs, without their matrix."""

import numbers
from typing import Any

import numpy as np

from nearfar.engines.job import Array
from nearfar.frameworks.dispatch import Framework, adopt
from nearfar.metrics.catalogue import nearest_float
from nearfar.operators.logsumexp_plans import check_number, plan_logsumexp
from nearfar.operators.measures import named_measure
from nearfar.operators.prepared_rows import preparer


def as_number(value: Any) -> float | None:
    """None for anything but a number that is known on the host, and so has no gradient."""
    if isinstance(value, (float, int)):
        return nearest_float(value)
    if isinstance(value, (np.ndarray, np.generic)) and value.ndim == 0:
        value = value.item()
    return nearest_float(value) if isinstance(value, numbers.Real) else None


def check_is_array(value: Any, name: str) -> None:
    if not (hasattr(value, "shape") or isinstance(value, (list, tuple))):
        raise TypeError(f"{name} must be a real number or an array, got {value!r}")


def _adopted(x: Array, value: Any, name: str) -> tuple[Any, Any]:
    """A number and None, or an array and its shape and type."""
    if (number := as_number(value)) is not None:
        return number, None
    check_is_array(value, name)
    array = adopt(x, value, ("x", name))[2]
    return array, (array.shape, array.dtype)


def _as_working(framework: Framework, value: Any, name: str, working_type: str, x: Array) -> Array:
    if isinstance(value, float):
        check_number(value, name, working_type)
        return framework.scalar(value, working_type, x)
    return framework.astype(value, working_type) if value.ndim else framework.scalar(value, working_type, x)


def logsumexp(x: Any, y: Any, metric: str | None, *, scale: Any, bias: Any = None, **params: Any) -> Array:
    """`log sum_j exp(scale * metric(x_i, y_j) + bias_j)` for `x` (..., n, d) and `y` (..., m, d), as (..., n).

    `scale` is a number or a 0-d array, and `bias` broadcasts against (..., m). A bias of -inf
    leaves its row of `y` out, and a sum without terms gives -inf. It is differentiable in all four,
    and neither pass holds an n x m array.
    """
    measure = named_measure(metric, params)
    framework, x, y = adopt(x, y)
    scale, scale_form = _adopted(x, scale, "scale")
    bias, bias_form = (None, None) if bias is None else _adopted(x, bias, "bias")
    forms = (x.shape, x.dtype), (y.shape, y.dtype), scale_form, bias_form
    plan = plan_logsumexp(framework, measure, *forms, framework.widest_float(x))
    working_type = plan.job.working_type
    if measure.preparation:
        x, y = map(preparer(framework, measure, params, x, working_type), (x, y))
        plan = plan_logsumexp(
            framework, measure, (x.shape, x.dtype), (y.shape, y.dtype), *forms[2:], framework.widest_float(x)
        )
    scale = _as_working(framework, scale, "scale", working_type, x)
    bias = None if bias is None else _as_working(framework, bias, "bias", working_type, x)
    return plan.run(framework, x, y, scale, bias)
