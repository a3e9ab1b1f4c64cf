"""Caffe2's distance operators and their gradient operators, for any supported array type.

Axis 0 is the batch, and the other axes are one vector: a 1-D input is N vectors of length one, and a
0-d input is one. Each result has shape (N,). Each `*_gradient` takes the gradient of that result, of
shape (N,), and returns `(dx, dy)`.
"""

import numbers
from functools import partial
from typing import Any

from nearfar.compat.rows import (
    Gradients,
    check_companion,
    companion,
    describe_gradients,
    gradients,
    matrix_shape,
    reshaped,
)
from nearfar.engines.job import Array, Job, Shape
from nearfar.frameworks.dispatch import Framework, adopt, remembered
from nearfar.frameworks.replay import replayed
from nearfar.metrics.catalogue import Measure
from nearfar.operators.measures import floored_measure
from nearfar.operators.overflow import quick_or_safe
from nearfar.operators.plans import plan_paired
from nearfar.operators.schema import Description, Operand, described
from nearfar.operators.schema_flops import forward_flops

__all__ = [
    "cosine_similarity",
    "cosine_similarity_gradient",
    "dot_product",
    "dot_product_gradient",
    "dot_product_with_padding",
    "dot_product_with_padding_gradient",
    "l1_distance",
    "l1_distance_gradient",
    "squared_l2_distance",
    "squared_l2_distance_gradient",
]

_SQUARED_L2 = floored_measure("half_sqeuclidean", 0.0)
_L1 = floored_measure("floored_cityblock", 1e-12)
_DOT = floored_measure("dot", 0.0)
_COSINE = floored_measure("cosine_similarity", 1e-6)  # the root of Caffe2's floor on a squared norm


@remembered
def _job(
    framework: Framework, measure: Measure, x_shape: Shape, y_shape: Shape, x_dtype: Any, y_dtype: Any, widest: str
) -> Job:
    if x_shape != y_shape:
        raise ValueError(f"x and y must have the same shape, got {tuple(x_shape)} and {tuple(y_shape)}")
    shape = tuple(x_shape) or (1,)
    axes = tuple(range(1, len(shape)))
    return plan_paired(framework, measure, shape, shape, x_dtype, y_dtype, axes, False, None, widest).job


def _value(measure: Measure, x: Any, y: Any) -> Array:
    framework, x, y = adopt(x, y)
    job = _job(framework, measure, x.shape, y.shape, x.dtype, y.dtype, framework.widest_float(x))
    return framework.run(job, x, y) if x.ndim else framework.run(job, x.reshape(1), y.reshape(1))


def _gradient(measure: Measure, x: Any, y: Any, grad: Any) -> Gradients:
    framework, x, y = adopt(x, y)
    job = _job(framework, measure, x.shape, y.shape, x.dtype, y.dtype, framework.widest_float(x))
    grad = companion(framework, x, "grad", grad, job.out_shape)
    if x.ndim:
        return gradients(framework, job, x, y, None, grad)
    dx, dy = gradients(framework, job, x.reshape(1), y.reshape(1), None, grad)
    return dx.reshape(()), dy.reshape(())


def _describe_job(job: Job, x: Operand, y: Operand, grad: Operand | None) -> Description:
    if grad is None:
        return Description((x.result(job.out_shape, job.working_type),), forward_flops(job))
    check_companion(x.framework, "grad", grad.shape, grad.dtype, job.out_shape)
    return describe_gradients(job, x, y, has_state=False)


def _describe(measure: Measure, x: Operand, y: Operand, grad: Operand | None = None) -> Description:
    return _describe_job(_job(x.framework, measure, x.shape, y.shape, x.dtype, y.dtype, x.widest), x, y, grad)


_OF_A_GRADIENT = ("x", "y", "grad"), ("dx", "dy")


@described(partial(_describe, _SQUARED_L2))
@replayed
def squared_l2_distance(x: Any, y: Any) -> Array:
    """Half the sum of each row's squared differences."""
    return _value(_SQUARED_L2, x, y)


