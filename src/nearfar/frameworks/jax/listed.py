"""The derivatives of the values that a search has found: a paired job's, on tiles of gathered rows.

The `fixed` arrays are the rows and columns that `frameworks.listing` describes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from nearfar.engines.job import Array, Shape
from nearfar.engines.portable import jax_arrays
from nearfar.engines.search import Search
from nearfar.frameworks import listing
from nearfar.frameworks.batching import merged
from nearfar.frameworks.jax import host, private
from nearfar.frameworks.jax.derivatives import Call, Operands, bind, is_any, needed, result_forms
from nearfar.frameworks.jax.jobs import OfJob, mapped_lengths, with_inputs
from nearfar.frameworks.jax.loops import Sum, Tile, over_tiles, tile_shape
from nearfar.frameworks.jax.row_sums import added_to_rows

# On a CPU a tile's few temporaries stay in the outer cache.
_CPU_TILE_SIZE = 2**19


@dataclass(frozen=True)
class OfPairs:
    search: Search
    shape: Shape  # of the columns

    def __repr__(self) -> str:
        return f"listed {self.search.metric.name}"

    def forms(self, call: Call) -> private.Forms:
        return [jax.ShapeDtypeStruct(self.shape, self.search.working_type)]

    def apply(self, call: Call, operands: Operands) -> Sequence[Array]:
        return bind(replace(call, operation=self), operands)

    def _on_tile(self, call: Call, operands: Operands, tile: Tile) -> tuple[Sequence[Array], list[Array]]:
        """The paired job's results, and the rows of x and y that it took. Row -1 is none."""
        rows, columns = tile.cut(operands.fixed[0], (0,)), tile.cut(operands.fixed[1], (0, 1))
        rows = jnp.arange(tile.shape[0]) + tile.starts[0] if rows is None else rows
        indices, is_found = [rows[:, None], columns], columns >= 0

        def gathered(place: int, source: Array) -> Array:
            return jnp.take(source, indices[place], axis=0, mode="clip").astype(self.search.working_type)

        grad = None
        if call.needs:
            grad = tile.unrepeated(jnp.where(is_found, tile.cut(operands.grad, (0, 1)), 0.0), (0, 1))
        part = with_inputs(operands, gathered)._replace(fixed=None, grad=grad)
        x, y = (jnp.shape(one) for one in part.inputs)  # type: ignore[arg-type]
        results = OfJob(listing.paired_job(self.search, x, y)).apply(call, part)
        return results if call.needs else [jnp.where(is_found, results[0], 0.0)], indices

    def compute(self, call: Call, operands: Operands, has_host: bool) -> Sequence[Array]:
        y: Array = operands.inputs[1]
        forms = result_forms(call, operands)
        if 0 in (*self.shape, *y.shape):
            return [jnp.zeros(form.shape, form.dtype) for form in forms]
        limit = _CPU_TILE_SIZE if has_host else jax_arrays.tile_size(y)
        shape = tile_shape(self.shape, y.shape[1] + listing.INDEX_SIZE, limit)

        def laid(tile: Tile, whole: Array) -> Array:
            return tile.put(whole, (0, 1), self._on_tile(call, operands, tile)[0][0])

        def added(tile: Tile, sums: list[Sum]) -> list[Sum]:
            def add(place: int, whole: Sum, terms: Array) -> Sum:
                if operands.fixed[place] is None:  # each row of x in turn
                    return whole.plus_in(tile, (0,), terms[:, 0])
                return added_to_rows(whole, indices[place], terms, host.is_tuned(call.engine, has_host))

            found, indices = self._on_tile(call, operands, tile)
            return [*map(add, needed((0, 1), call.needs), sums, found)]

        if not call.needs:
            return [over_tiles(self.shape, shape, laid, jnp.zeros(self.shape, self.search.working_type))]
        sums = [Sum.of_nothing(form.shape, self.search.working_type) for form in forms]
        sums = over_tiles(self.shape, shape, added, sums)
        return [one.total().astype(form.dtype) for one, form in zip(sums, forms, strict=True)]

    def mapped(self, call: Call, operands: Operands, size: int) -> Sequence[Array]:
        lengths, forms = mapped_lengths(call, operands, size), result_forms(call, operands)
        x, y = ((length, *one.shape[1:]) for length, one in zip(lengths, jax.tree.leaves(operands.inputs), strict=True))
        rows, columns = listing.mapped(jax_arrays, size, x, y, *operands.fixed)
        whole = with_inputs(operands, lambda place, one: merged(jax_arrays, one, lengths[place]))
        whole = whole._replace(fixed=(rows, columns), grad=merged(jax_arrays, operands.grad, size))
        results = OfPairs(self.search, columns.shape).apply(call, whole)
        shapes = [form.shape[1:] for form in forms] if call.needs else [self.shape]
        return [one.reshape((size, *shape)) for one, shape in zip(results, shapes, strict=True)]


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def with_derivatives(search: Search, engine: str | None, values: Array, sides: Any, pairs: Any) -> Array:
    """The values, one for each pair in any shape, with their derivatives by the `sides` x and y."""
    return lax.stop_gradient(values)


def _jvp(search: Search, engine: str | None, primals: Any, tangents: Any) -> tuple[Array, Array]:
    values, sides, pairs = primals
    direction = tuple(
        None if type(one) is SymbolicZero or one.dtype == jax.dtypes.float0 else one for one in tangents[1]
    )
    if not is_any(direction):
        return values, jnp.zeros_like(values)
    call = Call(OfPairs(search, pairs[1].shape), engine)
    (tangent,) = bind(call, Operands(sides, pairs, None, (direction,)))
    return with_derivatives(search, engine, *primals), tangent.reshape(values.shape)


with_derivatives.defjvp(_jvp, symbolic_zeros=True)
