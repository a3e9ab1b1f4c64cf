"""Gathering rows and adding them back, each the other's transpose, under every transform.

PyTorch's own pair adds with atomics, so its bits change from run to run. Index -1 is no row: it
gathers zeros, and what is added to it is dropped.
"""

from collections.abc import Callable
from typing import Any

import torch

from nearfar.engines.job import Array
from nearfar.engines.portable import torch_arrays
from nearfar.frameworks.listing import stacked
from nearfar.frameworks.torch import private
from nearfar.frameworks.torch.batching import in_front
from nearfar.frameworks.torch.library import LIBRARY
from nearfar.frameworks.torch.search.row_sums import RowSums

LIBRARY.define("add_rows(Tensor terms, Tensor rows, SymInt count) -> Tensor")


@private.never_compiled
def _add_rows(terms: Array, rows: Array, count: int) -> Array:
    if terms.numel() == 0 or count == 0:
        return terms.new_zeros((count, terms.shape[1]))
    sums = RowSums(count)
    sums.add(rows.clamp_min(0), torch.where(rows[:, None] >= 0, terms, 0.0), len(rows))
    return sums.total()


LIBRARY.impl("add_rows", _add_rows, "CompositeExplicitAutograd")
torch.library.register_fake(
    "nearfar::add_rows", lambda terms, rows, count: terms.new_empty((count, terms.shape[1])), lib=LIBRARY
)


def picked(source: Array, rows: Array) -> Array:
    """`source[rows]` in PyTorch's own operations."""
    if source.shape[0] == 0:
        return source.new_zeros((rows.shape[0], source.shape[1]))
    return torch.where(rows[:, None] >= 0, source.index_select(0, rows.clamp_min(0)), 0.0)


class _Linear(torch.autograd.Function):
    """Of (source or terms, rows, the number of rows that are indexed)."""

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Any, ...], output: Array) -> None:
        _, rows, context.count = inputs
        context.save_for_backward(rows)
        context.save_for_forward(rows)


def _mapped(function: Callable[..., Array], size: int, axes: Any, values: Array, rows: Array, count: int) -> Array:
    values, rows = in_front(values, axes[0], size), in_front(rows, axes[1], size)
    return function(values.flatten(0, 1), stacked(torch_arrays, rows, count).flatten(), size * count)


def _tangent(function: Callable[..., Array], context: Any, tangent: Array) -> Array:
    with private.tracking_tangents():
        return function(tangent, *context.saved_tensors, context.count)


class _Gather(_Linear):
    @staticmethod
    def forward(source: Array, rows: Array, count: int) -> Array:
        return picked(source, rows)

    @staticmethod
    def backward(context: Any, grad: Array) -> Any:
        return add_rows(grad, *context.saved_tensors, context.count), None, None

    @staticmethod
    def jvp(context: Any, *tangents: Array) -> Array:
        return _tangent(gather, context, tangents[0])

    @staticmethod
    def vmap(info: Any, axes: Any, source: Array, rows: Array, count: int) -> Any:
        size = info.batch_size
        whole = in_front(rows, axes[1], size)
        if axes[0] is None:
            return gather(source, whole.flatten(), count).unflatten(0, whole.shape), 0
        return _mapped(gather, size, axes, source, rows, count).unflatten(0, whole.shape), 0


class _AddRows(_Linear):
    @staticmethod
    def forward(terms: Array, rows: Array, count: int) -> Array:
        with private.below_autograd():
            return torch.ops.nearfar.add_rows.default(terms, rows, count)

    @staticmethod
    def backward(context: Any, grad: Array) -> Any:
        return gather(grad, *context.saved_tensors, context.count), None, None

    @staticmethod
    def jvp(context: Any, *tangents: Array) -> Array:
        return _tangent(add_rows, context, tangents[0])

    @staticmethod
    def vmap(info: Any, axes: Any, terms: Array, rows: Array, count: int) -> Any:
        return _mapped(add_rows, info.batch_size, axes, terms, rows, count).unflatten(0, (info.batch_size, count)), 0


gather: Callable[..., Array] = _Gather.apply
add_rows: Callable[..., Array] = _AddRows.apply
