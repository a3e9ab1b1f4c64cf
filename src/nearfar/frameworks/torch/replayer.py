"""`replay.Replayer` for tensors."""

from collections.abc import Callable, Hashable
from typing import Any

import torch

from nearfar.engines.choice import chosen
from nearfar.engines.job import Array, Job
from nearfar.frameworks.replay import Replay
from nearfar.frameworks.torch import eager
from nearfar.frameworks.torch.derivatives import wants_gradient
from nearfar.frameworks.torch.kernels import OnArrays, kernel_for
from nearfar.frameworks.torch.private import is_ordinary, never_compiled


def form(x: Array, y: Array | None) -> Hashable:
    if not is_ordinary(x, y) or x.is_nested or (y is not None and y.is_nested):
        return None
    if y is None:
        return x.shape, x.dtype, x.is_contiguous(), x.is_cpu or x.device
    return (
        x.shape,
        y.shape,
        x.dtype,
        y.dtype,
        x.is_contiguous(),
        y.is_contiguous(),
        x.is_cpu or x.device,
        y.is_cpu or y.device,
    )


def replay(job: Job, x: Array, y: Array | None) -> Replay | None:
    # The type that a drop-in gives for any other depends on autocast and the default type.
    if job.x_type != job.working_type or job.y_type not in (None, job.working_type):
        return None
    engine = chosen.name
    kernel, is_dense = kernel_for(job, engine, x, y), x.is_contiguous() and (y is None or y.is_contiguous())
    launch = is_dense and isinstance(kernel, OnArrays) and kernel.launch_for(job)

    @never_compiled
    def run(x: Array, y: Array | None) -> Array:
        if launch and not ((x.requires_grad or (y is not None and y.requires_grad)) and torch.is_grad_enabled()):
            return torch.from_numpy(launch.forward(x.data_ptr(), None if y is None else y.data_ptr(), False)[0])
        return eager.on_ordinary(kernel, job, engine, (x, y), False)[0]

    return run


def are_bare(x: Array, y: Array) -> bool:
    if not is_ordinary(x, y) or x.is_nested or y.is_nested or wants_gradient(x, y):
        return False
    return bool(x.is_cpu and y.is_cpu and x.is_contiguous() and y.is_contiguous())


@never_compiled
def on_bare(run: Callable[..., tuple[Array, ...]], x: Array, y: Array, *rest: Any) -> tuple[Array, ...]:
    return tuple(map(torch.from_numpy, run(x.data_ptr(), y.data_ptr(), *rest)))
