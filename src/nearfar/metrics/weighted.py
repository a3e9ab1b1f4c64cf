"""Metrics with a weight for each coordinate, which is its second item.

Both rows of a pair hold the same weight. The terms read that of x, and each row takes half of its slope.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeAlias

from nearfar.metrics.definition import Metric, Params, Value, Values
from nearfar.metrics.preparation import Parameter, Preparation, Preparer, RowOps
from nearfar.metrics.ratios import ratio_weights

WEIGHTS = Parameter("w")

# (unweighted terms, the metric's `weights`, params) -> the slope by the coordinate's weight
WeightSlope: TypeAlias = Callable[[Values, Values, Params], Value]


def stretched_gap(x: Value, y: Value, params: Params) -> Value:
    return (x[0] - y[0]) * x[1]


def stretched(metric: Metric) -> Metric:
    """A metric of `stretched_gap`, whose own slopes are those by the gap."""
    gap_slopes = metric.slopes

    def slopes(x: Value, y: Value, weights: Values, scales: Values, params: Params) -> tuple[Value, Value]:
        by_gap = gap_slopes(x, y, weights, scales, params)[0]
        slope = by_gap * x[1]
        by_weight = by_gap * (x[0] - y[0]) * 0.5
        return (slope, by_weight), (-slope, by_weight)

    return replace(metric, name=f"weighted_{metric.name}", slopes=slopes, width=2)


def slope_of_one_total(terms: Values, weights: Values, params: Params) -> Value:
    return terms[0] * weights[0]


def slope_of_two_totals(terms: Values, weights: Values, params: Params) -> Value:
    return terms[0] * weights[0] + terms[1] * weights[1]


def slope_under_a_root(terms: Values, weights: Values, params: Params) -> Value:
    return terms[0] * weights[1] * weights[0] / params.p


def _with_weighted_terms(metric: Metric, weight_slope: WeightSlope) -> Metric:
    """The metric with each of its one or two terms multiplied by the weight."""
    plain_terms, plain_slopes, scaling = metric.terms, metric.slopes, metric.scaling

    def one_term(x: Value, y: Value, scales: Values, params: Params) -> Values:
        return (plain_terms(x[0], y[0], scales, params)[0] * x[1],)

    def two_terms(x: Value, y: Value, scales: Values, params: Params) -> Values:
        plain = plain_terms(x[0], y[0], scales, params)
        return plain[0] * x[1], plain[1] * x[1]

    def slopes(x: Value, y: Value, weights: Values, scales: Values, params: Params) -> tuple[Value, Value]:
        plain = plain_slopes(x[0], y[0], weights, scales, params)
        by_weight = weight_slope(plain_terms(x[0], y[0], scales, params), weights, params) * 0.5
        return (plain[0] * x[1], by_weight), (plain[1] * x[1], by_weight)

    if scaling:
        plain_sizes = scaling.sizes

        def sizes(x: Value, y: Value, params: Params) -> Values:
            return plain_sizes(x[0], y[0], params)

        scaling = replace(scaling, sizes=sizes)
    return replace(
        metric,
        name=f"weighted_{metric.name}",
        terms=(one_term, two_terms)[metric.total_count - 1],
        slopes=slopes,
        scaling=scaling,
        derivative_reads_state=metric.derivative_reads_state or scaling is not None,  # it takes the terms again
        has_box_bound=False,
        width=2,
    )


def _of_a_ratio(metric: Metric) -> Metric:
    """Even one that is flat in the coordinates has a slope by the weights."""
    return _with_weighted_terms(
        replace(metric, weights=ratio_weights, derivative_reads_state=True), slope_of_two_totals
    )


def _beside(ops: RowOps, weights: Value) -> Preparer:
    weights = ops.cast(weights, ops.working_type)
    return lambda rows: ops.side_by_side(rows, weights)


def _stretching(ops: RowOps, stretches: Value) -> Preparer:
    """A stretch below 1 can bring back a gap that overflows, so its coordinate is halved first."""
    factors = ops.where(stretches < 1.0, ops.constant(stretches, 0.5, 0.5), 1.0)
    beside, halving = _beside(ops, stretches / factors), ops.cast(factors, ops.working_type)
    return lambda rows: beside(rows * halving)


def relative(ops: RowOps, weights: Value) -> Value:
    """Weights of which only the ratios matter, brought near 1."""
    return weights / ops.binade(ops.greatest(ops.detach(weights)))


def _masking(ops: RowOps, weights: Value, params: Params) -> Preparer:
    is_kept, spoiler = weights > 0.0, ops.cast(ops.detach(weights) * 0.0, ops.working_type)
    return lambda rows: ops.where(is_kept, rows, spoiler)


def deviations(ops: RowOps, rows: Value) -> Value:
    """Each coordinate's values less their mean, as a row. A second pass mends the first one's rounding."""
    columns = rows.T - ops.detach(rows.T[:, :1])
    for _ in range(2):
        columns = columns - ops.total(columns) / len(rows)
    return columns


def _variances(ops: RowOps, rows: Value) -> Value:
    columns = deviations(ops, rows)
    return ops.total(columns * columns)[:, 0] / (len(rows) - 1)


class Weighting(NamedTuple):
    """What `w` does to the rows, and to the metric."""

    preparation: Preparation
    form: Callable[[Metric], Metric] = lambda metric: metric


_AS_GIVEN = Preparation(lambda ops, w, params: _beside(ops, w), WEIGHTS)
IN_A_SUM = Weighting(_AS_GIVEN, partial(_with_weighted_terms, weight_slope=slope_of_one_total))
IN_CITYBLOCK = IN_A_SUM._replace(preparation=Preparation(lambda ops, w, params: _stretching(ops, w), WEIGHTS))
UNDER_A_ROOT = Weighting(_AS_GIVEN, partial(_with_weighted_terms, weight_slope=slope_under_a_root))
IN_A_RATIO = Weighting(Preparation(lambda ops, w, params: _beside(ops, relative(ops, w)), WEIGHTS), _of_a_ratio)
# Above p = 1 a weight stretches the gap, which is what the scales keep in range.
STRETCHES = Preparation(lambda ops, w, params: _stretching(ops, ops.power(w, 1 / params.p)), WEIGHTS)
# The limit of those stretches as p grows: a coordinate counts in full, or not at all.
AS_A_MASK = Weighting(Preparation(_masking, WEIGHTS))
STANDARDISED = Preparation(
    lambda ops, variances, params: _stretching(ops, 1.0 / ops.sqrt(variances)),
    Parameter("V", is_positive=True, estimate=_variances),
)
