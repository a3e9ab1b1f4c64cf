"""What Caffe2's and Paddle's operators share: a batch of rows on axis 0, and gradients as functions."""

import math
from dataclasses import replace
from typing import Any

from nearfar.engines.job import Array, Job, Needs, Shape
from nearfar.frameworks.dispatch import Framework, framework_of, remembered, takes
from nearfar.operators.schema import Description, Operand
from nearfar.operators.schema_flops import backward_flops, forward_flops

Gradients = tuple[Array, Array]


def matrix_shape(shape: Shape) -> tuple[int, int]:
    """Axis 0 is the batch and the rest is one vector. A 0-d array is one vector."""
    return (shape[0], math.prod(shape[1:])) if shape else (1, 1)


def reshaped(array: Array, shape: Shape) -> Array:
    """For a change of rank only. Reshaping a tensor to its own shape would still cost a microsecond."""
    return array if array is None or array.ndim == len(shape) else array.reshape(shape)


@remembered
def check_companion(framework: Framework, name: str, shape: Shape, dtype: Any, expected: Shape) -> None:
    """A companion is an array that goes with x and y: the result's gradient, or a saved result."""
    if tuple(shape) != expected:
        raise ValueError(f"{name} must have shape {expected}, got {tuple(shape)}")
    if not framework.type_name(dtype).startswith(("float", "bfloat", "int", "uint", "bool")):
        raise TypeError(f"{name} must hold real numbers, got dtype {framework.type_name(dtype)}")


def companion(framework: Framework, x: Array, name: str, value: Any, expected: Shape) -> Array:
    if type(value) is not type(x) and not takes(framework, framework_of(value)):
        raise TypeError(f"{name} must be an array of {framework.NAME}, as x is, got {type(value).__name__}")
    array = framework.adopt(value, name)
    check_companion(framework, name, array.shape, array.dtype, expected)
    if framework.device(array) != framework.device(x):
        raise ValueError(f"x and {name} must be on one device, got {x.device} and {array.device}")
    return array


@remembered
def _on_floats(job: Job) -> Job:
    """A gradient has its input's type, which an integer could not hold."""
    x_type, y_type = (name if name and "float" in name else job.working_type for name in (job.x_type, job.y_type))
    return replace(job, x_type=x_type, y_type=y_type)


def gradients(
    framework: Framework, job: Job, x: Array, y: Array, state: Array | None, grad: Array, needs: Needs = (True, True)
) -> Gradients:
    if "float" not in job.x_type or "float" not in (job.y_type or ""):
        job = _on_floats(job)
        x, y = framework.astype(x, job.x_type), framework.astype(y, job.y_type or "")
    return framework.backward(job, x, y, state, grad, needs)


def describe_gradients(job: Job, x: Operand, y: Operand, has_state: bool, needs: Needs = (True, True)) -> Description:
    floats = _on_floats(job)
    dx = x.result(x.shape, floats.x_type) if needs[0] else None
    dy = y.result(y.shape, floats.y_type or "") if needs[1] else None
    recomputes = job.residual_shape is not None and not has_state
    return Description((dx, dy), backward_flops(job, needs) + recomputes * forward_flops(job))
