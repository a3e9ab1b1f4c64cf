"""Mapped tensors in the form that `frameworks.batching` wants."""

from dataclasses import replace

from nearfar.engines.job import Array, Job


def in_front(tensor: Array | None, axis: int | None, size: int, place: int = 0) -> Array:
    """The tensor with its batch axis at `place`. One that has none is repeated `size` times, as a view."""
    if tensor is None:
        return None
    if axis is not None:
        return tensor.movedim(axis, place)
    return tensor.unsqueeze(place).expand(*tensor.shape[:place], size, *tensor.shape[place:])


def with_more_rows(job: Job, x: Array, axis: int) -> tuple[Job, Array]:
    """For a log-sum-exp in which only x is mapped, the job that takes all its rows at once, and those rows."""
    rows = x.movedim(axis, -3).flatten(-3, -2)
    return replace(job, x_shape=tuple(rows.shape), out_shape=tuple(rows.shape[:-1])), rows
