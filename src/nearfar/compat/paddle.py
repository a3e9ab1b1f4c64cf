"""Paddle's `cos_sim` operator and its gradient operator, for any supported array type."""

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
from nearfar.operators.measures import named_measure
from nearfar.operators.overflow import is_finite, may_look
from nearfar.operators.plans import plan_paired
from nearfar.operators.schema import Description, Operand, described
from nearfar.operators.schema_flops import forward_flops

__all__ = ["cos_sim", "cos_sim_grad"]

_COSINE = named_measure("cosine_similarity", {})
# Scales within these limits have normal reciprocals.
_SCALE_LIMITS = {"float32": (2.0**-126, 2.0**126), "float64": (2.0**-1022, 2.0**1022)}


@remembered
def _job(framework: Framework, x_shape: Shape, y_shape: Shape, x_dtype: Any, y_dtype: Any, widest: str) -> Job:
    x_shape, y_shape = tuple(x_shape), tuple(y_shape)
    if len(x_shape) < 2 or x_shape[1:] != y_shape[1:] or (y_shape[0] != 1 and y_shape[0] != x_shape[0]):
        raise ValueError(
            f"x must have shape (rows, features, ...), and y the same or with one row, got {x_shape} and {y_shape}"
        )
    x_matrix, y_matrix = matrix_shape(x_shape), matrix_shape(y_shape)
    return plan_paired(framework, _COSINE, x_matrix, y_matrix, x_dtype, y_dtype, 1, True, None, widest).job


def _result_shapes(job: Job) -> dict[str, Shape]:
    return {"out": job.out_shape, "x_norm": job.out_shape, "y_norm": ((job.y_shape or ())[0], 1)}


def _describe(x: Operand, y: Operand) -> Description:
    job = _job(x.framework, x.shape, y.shape, x.dtype, y.dtype, x.widest)
    outputs = tuple(x.result(shape, job.working_type) for shape in _result_shapes(job).values())
    return Description(outputs, forward_flops(job))


@described(_describe, outputs=("out", "x_norm", "y_norm"))
def cos_sim(x: Any, y: Any) -> tuple[Array, Array, Array]:
    """The cosine similarity of matched rows and the norms of both, each as a column of shape (N, 1).

    Trailing axes are flattened. `y` may have a single row, and `y_norm` is then (1, 1). A zero row
    gives 0. `out` is differentiable; the norms are not.
    """
    framework, x, y = adopt(x, y)
    job = _job(framework, x.shape, y.shape, x.dtype, y.dtype, framework.widest_float(x))
    x, y = reshaped(x, job.x_shape), reshaped(y, job.y_shape or ())
    state: Array  # x.y, x.x and y.y of the scaled rows, then their two scales
    out, state = framework.run_keeping(job, x, y)
    norms = framework.xp.sqrt(state[1:3]) * state[3:]
    if y.shape[0] == x.shape[0]:
        return out, norms[0], norms[1]
    return out, norms[0], norms[1, :1] if x.shape[0] else cos_sim(y, y)[2]


def _describe_grad(x: Operand, y: Operand, need_x: bool, need_y: bool, **companions: Operand) -> Description:
    job = _job(x.framework, x.shape, y.shape, x.dtype, y.dtype, x.widest)
    for name, given in companions.items():
        check_companion(x.framework, name, given.shape, given.dtype, _result_shapes(job).get(name, job.out_shape))
    return describe_gradients(job, x, y, True, (need_x, need_y))


def _state(framework: Framework, job: Job, out: Array, x_norm: Array, y_norm: Array) -> Array:
    """Scaled by their own norms, rows have squares of 1 (or 0), and their dot product is the cosine."""
    xp = framework.xp
    y_norm = y_norm if y_norm.shape == x_norm.shape else xp.broadcast_to(y_norm, job.out_shape)
    norms = framework.astype(xp.stack((x_norm, y_norm)), job.working_type)
    scales = norms.clip(*_SCALE_LIMITS[job.working_type])
    lengths = norms / scales
    product = framework.astype(out, job.working_type) * lengths.prod(axis=0, keepdims=True)
    return xp.concat((product, lengths * lengths, scales))


@described(_describe_grad, ("x", "y", "out", "x_norm", "y_norm", "grad"), ("dx", "dy"))
def cos_sim_grad(
    x: Any, y: Any, out: Any, x_norm: Any, y_norm: Any, grad: Any, *, need_x: bool = True, need_y: bool = True
) -> Gradients:
    """The gradients `(dx, dy)` of `cos_sim`, from its three results and the gradient of `out`, (N, 1).

    A single row of `y` gets the sum over the rows of `x`. A gradient that is not needed is None.
    """
    framework, x, y = adopt(x, y)
    job = _job(framework, x.shape, y.shape, x.dtype, y.dtype, framework.widest_float(x))
    named = zip(_result_shapes(job).items(), (out, x_norm, y_norm), strict=True)
    saved = [companion(framework, x, name, value, shape) for (name, shape), value in named]
    grad = companion(framework, x, "grad", grad, job.out_shape)
    if not (need_x or need_y):
        return None, None
    matrices = reshaped(x, job.x_shape), reshaped(y, job.y_shape or ())
    # A norm that has overflowed says too little, so the rows are then summed again.
    is_lost = any(may_look(framework, norm) and not is_finite(framework, norm) for norm in saved[1:])
    state = None if is_lost else _state(framework, job, *saved)
    dx, dy = gradients(framework, job, *matrices, state, grad, (bool(need_x), bool(need_y)))
    return reshaped(dx, x.shape), reshaped(dy, y.shape)
