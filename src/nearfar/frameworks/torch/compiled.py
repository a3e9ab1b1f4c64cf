"""What `torch.compile` records: calls whose bodies it traces without reading, for it cannot read a `jvp` rule."""

from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from nearfar.engines.job import Array, Gradients, Job, Needs
from nearfar.frameworks.torch import derivatives, library
from nearfar.frameworks.torch.library import Inputs


def constants(fields: tuple[Any, ...]) -> list[Any]:
    # The compiler makes floats symbolic, but an operator takes only constants.
    return [guard_scalar(one) if isinstance(one, float) else one for one in fields]


def forward(job: Job, engine: str | None, inputs: Inputs, keep: bool) -> tuple[Array, Array | None]:
    return _recorded_forward(job.pattern, *inputs, keep, *constants(library.described(job, engine)))


def backward(
    job: Job, engine: str | None, inputs: Inputs, residual: Array | None, grad: Array, needs: Needs
) -> Gradients:
    return _recorded_backward(job.pattern, *inputs, residual, grad, *needs, *constants(library.described(job, engine)))


def _recorded_forward(pattern: str, *arguments: Any) -> tuple[Array, Array | None]:
    return derivatives.forward(*library.OPERATORS[pattern].forward_call(arguments))


def _recorded_backward(pattern: str, *arguments: Any) -> Gradients:
    return derivatives.backward(*library.OPERATORS[pattern].backward_call(arguments))


torch.compiler.allow_in_graph([_recorded_forward, _recorded_backward])
