"""The log of a sum of exponentials over all pairs, without their matrix."""

import math
from typing import Any

from nearfar.engines.job import Array
from nearfar.frameworks.dispatch import Framework, adopt, framework_of, led_by
from nearfar.operators.logsumexp_plans import Form, as_number, check_framework, check_number, plan_logsumexp
from nearfar.operators.measures import named_measure
from nearfar.operators.prepared_rows import preparer

# Above the first, a product with a value that overflows is itself near the end of the range. The
# second, as a power of 1/2, takes any row to one whose squares are in range.
_TINY_SCALE, _MOST_HALVINGS = 2.0**-24, {"float32": 100, "float64": 600}


def _halvings(scale: float, working_type: str) -> int:
    """How often to halve the rows of a quadratic metric, which may overflow where a tiny multiple does not."""
    most = _MOST_HALVINGS[working_type]
    return min(-math.frexp(scale)[1] // 2 + 1, most) if scale else most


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
    measure = named_measure(metric, params, x, y)
    framework, x, y = adopt(led_by(x, "x", scale, bias, *params.values()), y)
    scale, scale_form = _adopted(framework, scale, "scale")
    bias, bias_form = (None, None) if bias is None else _adopted(framework, bias, "bias")
    rest = scale_form, bias_form, framework.widest_float(x)
    plan = plan_logsumexp(framework, measure, (x.shape, x.dtype), (y.shape, y.dtype), *rest)
    working_type = plan.job.working_type
    is_shrunk = scale_form is None and measure.metric.degree == 2 and abs(scale) < _TINY_SCALE
    if measure.preparation:
        x, y = map(preparer(framework, measure, params, x, working_type), (x, y))
    if is_shrunk:
        count = _halvings(scale, working_type)
        x, y = (framework.astype(rows, working_type) * 2.0**-count for rows in (x, y))
        scale = math.ldexp(scale, 2 * count)
    if measure.preparation or is_shrunk:
        plan = plan_logsumexp(framework, measure, (x.shape, x.dtype), (y.shape, y.dtype), *rest)
    scale = _as_working(framework, scale, "scale", working_type, x)
    bias = None if bias is None else _as_working(framework, bias, "bias", working_type, x)
    return plan.run(framework, x, y, scale, bias)
