"""Derivatives of every order, in both modes, for the values that a search has found.

`nearfar::listed` returns the values that it is given, and has the derivatives of the metric on the
listed pairs (see `listing`). The gradient, `nearfar::listed_backward`, works in chunks. Tangents
and the gradient's own derivatives gather all pairs at once, and come from the portable engine.
"""

from collections.abc import Callable
from typing import Any

import torch

from nearfar.engines.job import Array, Needs
from nearfar.engines.portable import paired as portable_paired
from nearfar.engines.portable import search as portable_search
from nearfar.engines.portable import torch_arrays
from nearfar.engines.portable.duals import dual
from nearfar.engines.search import Search
from nearfar.frameworks import listing
from nearfar.frameworks.torch import derivatives as paired
from nearfar.frameworks.torch import private
from nearfar.frameworks.torch.batching import in_front
from nearfar.frameworks.torch.derivatives import Gradients, wants_gradient
from nearfar.frameworks.torch.library import LIBRARY, filled
from nearfar.frameworks.torch.search import library
from nearfar.frameworks.torch.search.gathering import add_rows, gather, picked
from nearfar.frameworks.torch.search.gradients import gradients


@private.never_compiled
def knn(search: Search, engine: str | None, queries: Array, corpus: Array, lengths: Any, k: int) -> tuple[Array, Array]:
    """Under any transform."""
    if not paired.is_exporting(engine):
        values, indices = library.knn(search, engine, queries, corpus, lengths, k)
        return of_neighbours(search, engine, queries, corpus, values, indices), indices
    queries = queries.expand(corpus.shape[0], -1, -1)
    values, indices = portable_search.knn(
        search, queries.detach(), corpus.detach(), lengths[0], lengths[1], k, tiled=False
    )
    # The same formula again, so that a gradient meets no row but the neighbours.
    whole = _Whole(
        search,
        queries.flatten(0, 1),
        corpus.flatten(0, 1),
        *listing.of_neighbours(torch_arrays, queries.shape, corpus.shape, indices),
    )
    x, y = whole.sides(picked)
    again = portable_paired.forward(whole.job, x, y, False, tiled=False)[0]
    return torch.where(indices >= 0, again.reshape(indices.shape), values), indices


def of_neighbours(search: Search, engine: str | None, queries: Array, corpus: Array, *found: Array) -> Array:
    values, indices = found
    pairs = listing.of_neighbours(torch_arrays, queries.shape, corpus.shape, indices)
    return _listed(search, engine, values, queries.flatten(0, 1), corpus.flatten(0, 1), *pairs)


def of_matches(search: Search, engine: str | None, queries: Array, corpus: Array, *found: Array) -> Array:
    values, indices, offsets = found
    owners = torch.repeat_interleave(offsets.diff(), output_size=len(indices))
    pairs = listing.of_matches(queries.shape, corpus.shape, indices, owners)
    return _listed(search, engine, values, queries.flatten(0, 1), corpus.flatten(0, 1), *pairs)


def _listed(search: Search, engine: str | None, values: Array, x: Array, y: Array, *pairs: Array) -> Array:
    """`values` has one entry for each pair, in any shape."""
    if private.is_ordinary(x, y):
        return _apply_ordinary(search, engine, [values], x, y, *pairs)
    return _apply_value(search, engine, values, x, y, *pairs)


class _Whole:
    """All the listed pairs as one paired job. A missing pair is two constant zero vectors."""

    def __init__(self, search: Search, x: Array, y: Array, rows: Array | None, columns: Array) -> None:
        rows = torch.arange(columns.shape[0], device=x.device) if rows is None else rows
        self.sources = x, y
        self.indices = torch.where(columns >= 0, rows[:, None], -1).flatten(), columns.flatten()
        self.dtype, shape = getattr(torch, search.working_type), (*columns.shape, x.shape[1])
        self.job = listing.paired_job(search, shape, shape)

    def sides(self, pick: Callable[[Array, Array], Array], sources: Any = None) -> list[Array]:
        both = zip(sources or self.sources, self.indices, strict=True)
        return [None if one is None else pick(one.to(self.dtype), at).reshape(self.job.x_shape) for one, at in both]

    def moving(self, tangents: Any) -> list[Array]:
        def pick(source: Array, rows: Array) -> Array:
            return gather(source, rows, source.shape[0])

        return list(map(dual, self.sides(pick), self.sides(pick, tangents)))

    def gradient_tangents(self, sides: list[Array], grad: Array, needs: Needs) -> Gradients:
        def added(terms: Array | None, rows: Array, like: Array) -> Array | None:
            if terms is None:
                return None
            return add_rows(terms.reshape(rows.shape[0], like.shape[1]), rows, like.shape[0]).to(like.dtype)

        found = paired.gradient_tangents(self.job, sides, grad, needs)
        dx, dy = map(added, found, self.indices, self.sources)
        return dx, dy


