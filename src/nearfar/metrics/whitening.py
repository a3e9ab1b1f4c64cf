"""Mahalanobis distance: the Euclidean distance of rows times L, where VI = L L^T.

Close rows would lose their gap to the rounding of that product. It is therefore worked out to twice
the working precision, from slices of both factors so short that their products and sums are exact,
and each coordinate keeps its remainder as a second item.
"""

import math
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from nearfar.metrics.definition import Params, Value, Values
from nearfar.metrics.gaps import euclidean
from nearfar.metrics.preparation import (
    SIGNIFICAND_BITS,
    Parameter,
    Preparation,
    Preparer,
    RowOps,
    leading_bits,
    sum_and_error,
)
from nearfar.metrics.weighted import deviations

# Rounding a singular matrix to float32 can leave it an eigenvalue this far below 0, relative to the largest.
_NEGLIGIBLE_EIGENVALUE = 1e-5
# Beyond this condition number, the inverse of a covariance has no correct digit.
_LARGEST_CONDITION = 1e15


def fine_gap(x: Value, y: Value, params: Params) -> Value:
    """Of coordinates that are each a number and its remainder."""
    return (x[0] - y[0]) + (x[1] - y[1])


_OF_FINE_GAPS = euclidean(fine_gap)
_gap_slopes = _OF_FINE_GAPS.slopes


def _slopes(x: Value, y: Value, weights: Values, scales: Values, params: Params) -> tuple[Value, Value]:
    slope = _gap_slopes(x, y, weights, scales, params)[0]
    return (slope, slope), (-slope, -slope)


MAHALANOBIS = replace(_OF_FINE_GAPS, name="mahalanobis", slopes=_slopes, width=2)


def _near(sizes: Any) -> Any:
    """Powers of two, and 1 for 0."""
    return np.ldexp(1.0, np.frexp(sizes)[1])


def _units(matrix: Any) -> Any:
    """What takes the coordinates' units out of a symmetric matrix."""
    return _near(np.sqrt(np.abs(matrix.diagonal())))


def _factor(matrix: Any) -> Any:
    """L^T. Cholesky's is the most accurate, but a singular matrix has none."""
    with suppress(np.linalg.LinAlgError):
        return np.linalg.cholesky(matrix).T
    # Where a diagonal entry is mere rounding, as in a pseudo-inverse, only the matrix as given is nearly semi-definite.
    for units in (_units(matrix), 1.0):
        eigenvalues, vectors = np.linalg.eigh((matrix / units).T / units)
        if eigenvalues[0] >= -_NEGLIGIBLE_EIGENVALUE * eigenvalues[-1]:
            return (vectors * np.sqrt(np.maximum(eigenvalues, 0.0))).T * units * matrix.any(0)
    raise ValueError("VI must be positive semi-definite, got a matrix with a negative eigenvalue")


def _slices(ops: RowOps, values: Value, bits: int, count: int) -> list[Value]:
    """Values of at most 2 as whole numbers, of which the i-th counts units of 2^(-bits (i + 1))."""
    slices = []
    for _ in range(count):
        values = values * 2.0**bits
        slices.append(ops.round(values))
        values = values - slices[-1]
    return slices


def _whitening(ops: RowOps, inverse_covariance: Any, params: Params) -> Preparer:
    whole = _factor(inverse_covariance / 2 + inverse_covariance.T / 2)
    # Each coordinate is first scaled by how much it counts, so that a large one which does not hides no other.
    sizes = np.abs(whole).max(0, initial=0.0)
    units, factor = ops.adopted(_near(sizes) * (sizes > 0)), ops.adopted(whole / _near(sizes))
    working_bits, widest_bits = SIGNIFICAND_BITS[ops.working_type], SIGNIFICAND_BITS[ops.widest_type]
    # A level sums d products of each of its pairs of slices, which together are at most 8 full ones.
    bits = max((widest_bits - math.ceil(math.log2(8 * max(len(whole), 1)))) // 2, 1)
    count = -(-2 * working_bits // bits)
    factor_slices = _slices(ops, factor, bits, count)
    levels = [ops.joined(factor_slices[level::-1]) for level in range(count)]

    def whitened(rows: Value) -> Value:
        rows = ops.cast(rows, ops.widest_type) * units
        fixed = ops.detach(rows)
        binade = ops.binade(ops.greatest(ops.abs(fixed)))
        slices = _slices(ops, fixed / binade, bits, count)
        high, low = 0.0, 0.0
        for level, others in enumerate(levels):
            part = ops.products(ops.joined(slices[: level + 1]), others) * 2.0 ** (-bits * (level + 2))
            high, error = sum_and_error(high, part)
            low = low + error
        if working_bits < widest_bits:
            leading = leading_bits(ops, high, working_bits - 1)
            high, low = leading, (high - leading) + low
        moving = high * binade + ops.products(rows - fixed, factor)  # zeros, which carry the derivative
        return ops.side_by_side(ops.cast(moving, ops.working_type), ops.cast(low * binade, ops.working_type))

    return whitened


def _inverse_covariance(ops: RowOps, rows: Any) -> Any:
    count, d = rows.shape
    if not np.isfinite(rows).all():
        raise ValueError("VI cannot be estimated from rows that hold NaN or infinity: pass VI")
    columns = deviations(ops, rows)
    covariance = columns @ columns.T / (count - 1)
    units = _units(covariance)
    covariance = covariance / units / units[:, None]
    if d and (count <= d or np.linalg.cond(covariance) > _LARGEST_CONDITION):
        raise ValueError(f"VI cannot be estimated, as these {count} rows of {d} have a singular covariance: pass VI")
    return np.linalg.inv(covariance) / units / units[:, None]


WHITENING = Preparation(_whitening, Parameter("VI", rank=2, estimate=_inverse_covariance))
