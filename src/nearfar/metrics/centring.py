"""Rows whose cosine distance is a correlation distance, or a weighted one of either kind."""

import math

from nearfar.metrics.definition import Params, Value
from nearfar.metrics.preparation import Preparation, Preparer, RowOps
from nearfar.metrics.weighted import WEIGHTS, Weighting, relative


def _near_one(ops: RowOps, rows: Value, weights: Value | None) -> Value:
    """Each row times a power of two, so that the coordinates that count can be summed and weighted in range."""
    rows = ops.for_folding(rows)
    if weights is not None:
        rows = ops.where(weights > 0.0, rows, 0.0)
    return rows / ops.binade(ops.greatest(ops.abs(ops.detach(rows))))


def _centred(ops: RowOps, rows: Value, weights: Value | None = None) -> Value:
    """Less the mean, in two steps, so that the first one's rounding is gone too. A constant row gives zeros."""
    rows = _near_one(ops, rows, weights)

    def mean(values: Value) -> Value:
        if weights is None:
            return ops.total(values) / max(values.shape[-1], 1)
        whole = ops.total(weights)
        return ops.total(values * weights) / ops.where(whole == 0.0, 1.0, whole)

    def greatest(values: Value) -> Value:
        return ops.greatest(values if weights is None else ops.where(weights > 0.0, values, -math.inf))

    fixed = ops.detach(rows)
    highest, lowest = greatest(fixed), -greatest(-fixed)
    rest = rows - ops.where(highest == lowest, highest, ops.detach(mean(fixed)))
    return rest - mean(rest)


def _sparing_the_weights(ops: RowOps, prepare: Preparer) -> Preparer:
    """A row with NaN or infinity becomes NaN without meeting the weights, whose gradient it would spoil even unused."""

    def prepared(rows: Value) -> Value:
        is_finite = ops.greatest(ops.abs(ops.detach(rows))) < math.inf
        return ops.where(is_finite, prepare(ops.where(is_finite, rows, 0.0)), rows + math.nan)

    return prepared


def _weighted_correlation(ops: RowOps, weights: Value, params: Params) -> Preparer:
    weights = ops.cast(relative(ops, weights), ops.working_type)
    return _sparing_the_weights(ops, lambda rows: _centred(ops, rows, weights) * ops.sqrt(weights))


def _weighted_cosine(ops: RowOps, weights: Value, params: Params) -> Preparer:
    roots = ops.cast(ops.sqrt(relative(ops, weights)), ops.working_type)
    return _sparing_the_weights(ops, lambda rows: _near_one(ops, rows, roots) * roots)


CORRELATION = Preparation(lambda ops, _, params: lambda rows: _centred(ops, rows))
IN_A_CORRELATION = Weighting(Preparation(_weighted_correlation, WEIGHTS))
IN_A_COSINE = Weighting(Preparation(_weighted_cosine, WEIGHTS))