def _backward(search: Search, engine: str | None, needs: Needs, *tensors: Array) -> Gradients:
    x, y, rows, columns, grad = tensors
    is_final = not (wants_gradient(x, y) or wants_gradient(grad, None))
    if is_final and private.is_ordinary(x, y) and private.is_ordinary_gradient(grad):
        return gradients(search, engine, x, y, rows, columns, grad, needs)
    return tuple(_apply_gradient(search, engine, needs, *tensors))


@private.never_compiled
def _value_backward(context: Any, grad: Array | None) -> tuple[Array | None, ...]:
    if grad is None:
        return (None,) * 7
    *pairs, columns = context.saved_tensors
    found = _backward(*context.call, context.needs_input_grad[3:5], *pairs, columns, grad.reshape(columns.shape))
    return None, None, None, *found, None, None


def _mapped(size: int, axes: Any, needs: Needs, x: Array, y: Array, rows: Array, columns: Array) -> tuple[Array, ...]:
    """A batch of lists as one list. A side that is not mapped is repeated only for gradients of its own."""
    x, y = (in_front(one, axis, size if need else 1) for one, axis, need in zip((x, y), axes, needs, strict=False))
    pairs = in_front(rows, axes[2], 1), in_front(columns, axes[3], 1)
    return x.flatten(0, 1), y.flatten(0, 1), *listing.mapped(torch_arrays, size, x.shape, y.shape, *pairs)


class _Ordinary(torch.autograd.Function):
    """The short route. The values come in a list, as an input could not be returned without a copy."""

    @staticmethod
    def forward(context: Any, search: Search, engine: str | None, values: list[Array], *pairs: Array) -> Array:
        context.call = search, engine
        context.save_for_backward(*pairs)
        return values[0].detach()

    backward: Any = staticmethod(_value_backward)


class _Value(torch.autograd.Function):
    @staticmethod
    def forward(search: Search, engine: str | None, values: Array, x: Array, y: Array, rows: Any, columns: Any) -> Any:
        with private.below_autograd():
            return torch.ops.nearfar.listed.default(values, x, y, rows, columns, *library.described(search, engine))

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Any, ...], output: Array) -> None:
        context.call, context.shape = inputs[:2], output.shape
        context.set_materialize_grads(False)
        context.save_for_backward(*inputs[3:])
        context.save_for_forward(*inputs[3:])

    backward: Any = staticmethod(_value_backward)

    @staticmethod
    def jvp(context: Any, *tangents: Array | None) -> Array:
        with private.tracking_tangents():
            whole = _Whole(context.call[0], *paired.primals(context))
            return paired.tangent(whole.job, *whole.moving(tangents[3:5])).reshape(context.shape)

    @staticmethod
    def vmap(info: Any, axes: Any, search: Search, engine: str | None, values: Array, *pairs: Array) -> Any:
        size = info.batch_size
        values = in_front(values, axes[2], size)
        return _apply_value(search, engine, values, *_mapped(size, axes[3:], (False, False), *pairs)), 0


