"""Tiles in a loop that is compiled once, as the portable engine's own would unroll into a huge program.

All tiles have one shape, so the last on an axis starts early and repeats some of the one before.
An array's *labels* give, for each of its leading axes, the loop's axis that runs along it, or None.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
from jax import lax

from nearfar.engines.job import Array, Shape

Labels: TypeAlias = tuple[int | None, ...]


class Tile(NamedTuple):
    starts: tuple[Any, ...]
    shape: Shape
    repeated: tuple[Any, ...]  # on each axis, how many of the first entries an earlier tile had too

    def _corner(self, rank: int, labels: Labels) -> list[Any]:
        return [0 if label is None else self.starts[label] for label in labels] + [0] * (rank - len(labels))

    def cut(self, whole: Array | None, labels: Labels) -> Array:
        if whole is None:
            return None
        shape = [whole.shape[axis] if label is None else self.shape[label] for axis, label in enumerate(labels)]
        return lax.dynamic_slice(whole, self._corner(whole.ndim, labels), (*shape, *whole.shape[len(labels) :]))

    def put(self, whole: Array, labels: Labels, part: Array) -> Array:
        return lax.dynamic_update_slice(whole, part, self._corner(whole.ndim, labels))

    def unrepeated(self, part: Array, labels: Labels) -> Array:
        """With 0 in the entries that an earlier tile had."""
        for axis, label in enumerate(labels):
            if label is not None:
                part = jnp.where(lax.broadcasted_iota(int, part.shape, axis) >= self.repeated[label], part, 0)
        return part


def tile_shape(lengths: Shape, item_size: Any, limit: int) -> Shape:
    """The longest axis is halved until a tile's items fit the limit. Symbolic sizes stay whole."""
    shape = list(lengths)
    if all(isinstance(length, int) for length in (*lengths, item_size)):
        while math.prod(shape) > max(limit // max(item_size, 1), 1):
            longest = shape.index(max(shape))
            shape[longest] = (shape[longest] + 1) // 2
    return tuple(shape)


def over_tiles(lengths: Shape, shape: Shape, step: Callable[[Tile, Any], Any], state: Any) -> Any:
    """`state = step(tile, state)` for every tile, in C order."""
    if shape == lengths:
        return step(Tile((0,) * len(shape), shape, (0,) * len(shape)), state)
    counts = [-(-length // size) for length, size in zip(lengths, shape, strict=True)]

    def body(index: Array, state: Any) -> Any:
        firsts = [place * size for place, size in zip(jnp.unravel_index(index, counts), shape, strict=True)]
        repeated = [jnp.maximum(first + size - end, 0) for first, size, end in zip(firsts, shape, lengths, strict=True)]
        return step(Tile(tuple(map(jnp.subtract, firsts, repeated)), shape, tuple(repeated)), state)

    return lax.fori_loop(0, math.prod(counts), body, state)


class Sum(NamedTuple):
    """A running sum with its rounding errors, so that its accuracy does not depend on the number of tiles."""

    rounded: Array
    error: Array

    @staticmethod
    def of_nothing(shape: Sequence[int], type_name: str) -> "Sum":
        return Sum(jnp.zeros(shape, type_name), jnp.zeros(shape, type_name))

    def plus(self, terms: Array) -> "Sum":
        total = self.rounded + terms
        taken = total - self.rounded
        error = (self.rounded - (total - taken)) + (terms - taken)
        return Sum(total, self.error + jnp.where(jnp.isfinite(error), error, 0.0))

    def plus_in(self, tile: Tile, labels: Labels, terms: Array) -> "Sum":
        part = Sum(*(tile.cut(one, labels) for one in self)).plus(terms)
        error = tile.put(self.error, labels, part.error)
        # An error is never NaN. Unless this update waits for that one, XLA copies the whole sum for every tile.
        rounded = jnp.where(jnp.isnan(tile.cut(error, labels)), jnp.nan, part.rounded)
        return Sum(tile.put(self.rounded, labels, rounded), error)

    def total(self) -> Array:
        return self.rounded + self.error