@described(partial(_describe, _SQUARED_L2), *_OF_A_GRADIENT)
def squared_l2_distance_gradient(x: Any, y: Any, grad: Any) -> Gradients:
    """The gradients of `squared_l2_distance`: grad * (x - y), and its negative."""
    return _gradient(_SQUARED_L2, x, y, grad)


@described(partial(_describe, _L1))
@replayed
def l1_distance(x: Any, y: Any) -> Array:
    """The sum of each row's absolute differences."""
    return _value(_L1, x, y)


@described(partial(_describe, _L1), *_OF_A_GRADIENT)
def l1_distance_gradient(x: Any, y: Any, grad: Any) -> Gradients:
    """The gradients of `l1_distance`. A difference within 1e-12 of zero has none."""
    return _gradient(_L1, x, y, grad)


@described(partial(_describe, _DOT))
@replayed
def dot_product(x: Any, y: Any) -> Array:
    """The dot product of each row of `x` and the same row of `y`."""
    return _value(_DOT, x, y)


@described(partial(_describe, _DOT), *_OF_A_GRADIENT)
def dot_product_gradient(x: Any, y: Any, grad: Any) -> Gradients:
    """The gradients of `dot_product`: grad * y and grad * x."""
    return _gradient(_DOT, x, y, grad)


@described(partial(_describe, _COSINE))
@replayed
def cosine_similarity(x: Any, y: Any) -> Array:
    """The cosine similarity of matched rows, with each squared norm floored at 1e-12."""
    return _value(_COSINE, x, y)


@described(partial(_describe, _COSINE), *_OF_A_GRADIENT)
def cosine_similarity_gradient(x: Any, y: Any, grad: Any) -> Gradients:
    """The true derivatives of `cosine_similarity`, its floor included."""
    return _gradient(_COSINE, x, y, grad)


