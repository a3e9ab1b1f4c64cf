"""One primitive for an operation's value and its derivatives of every order, in both modes.

With *directions* u, v, ..., each holding a tangent or None for every input, it computes either

    the derivative along them, f'[u, v, ...], which with no direction is the value, or
    the gradient of the sum of grad * f'[u, v, ...], for the inputs in `needs`.

Each is linear in `grad` and in every direction, and symmetric in the directions. So its own
derivative and its transposes are again of these two kinds, JAX never differentiates a kernel or a
loop, and no order of derivative keeps anything of size n*m*d.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, TypeAlias

import jax

from nearfar.engines.job import Array, Needs
from nearfar.frameworks.jax import private

Each: TypeAlias = tuple[Array | None, ...]  # for each of an operation's inputs


class Operands(NamedTuple):
    inputs: Each
    fixed: Any = None  # arrays that have no derivative: a residual, or indices
    grad: Array | None = None
    directions: tuple[Each, ...] = ()


@dataclass(frozen=True)
class Call:
    operation: "Operation"
    engine: str | None
    needs: Needs = ()  # for a gradient, which returns only those that are needed
    keep: bool = False  # for a value: whether the operation's own residual is a second result
    tree: Any = None  # how the primitive's operands make up `Operands`


class Operation(Hashable, Protocol):
    def forms(self, call: Call) -> private.Forms:
        """Of the results, unless they are gradients."""

    def compute(self, call: Call, operands: Operands, has_host: bool) -> Sequence[Array]: ...

    def mapped(self, call: Call, operands: Operands, size: int) -> Sequence[Array]:
        """The mapped axis is in front of every array, with length 1 where there is none."""

    def apply(self, call: Call, operands: Operands) -> Sequence[Array]:
        """`bind`, after any change to a better form."""


def bind(call: Call, operands: Operands) -> list[Array]:
    leaves, tree = jax.tree.flatten(operands)
    return _bind(*leaves, call=replace(call, tree=tree))


def needed(items: Sequence[Any], needs: Needs) -> list[Any]:
    return [item for item, need in zip(items, needs, strict=True) if need]


def placed(items: Sequence[Any], needs: Needs) -> Each:
    """The inverse of `needed`, with None in the other places."""
    given = iter(items)
    return tuple(next(given) if need else None for need in needs)


def is_any(each: Each) -> bool:
    return any(one is not None for one in each)


def result_forms(call: Call, operands: Operands) -> private.Forms:
    if not call.needs:
        return call.operation.forms(call)
    return [jax.ShapeDtypeStruct(one.shape, one.dtype) for one in needed(operands.inputs, call.needs)]


def _apply(call: Call, operands: Operands) -> Sequence[Array]:
    return call.operation.apply(call, operands)


def _without(directions: tuple[Each, ...], place: int) -> tuple[Each, ...]:
    return directions[:place] + directions[place + 1 :]


def _present(tangents: Sequence[Any]) -> list[Array | None]:
    return [None if private.is_zero(one) or one.dtype == jax.dtypes.float0 else one for one in tangents]


def _value_jvp(call: Call, inputs: Each, direction: Each) -> Any:
    out, *kept = _apply(replace(call, keep=True), Operands(inputs))
    (tangent,) = _apply(replace(call, keep=False), Operands(inputs, kept[0] if kept else None, None, (direction,)))
    return ([out, *kept], [tangent, *map(private.zero_tangent, kept)]) if call.keep else ([out], [tangent])


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, call: Call) -> Any:
    operands, moving = call.tree.unflatten(primals), call.tree.unflatten(_present(tangents))
    directions, parts = operands.directions, []
    if is_any(moving.inputs):
        if not call.needs and not directions:
            return _value_jvp(call, operands.inputs, moving.inputs)
        parts.append(operands._replace(directions=(*directions, moving.inputs)))
    if moving.grad is not None:
        parts.append(operands._replace(grad=moving.grad))
    for place, direction in enumerate(moving.directions):
        if is_any(direction):
            parts.append(operands._replace(directions=(*_without(directions, place), direction)))
    results = _bind(*primals, call=call)
    if not parts:
        return results, [*map(private.zero_tangent, results)]
    return results, [sum(rest, first) for first, *rest in zip(*(_apply(call, part) for part in parts), strict=True)]


def _transpose(cotangents: Sequence[Any], *leaves: Any, call: Call) -> list[Array | None]:
    is_linear = tuple(map(private.is_linear_operand, leaves))
    operands, linear, given = call.tree.unflatten(leaves), call.tree.unflatten(is_linear), _present(cotangents)
    if not is_any(tuple(given)):
        return [None] * len(leaves)
    if call.needs:
        operands = operands._replace(directions=(*operands.directions, placed(given, call.needs)))
    else:
        operands = operands._replace(grad=given[0])
    if linear.grad:
        found = _apply(replace(call, needs=()), operands._replace(grad=None))
    else:
        ((place, needs),) = ((place, tuple(map(bool, one))) for place, one in enumerate(linear.directions) if any(one))
        found = _apply(replace(call, needs=needs), operands._replace(directions=_without(operands.directions, place)))
    return list(placed(found, is_linear))


_bind = private.primitive(
    "nearfar",
    lambda *leaves, call: result_forms(call, call.tree.unflatten(leaves)),
    lambda has_host, *leaves, call: call.operation.compute(call, call.tree.unflatten(leaves), has_host),
    lambda size, *leaves, call: call.operation.mapped(call, call.tree.unflatten(leaves), size),
    _jvp,
    _transpose,
)
