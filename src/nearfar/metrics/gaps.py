"""Metrics of the difference x - y, for p = 0, 1, 2 and both infinities.

Each is built from a `gap` function, so that a shifted difference costs the plain one nothing.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

from nearfar.metrics.binding import ops
from nearfar.metrics.definition import Fold, Metric, Params, Product, Scaling, Value, Values
from nearfar.metrics.ranges import inverse_root, invertible_scale, is_too_large, is_too_small

Gap: TypeAlias = Callable[[Value, Value, Params], Value]


def plain_gap(x: Value, y: Value, params: Params) -> Value:
    return x - y


def shifted_gap(x: Value, y: Value, params: Params) -> Value:
    return x - y + params.shift


def gap_sizes(gap: Gap) -> Callable[[Value, Value, Params], Values]:
    def sizes(x: Value, y: Value, params: Params) -> Values:
        return (ops.abs(gap(x, y, params)),)

    return sizes


def is_out_of_range(totals: Values, params: Params) -> Value:
    return is_too_small(totals[0]) | is_too_large(totals[0])


def only_total(totals: Values, scales: Values, params: Params) -> Value:
    return totals[0]


def only_grad(grad: Value, totals: Values, scales: Values, params: Params) -> Values:
    return (grad,)


def invertible_scales(sizes: Values, params: Params) -> Values:
    return (invertible_scale(sizes[0]),)


def euclidean(gap: Gap) -> Metric:
    def terms(x: Value, y: Value, scales: Values, params: Params) -> Values:
        scaled = gap(x, y, params) * (1.0 / scales[0])
        return (scaled * scaled,)

    def finish(totals: Values, scales: Values, params: Params) -> Value:
        return ops.sqrt(totals[0]) * scales[0]

    def recover(value: Value, params: Params) -> tuple[Values, Values]:
        scale = invertible_scale(value)
        scaled = value / scale
        return (scaled * scaled,), (scale,)

    def weights(grad: Value, totals: Values, scales: Values, params: Params) -> Values:
        return grad, inverse_root(totals[0])

    def slopes(x: Value, y: Value, weights: Values, scales: Values, params: Params) -> tuple[Value, Value]:
        slope = gap(x, y, params) * (1.0 / scales[0]) * weights[1] * weights[0]
        return slope, -slope

    scaling = Scaling(1, Fold.LARGEST, gap_sizes(gap), invertible_scales, is_out_of_range)
    product = Product.SQUARED_GAP if gap is plain_gap else None
    return Metric("euclidean", 1, terms, finish, weights, slopes, scaling, product, recover=recover)


def share_of_floor(gap: Gap) -> Metric:
    """Euclidean over `floor`, up to 1, for which the distance may be subnormal. Its slopes are the distance's own."""

    def finish(totals: Values, scales: Values, params: Params) -> Value:
        return ops.minimum(ops.sqrt(totals[0]) * (scales[0] / params.floor), 1.0)

    return replace(euclidean(gap), name="share_of_floor", finish=finish, product=None, recover=None)


def sqeuclidean(gap: Gap) -> Metric:
    def suspect(totals: Values, params: Params) -> Value:
        # A total that overflows or vanishes does so in the result as well.
        return is_too_small(totals[0]) & (totals[0] > 0.0)

    def finish(totals: Values, scales: Values, params: Params) -> Value:
        return totals[0] * scales[0] * scales[0]

    def slopes(x: Value, y: Value, weights: Values, scales: Values, params: Params) -> tuple[Value, Value]:
        slope = gap(x, y, params) * weights[0] * 2.0
        return slope, -slope

    return replace(
        euclidean(gap),
        name="sqeuclidean",
        finish=finish,
        weights=only_grad,
        slopes=slopes,
        scaling=Scaling(1, Fold.LARGEST, gap_sizes(gap), invertible_scales, suspect),
        derivative_reads_state=False,
        recover=None,
        degree=2,
    )


def half_sqeuclidean(gap: Gap) -> Metric:
    def suspect(totals: Values, params: Params) -> Value:
        # Half of a total that overflows may still fit.
        return is_out_of_range(totals, params) & (totals[0] > 0.0)

    def finish(totals: Values, scales: Values, params: Params) -> Value:
        return totals[0] * scales[0] * 0.5 * scales[0]

    def slopes(x: Value, y: Value, weights: Values, scales: Values, params: Params) -> tuple[Value, Value]:
        slope = gap(x, y, params) * weights[0]
        return slope, -slope

    scaling = Scaling(1, Fold.LARGEST, gap_sizes(gap), invertible_scales, suspect)
    return replace(
        sqeuclidean(gap), name="half_sqeuclidean", finish=finish, slopes=slopes, scaling=scaling, product=None
    )


def cityblock(gap: Gap) -> Metric:
    def terms(x: Value, y: Value, scales: Values, params: Params) -> Values:
        return (ops.abs(gap(x, y, params)),)

    def slopes(x: Value, y: Value, weights: Values, scales: Values, params: Params) -> tuple[Value, Value]:
        slope = ops.sign(gap(x, y, params)) * weights[0]
        return slope, -slope

    return Metric("cityblock", 1, terms, only_total, only_grad, slopes, derivative_reads_state=False)


def floored_cityblock(gap: Gap) -> Metric:
    """Cityblock in which a gap within `floor` of zero has no gradient."""

    def slopes(x: Value, y: Value, weights: Values, scales: Values, params: Params) -> tuple[Value, Value]:
        difference = gap(x, y, params)
        slope = ops.where(ops.abs(difference) <= params.floor, 0.0, ops.sign(difference)) * weights[0]
        return slope, -slope

    return replace(cityblock(gap), name="floored_cityblock", slopes=slopes)


def unequal_count(gap: Gap) -> Metric:
    def terms(x: Value, y: Value, scales: Values, params: Params) -> Values:
        return (ops.abs(ops.sign(gap(x, y, params))),)

    def slopes(x: Value, y: Value, weights: Values, scales: Values, params: Params) -> tuple[Value, Value]:
        slope = ops.sign(gap(x, y, params)) * 0.0  # zero, but NaN for NaN
        return slope, slope

    return Metric("unequal_count", 1, terms, only_total, only_grad, slopes, derivative_reads_state=False, degree=0)


def extreme_gap(gap: Gap, name: str, fold: Fold) -> Metric:
    """The value is the scale; the total counts the ties, which share the gradient."""

    def scales(sizes: Values, params: Params) -> Values:
        return sizes

    def terms(x: Value, y: Value, scales: Values, params: Params) -> Values:
        size = ops.abs(gap(x, y, params))
        return (ops.where(size == scales[0], ops.constant(size, 1.0, 1.0), 0.0),)

    def finish(totals: Values, scales: Values, params: Params) -> Value:
        return scales[0]

    def weights(grad: Value, totals: Values, scales: Values, params: Params) -> Values:
        return (grad / totals[0],)

    def slopes(x: Value, y: Value, weights: Values, scales: Values, params: Params) -> tuple[Value, Value]:
        difference = gap(x, y, params)
        slope = ops.where(ops.abs(difference) == scales[0], ops.sign(difference), 0.0) * weights[0]
        return slope, -slope

    return Metric(name, 1, terms, finish, weights, slopes, Scaling(1, fold, gap_sizes(gap), scales, None))