class _Gradient(torch.autograd.Function):
    @staticmethod
    def forward(
        search: Search, engine: Any, needs: Needs, x: Array, y: Array, rows: Array, columns: Array, grad: Array
    ) -> Gradients:
        fields = library.described(search, engine)
        with private.below_autograd():
            dx, dy = torch.ops.nearfar.listed_backward.default(x, y, rows, columns, grad, *needs, *fields)
        return dx if needs[0] else None, dy if needs[1] else None

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Any, ...], output: Gradients) -> None:
        context.search, _, context.needs, *tensors = inputs
        context.set_materialize_grads(False)
        context.save_for_backward(*tensors)
        context.save_for_forward(*tensors)

    @staticmethod
    @private.never_compiled
    def backward(context: Any, *directions: Array | None) -> tuple[Array | None, ...]:
        # The Hessian is symmetric, so pulling a direction back is the same as pushing it forward.
        if all(direction is None for direction in directions):
            return (None,) * 8
        *pairs, grad = context.saved_tensors
        whole, needs = _Whole(context.search, *pairs), context.needs_input_grad[-5:]
        sides = whole.moving(directions)
        found = whole.gradient_tangents(sides, grad, needs[:2]) if any(needs[:2]) else (None, None)
        return None, None, None, *found, None, None, paired.tangent(whole.job, *sides) if needs[4] else None

    @staticmethod
    def jvp(context: Any, *tangents: Array | None) -> Gradients:
        with private.tracking_tangents():
            *pairs, grad = paired.primals(context)
            whole = _Whole(context.search, *pairs)
            return whole.gradient_tangents(whole.moving(tangents[3:5]), dual(grad, tangents[7]), context.needs)

    @staticmethod
    def vmap(info: Any, axes: Any, search: Search, engine: str | None, needs: Needs, *tensors: Array) -> Any:
        size = info.batch_size
        grad = in_front(tensors[4], axes[7], size).flatten(0, 1)
        found = _apply_gradient(search, engine, needs, *_mapped(size, axes[3:], needs, *tensors[:4]), grad)
        shapes = (in_front(one, axis, size).shape for one, axis in zip(tensors[:2], axes[3:5], strict=True))
        results = tuple(None if one is None else one.reshape(shape) for one, shape in zip(found, shapes, strict=True))
        return results, tuple(None if one is None else 0 for one in results)


_apply_ordinary = private.bare_apply(_Ordinary)
_apply_value: Callable[..., Any] = _Value.apply
_apply_gradient: Callable[..., Any] = _Gradient.apply


def _copy(values: Array, *rest: Any) -> Array:
    return values.clone(memory_format=torch.contiguous_format)


@private.never_compiled
def _listed_backward(x: Array, y: Array, rows: Array, columns: Array, grad: Array, *rest: Any) -> tuple[Array, ...]:
    return filled(x, *gradients(*library.rebuilt(x, y, rest[2:]), x, y, rows, columns, grad, (rest[0], rest[1])))


def _fake_listed_backward(x: Array, y: Array, *rest: Any) -> tuple[Array, ...]:
    return filled(x, *(one.new_empty(one.shape) if need else None for one, need in zip((x, y), rest[3:5], strict=True)))


@private.never_compiled
def _listed_with_derivatives(values: Array, x: Array, y: Array, *rest: Any) -> Array:
    call: Any = *library.rebuilt(x, y, rest[2:]), values, x, y, *rest[:2]
    return (_apply_value if wants_gradient(x, y) or private.is_in_forward_mode() else _Value.forward)(*call)


@private.never_compiled
def _backward_with_derivatives(x: Array, y: Array, *rest: Any) -> tuple[Array, ...]:
    is_moving = wants_gradient(x, y) or wants_gradient(rest[2], None) or private.is_in_forward_mode()
    call: Any = *library.rebuilt(x, y, rest[5:]), rest[3:5], x, y, *rest[:3]
    return filled(x, *(_apply_gradient if is_moving else _Gradient.forward)(*call))


_PAIRS = "Tensor x, Tensor y, Tensor? rows, Tensor columns"
LIBRARY.define(f"listed(Tensor values, {_PAIRS}, {library.FIELDS}) -> Tensor")
LIBRARY.define(
    f"listed_backward({_PAIRS}, Tensor grad, bool need_x, bool need_y, {library.FIELDS}) -> (Tensor, Tensor)"
)
LIBRARY.impl("listed", _copy, "CompositeExplicitAutograd")
LIBRARY.impl("listed_backward", _listed_backward, "CompositeExplicitAutograd")
torch.library.register_fake("nearfar::listed", _copy, lib=LIBRARY)
torch.library.register_fake("nearfar::listed_backward", _fake_listed_backward, lib=LIBRARY)
# For graphs that hold the operators and are differentiated later.
LIBRARY.impl("listed", _listed_with_derivatives, "Autograd")
LIBRARY.impl("listed_backward", _backward_with_derivatives, "Autograd")