@remembered
def _extension_jobs(
    framework: Framework, x_shape: Shape, y_shape: Shape, x_dtype: Any, y_dtype: Any, replicate: bool, widest: str
) -> tuple[Job, ...]:
    """Dot products of the longer rows (a job's x) with views of the shorter ones, and with the padding.

    With equal widths there is one job on the two matrices. Replication is one job in which the
    shorter row broadcasts over the repeats. Padding is a job on the head and one on the tail.
    """
    (rows, x_width), (y_rows, y_width) = matrix_shape(x_shape), matrix_shape(y_shape)
    if len(x_shape) != len(y_shape) or rows != y_rows:
        raise ValueError(f"x and y must have the same rank and rows, got shapes {tuple(x_shape)} and {tuple(y_shape)}")

    def job(first: Shape, second: Shape, first_dtype: Any, second_dtype: Any) -> Job:
        return plan_paired(framework, _DOT, first, second, first_dtype, second_dtype, -1, False, None, widest).job

    as_given = job((rows, x_width), (rows, x_width), x_dtype, y_dtype)
    if x_width == y_width:
        return (as_given,)
    long, short = (x_width, y_width) if x_width > y_width else (y_width, x_width)
    dtypes = (x_dtype, y_dtype) if x_width > y_width else (y_dtype, x_dtype)
    if not replicate:
        tail = job((rows, long - short), (long - short,), dtypes[0], getattr(framework.xp, as_given.working_type))
        return job((rows, short), (rows, short), *dtypes), tail
    if short == 0 or long % short:
        raise ValueError(f"replicate needs one width to divide the other, got widths {x_width} and {y_width}")
    return (job((rows, long // short, short), (rows, 1, short), *dtypes),)


def _check_pad_value(pad_value: Any) -> None:
    if not isinstance(pad_value, (float, numbers.Real)):
        raise TypeError(f"pad_value must be a real number, got {pad_value!r}")


def _extension(
    framework: Framework, x: Array, y: Array, pad_value: float, replicate: bool
) -> tuple[bool, list[tuple[Job, Array, Array]]]:
    """Whether y is the longer, and each job with its two arrays."""
    _check_pad_value(pad_value)
    jobs = _extension_jobs(framework, x.shape, y.shape, x.dtype, y.dtype, replicate, framework.widest_float(x))
    x, y = reshaped(x, matrix_shape(x.shape)), reshaped(y, matrix_shape(y.shape))
    is_swapped = x.shape[1] < y.shape[1]
    long, short = (y, x) if is_swapped else (x, y)
    if len(jobs) == 1:
        return is_swapped, [(jobs[0], reshaped(long, jobs[0].x_shape), reshaped(short, jobs[0].y_shape or ()))]
    xp, (head, tail), width = framework.xp, jobs, short.shape[1]
    padding = xp.full(tail.y_shape, pad_value, dtype=getattr(xp, tail.working_type), device=framework.device(x))
    # The gradient of a tensor's split is one concatenation; that of two slices is two zero arrays and their sum.
    parts = (
        long.split_with_sizes((width, tail.x_shape[1]), 1)
        if hasattr(long, "split")
        else (long[:, :width], long[:, width:])
    )
    return is_swapped, [(head, parts[0], short), (tail, parts[1], padding)]


def _extended_product(framework: Framework, x: Array, y: Array, parts: list[tuple[Job, Array, Array]]) -> Array:
    """As one dot product, which stays in range where its parts do not."""
    (job, head, short), *tails = parts
    x, y = reshaped(x, matrix_shape(x.shape)), reshaped(y, matrix_shape(y.shape))
    xp, long = framework.xp, y if x.shape[1] < y.shape[1] else x
    short = framework.astype(short, job.working_type)
    if tails:
        extended = xp.concat((short, xp.broadcast_to(tails[0][2], tails[0][1].shape)), axis=1)
    else:
        extended = xp.broadcast_to(short, head.shape).reshape(long.shape)
    return _value(_DOT, long, extended)


def _restored(gradient: Array, like: Array) -> Array:
    return gradient if gradient.shape == like.shape else gradient.reshape(like.shape)


def _describe_padded(
    x: Operand, y: Operand, pad_value: float, replicate: bool, grad: Operand | None = None
) -> Description:
    _check_pad_value(pad_value)
    _extension_jobs(x.framework, x.shape, y.shape, x.dtype, y.dtype, replicate, x.widest)
    extended = max(matrix_shape(x.shape), matrix_shape(y.shape))
    return _describe_job(_job(x.framework, _DOT, extended, extended, x.dtype, y.dtype, x.widest), x, y, grad)


@described(_describe_padded)
def dot_product_with_padding(x: Any, y: Any, pad_value: float = 0.0, replicate: bool = False) -> Array:
    """`dot_product` of rows whose widths may differ, either way round.

    The shorter row is extended with `pad_value` or, with `replicate`, repeated whole (a b a b), for
    which its width must divide the other.
    """
    framework, x, y = adopt(x, y)
    parts = _extension(framework, x, y, pad_value, replicate)[1]
    if len(parts) == 1 and len(parts[0][0].out_shape) == 1:
        return framework.run(*parts[0])

    def summed() -> Array:
        head, *tails = (framework.run(*part) for part in parts)
        return head + tails[0] if tails else head.sum(1)

    return quick_or_safe(framework, summed, lambda: _extended_product(framework, x, y, parts), x, y)


@described(_describe_padded, *_OF_A_GRADIENT)
def dot_product_with_padding_gradient(
    x: Any, y: Any, grad: Any, pad_value: float = 0.0, replicate: bool = False
) -> Gradients:
    """The gradients of `dot_product_with_padding`. A replicated row's is summed over its repeats."""
    framework, x, y = adopt(x, y)
    is_swapped, (head, *tails) = _extension(framework, x, y, pad_value, replicate)
    out_shape = head[0].out_shape
    grad = companion(framework, x, "grad", grad, out_shape[:1])
    spread = framework.xp.broadcast_to(grad[:, None], out_shape) if len(out_shape) == 2 else grad
    for_long, for_short = gradients(framework, *head, None, spread)
    for tail in tails:
        for_long = framework.xp.concat((for_long, gradients(framework, *tail, None, grad, (True, False))[0]), axis=1)
    dx, dy = (for_short, for_long) if is_swapped else (for_long, for_short)
    return _restored(dx, x), _restored(dy, y)
