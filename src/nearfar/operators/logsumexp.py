"""The log of a sum of exponentials over all pairs, without their matrix."""

from typing import Any

from nearfar.engines.job import Array
from nearfar.frameworks.dispatch import Framework, adopt, framework_of
from nearfar.operators.logsumexp_plans import Form, as_number, check_framework, check_number, plan_logsumexp
from nearfar.operators.measures import named_measure
from nearfar.operators.prepared_rows import preparer


def _adopted(framework: Framework, value: Any, name: str) -> tuple[Any, Form | None]:
    """A float and None, or an array and its form."""
    if (number := as_number(value, name)) is not None:
        return number, None
    check_framework(framework, framework_of(value), name)
    array = framework.adopt(value, name)
    return array, (array.shape, array.dtype)


def _as_working(framework: Framework, value: Any, name: str, working_type: str, x: Array) -> Array:
    if isinstance(value, float):
        check_number(value, name, working_type)
    elif value.ndim:
        return framework.astype(value, working_type)
    return framework.scalar(value, working_type, x)


def logsumexp(x: Any, y: Any, metric: str | None, *, scale: Any, bias: Any = None, **params: Any) -> Array:
    """`log sum_j exp(scale * metric(x_i, y_j) + bias_j)` for `x` (..., n, d) and `y` (..., m, d), as (..., n).

    `scale` is a number or a 0-d array, and `bias` broadcasts against (..., m). A bias of -inf
    leaves its row of `y` out, and a sum without terms gives -inf. It is differentiable in all four,
    and neither pass holds an n x m array.
    """
    measure = named_measure(metric, params)
    framework, x, y = adopt(x, y)
    scale, scale_form = _adopted(framework, scale, "scale")
    bias, bias_form = (None, None) if bias is None else _adopted(framework, bias, "bias")
    rest = scale_form, bias_form, framework.widest_float(x)
    plan = plan_logsumexp(framework, measure, (x.shape, x.dtype), (y.shape, y.dtype), *rest)
    working_type = plan.job.working_type
    if measure.preparation:
        x, y = map(preparer(framework, measure, params, x, working_type), (x, y))
        plan = plan_logsumexp(framework, measure, (x.shape, x.dtype), (y.shape, y.dtype), *rest)
    scale = _as_working(framework, scale, "scale", working_type, x)
    bias = None if bias is None else _as_working(framework, bias, "bias", working_type, x)
    return plan.run(framework, x, y, scale, bias)
