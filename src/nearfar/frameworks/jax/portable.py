"""A job's value or any of its derivatives on the portable engine, a tile at a time."""

import importlib
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nearfar.engines.job import Array, Job, Shape
from nearfar.engines.portable import jax_arrays, triangles
from nearfar.engines.portable.duals import Dual, dual
from nearfar.frameworks.batching import as_all_pairs
from nearfar.frameworks.jax.derivatives import Call, Each, Operands, needed, placed, result_forms
from nearfar.frameworks.jax.loops import Labels, Sum, Tile, over_tiles, tile_shape


def _along(direction: Each, function: Callable[[Each], Any], inputs: Each) -> Any:
    """Forward mode, which keeps nothing and lets no NaN in from a branch that `where` discards."""
    moves = tuple(one is not None for one in direction)

    def of_moving(*moving: Array) -> Any:
        return function(
            tuple(old if new is None else new for old, new in zip(inputs, placed(moving, moves), strict=True))
        )

    return jax.jvp(of_moving, needed(inputs, moves), needed(direction, moves))[1]


def _untiled(job: Job, call: Call, operands: Operands) -> Sequence[Array]:
    operands = jax.tree.map(lambda one: one.astype(job.working_type), operands)
    (x, y, *_), grad, working = operands.inputs, operands.grad, job.working_type
    y_shape, y_type = (None, None) if y is None else (y.shape, working)
    job = replace(job, x_shape=x.shape, y_shape=y_shape, x_type=working, y_type=y_type)
    pattern = importlib.import_module(f"nearfar.engines.portable.{job.pattern}")
    if not operands.directions:
        if call.needs:
            return needed(pattern.backward(job, *operands.inputs, operands.fixed, grad, call.needs, False), call.needs)
        return list(pattern.forward(job, *operands.inputs, call.keep, False)[: 1 + call.keep])

    def first(inputs: Each) -> Sequence[Array]:
        duals = [*map(dual, inputs, operands.directions[0])]
        if not call.needs:
            return [pattern.tangent(job, *duals, False)]
        found = needed(pattern.backward(job, *duals, None, grad, call.needs, False), call.needs)
        return [one.tangent if isinstance(one, Dual) else jnp.zeros_like(one) for one in found]

    function: Callable[[Each], Sequence[Array]] = first
    for direction in operands.directions[1:]:
        function = partial(_along, direction, function)
    return function(operands.inputs)


class _Grid(NamedTuple):
    """The axes on which a job may be cut, and where its arrays have them."""

    lengths: Shape
    item_size: int
    inputs: tuple[Labels, ...]
    out: Labels


def _grid(job: Job) -> _Grid:
    x, y, out = job.x_shape, job.y_shape or (), job.out_shape
    batch = tuple(range(len(x) - 2))
    rows = (*batch, len(batch))
    if job.pattern == "logsumexp":
        return _Grid(out, y[-2] * max(y[-1], 1), (rows, batch, batch, batch), rows)
    if job.pattern == "all_pairs":
        return _Grid(out, x[-1], (rows, (*batch, len(rows))), (*rows, len(rows)))
    if as_all_pairs(job) is None:  # no temporary is larger than an input
        return _Grid((), 1, ((), ()), ())
    kept = [axis for axis in range(len(x)) if len(out) == len(x) or axis not in job.axes]
    sides = ([None if n == 1 or axis in job.axes else kept.index(axis) for axis, n in enumerate(one)] for one in (x, y))
    return _Grid(out, math.prod(x[axis] for axis in job.axes), tuple(map(tuple, sides)), tuple(range(len(out))))


def _tiled(job: Job, call: Call, operands: Operands, forms: Sequence[Any]) -> Sequence[Array]:
    grid = _grid(job)
    shape = tile_shape(grid.lengths, grid.item_size, jax_arrays.tile_size(operands.inputs[0]))
    if shape == grid.lengths:
        return _untiled(job, call, operands)
    kept = grid.out if job.pattern == "all_pairs" else (None, *grid.out)

    def results(tile: Tile) -> Sequence[Array]:
        inputs, *directions = (
            tuple(map(tile.cut, one, grid.inputs)) for one in (operands.inputs, *operands.directions)
        )
        grad = tile.unrepeated(tile.cut(operands.grad, grid.out), grid.out) if call.needs else None
        part = Operands(inputs, tile.cut(operands.fixed, kept), grad, tuple(directions))
        return _untiled(replace(job, out_shape=shape), call, part)

    def laid(tile: Tile, wholes: list[Array]) -> list[Array]:
        return [*map(tile.put, wholes, (grid.out, kept), results(tile))]

    def added(tile: Tile, sums: list[Sum]) -> list[Sum]:
        each = zip(sums, needed(grid.inputs, call.needs), results(tile), strict=True)
        return [whole.plus_in(tile, labels, terms) for whole, labels, terms in each]

    if not call.needs:
        return list(over_tiles(grid.lengths, shape, laid, [jnp.zeros(one.shape, one.dtype) for one in forms]))
    sums = [Sum.of_nothing(one.shape, job.working_type) for one in forms]
    return [one.total() for one in over_tiles(grid.lengths, shape, added, sums)]


def _against_itself(job: Job, call: Call, operands: Operands) -> Array:
    """By way of the whole square, which is at most twice the size of the result."""
    *batch, n, _ = job.x_shape
    square = replace(job, y_shape=job.x_shape, y_type=job.x_type, out_shape=(*batch, n, n), condensed=False)
    inputs, *directions = ((one[0], one[0]) for one in (operands.inputs, *operands.directions))
    both = operands._replace(inputs=inputs, directions=tuple(directions))
    if job.condensed:
        check_indices(n * (n + 1), "pairs")
        places = triangles.places_above_diagonal(jax_arrays, inputs[0], n, n)

        def spread(entries: Array) -> Array:
            flat = jnp.zeros((*batch, n * n), entries.dtype).at[..., places].set(entries, unique_indices=True)
            return flat.reshape(square.out_shape)

        both = both._replace(**jax.tree.map(spread, {"fixed": both.fixed, "grad": both.grad}))
    if call.needs:
        as_rows, as_columns = _tiled(square, replace(call, needs=(True, True)), both, inputs)
        return as_rows + as_columns
    (out,) = _tiled(square, call, both, [jax.ShapeDtypeStruct(square.out_shape, job.working_type)])
    if job.condensed:
        return jax_arrays.take(out.reshape((*batch, n * n)), places)
    return jnp.where(jnp.arange(n)[:, None] <= jnp.arange(n), out, out.mT)


def check_indices(count: Any, name: str) -> None:
    if isinstance(count, int) and count > np.iinfo(jax.dtypes.canonicalize_dtype(int)).max:
        raise ValueError(f"{count:,} {name} need 64-bit indices: set jax_enable_x64")


def compute(job: Job, call: Call, operands: Operands) -> list[Array]:
    forms = result_forms(call, operands)
    if operands.directions or job.pattern == "logsumexp":  # none of these reads the residual
        operands = operands._replace(fixed=None)
    if job.pattern == "all_pairs" and job.y_shape is None:
        results: Sequence[Array] = [_against_itself(job, call, operands)]
    else:
        results = _tiled(job, call, operands, forms)
    return [result.astype(form.dtype) for result, form in zip(results, forms, strict=True)]
