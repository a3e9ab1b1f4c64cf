"""An operator's float64 reference: a formula, applied to the vectors that a pairing picks out.

A pairing rearranges the *positions* of the inputs' elements into two arrays of vectors. The same
positions then gather the values and scatter the gradients, so no operator needs a derivative of its own.
Arrays of `np.longdouble` give a reference in that type.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from nearfar.testing.contract import Expected, ExpectedGradient, ExpectedValues
from nearfar.testing.dtypes import Floats, rounded
from nearfar.testing.formulas import Formula

Positions: TypeAlias = Floats
Pairing: TypeAlias = Callable[..., Sequence[Positions]]

FILLER = 0  # the position of a constant that is no input's element


def upstream_for(shape: tuple[int, ...]) -> Floats:
    """A gradient of the result with both signs and some zeros, which every floating type holds exactly."""
    values = np.random.default_rng(shape).standard_normal(shape)
    return rounded(np.where(np.abs(values) < 0.1, 0.0, values), "bfloat16")


def _scatter(terms: Floats, positions: Positions, count: int) -> Floats:
    """The sum at each position, of terms with which `positions` broadcasts."""
    shape = np.broadcast_shapes(terms.shape, positions.shape)
    positions = positions.reshape((1,) * (len(shape) - positions.ndim) + positions.shape)
    shared = tuple(axis for axis, length in enumerate(positions.shape[:-1]) if length == 1)
    summed = np.broadcast_to(terms, (*shape[:-1], terms.shape[-1])).sum(shared, keepdims=True)
    sums = np.zeros(count, summed.dtype)
    np.add.at(sums, positions.ravel(), np.broadcast_to(summed, positions.shape).ravel())
    return sums


@np.errstate(all="ignore")
def evaluate(
    formula: Formula, pairing: Pairing, arrays: Sequence[Floats], upstream: Floats | None, filler: float = 0.0
) -> Expected:
    pool = np.concatenate([np.full(1, filler, np.result_type(*arrays, 0.0)), *(array.ravel() for array in arrays)])
    ends = np.cumsum([1, *(array.size for array in arrays)])
    places = [np.arange(end - a.size, end).reshape(a.shape) for a, end in zip(arrays, ends[1:], strict=True)]
    sides = pairing(*places)
    pairs = formula(*(pool[side] for side in sides))
    upstream = upstream_for(pairs.value.shape) if upstream is None else upstream
    weight = upstream[..., None]

    (exact, error_scale), row = np.zeros((2, len(pool)), np.result_type(pool, np.float64)), np.arange(len(pool))
    for side, slope, size in zip(sides, pairs.slopes, pairs.slope_scales, strict=True):
        exact += _scatter(np.where(weight == 0, 0.0, weight * slope), side, len(pool))
        error_scale += _scatter(np.where(weight == 0, 0.0, np.abs(weight) * size[..., None]), side, len(pool))
        row[side] = side[..., :1]
    gradients = tuple(ExpectedGradient(*(np.asarray(a[place]) for a in (exact, error_scale, row))) for place in places)
    return Expected(ExpectedValues(np.asarray(pairs.value), np.asarray(pairs.error_scale)), upstream, gradients)


def along(axis: Any, keepdims: bool = False) -> Pairing:
    """Matched vectors along one axis, several, or all (None). Without y, it is the filler."""

    def pairing(x: Positions, y: Positions | None = None) -> tuple[Positions, Positions]:
        y = np.full_like(x, FILLER) if y is None else y
        whole = np.broadcast_shapes(x.shape, y.shape)
        rank = len(whole)
        axes = list(range(rank)) if axis is None else [int(one) % rank for one in np.atleast_1d(axis)]

        def vectors(side: Positions) -> Positions:
            own = (1,) * (rank - side.ndim) + side.shape
            side = np.broadcast_to(side, [whole[one] if one in axes else own[one] for one in range(rank)])
            kept = [1 if one in axes else own[one] for one in range(rank) if keepdims or one not in axes]
            moved = np.moveaxis(side, axes, range(rank - len(axes), rank))
            return moved.reshape(*kept, math.prod(whole[one] for one in axes))

        return vectors(x), vectors(y)

    return pairing


def every_pair(x: Positions, y: Positions | None = None) -> tuple[Positions, Positions]:
    return x[..., :, None, :], (x if y is None else y)[..., None, :, :]


def upper_triangle(x: Positions) -> tuple[Positions, Positions]:
    first, second = np.triu_indices(x.shape[-2], 1)
    return x[..., first, :], x[..., second, :]
