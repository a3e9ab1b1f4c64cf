"""What `torch.compile` records: calls whose bodies it traces without reading, for it cannot read a `jvp` rule."""

from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from nearfar.engines.job import Array, Job, Needs
from nearfar.frameworks.torch import derivatives, library
from nearfar.frameworks.torch.derivatives import Gradients


def constants(fields: tuple[Any, ...]) -> list[Any]:
    # The compiler makes floats symbolic, but an operator takes only constants.
    return [guard_scalar(one) if isinstance(one, float) else one for one in fields]


def forward(job: Job, engine: str | None, x: Array, y: Array | None, keep: bool) -> tuple[Array, Array | None]:
    return _recorded_forward(x, y, keep, *constants(library.described(job, engine)))


def backward(
    job: Job, engine: str | None, x: Array, y: Array | None, residual: Array | None, grad: Array, needs: Needs
) -> Gradients:
    return _recorded_backward(x, y, residual, grad, tuple(needs), *constants(library.described(job, engine)))


def _recorded_forward(x: Array, y: Array | None, keep: bool, *fields: Any) -> tuple[Array, Array | None]:
    return derivatives.forward(*library.rebuilt(x, y, fields), x, y, keep)


def _recorded_backward(x: Array, y: Array | None, residual: Array, grad: Array, needs: Any, *fields: Any) -> Gradients:
    return derivatives.backward(*library.rebuilt(x, y, fields), x, y, residual, grad, needs)


torch.compiler.allow_in_graph([_recorded_forward, _recorded_backward])
