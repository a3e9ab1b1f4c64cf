"""Minkowski metrics for the remaining p: (sum |gap|^p)^(1/p).

The three ranges of p leave the range of the type in different ways, so each has its own scaling
and its own arrangement of the derivative sign(gap) * (|gap| / value)^(p - 1).
"""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

from nearfar.metrics.binding import ops
from nearfar.metrics.definition import Fold, Metric, Params, Scaling, Value, Values
from nearfar.metrics.gaps import Gap, gap_sizes, is_out_of_range
from nearfar.metrics.ranges import exact_scale

Power: TypeAlias = Callable[[Value, Params], Value]

# From this p on, a ratio that underflows has a slope below 1e-9.
NEAR_ONE = 1.25


def to_p(size: Value, params: Params) -> Value:
    return ops.power(size, params.p)


def to_p_less_one(size: Value, params: Params) -> Value:
    return ops.power(size, params.p - 1.0)


def square_root(size: Value, params: Params) -> Value:
    return ops.sqrt(size)


def three_halves(size: Value, params: Params) -> Value:
    return size * ops.sqrt(size)


def square(size: Value, params: Params) -> Value:
    return size * size


def cube(size: Value, params: Params) -> Value:
    return size * size * size


def fourth(size: Value, params: Params) -> Value:
    squared = size * size
    return squared * squared


# The usual p whose powers p and p - 1 need no logarithm.
CHEAP_POWERS: dict[float, tuple[Power, Power]] = {
    1.5: (three_halves, square_root),
    3.0: (cube, square),
    4.0: (fourth, cube),
}


def exact_scales(sizes: Values, params: Params) -> Values:
    return (exact_scale(sizes[0]),)


def scaled_root(totals: Values, scales: Values, params: Params) -> Value:
    return ops.power(totals[0], 1.0 / params.p) * scales[0]


def above_one(gap: Gap, name: str, raised: Power = to_p, lowered: Power = to_p_less_one) -> Metric:
    """p > 1. Dividing exactly by the largest gap makes its term 1, however large p is."""

    def terms(x: Value, y: Value, scales: Values, params: Params) -> Values:
        return (raised(ops.divide(ops.abs(gap(x, y, params)), scales[0]), params),)

    def recover(value: Value, params: Params) -> tuple[Values, Values]:
        scale = exact_scale(value)
        return (ops.divide(value, scale),), (scale,)

    def weights(grad: Value, totals: Values, scales: Values, params: Params) -> Values:
        return grad, ops.power(ops.where(totals[0] == 0.0, 1.0, totals[0]), 1.0 / params.p - 1.0)

    def slopes(x: Value, y: Value, weights: Values, scales: Values, params: Params) -> tuple[Value, Value]:
        difference = gap(x, y, params)
        steepness = lowered(ops.divide(ops.abs(difference), scales[0]), params)
        slope = ops.sign(difference) * steepness * weights[1] * weights[0]
        return slope, -slope

    scaling = Scaling(1, Fold.LARGEST, gap_sizes(gap), exact_scales, is_out_of_range)
    return Metric(name, 1, terms, scaled_root, weights, slopes, scaling, recover=recover)


def any_above_one(gap: Gap) -> Metric:
    """Just above p = 1, a gap's ratio to the scale might underflow and still count, so each is raised apart."""
    general = above_one(gap, "p_above_one")
    general_weights, general_slopes = general.weights, general.slopes

    def weights(grad: Value, totals: Values, scales: Values, params: Params) -> Values:
        apart = ops.where(params.p < NEAR_ONE, scales[0], 1.0)
        return grad, general_weights(grad, totals, scales, params)[1] * ops.power(apart, 1.0 - params.p)

    def slopes(x: Value, y: Value, weights: Values, scales: Values, params: Params) -> tuple[Value, Value]:
        return general_slopes(x, y, weights, (ops.where(params.p < NEAR_ONE, 1.0, scales[0]),), params)

    return replace(general, weights=weights, slopes=slopes)


def steepness(size: Value, root: Value, grad: Value, params: Params) -> Value:
    """grad * size^(p - 1) * root^2. Either power may overflow alone, but their roots cannot."""
    half = ops.power(size, (params.p - 1.0) * 0.5) * root
    return half * grad * half


def steepness_at_half(size: Value, root: Value, grad: Value, params: Params) -> Value:
    return root * root / ops.sqrt(size) * grad


def below_one(gap: Gap, name: str, raised: Power = to_p, steep: Callable[..., Value] = steepness) -> Metric:
    """0 < p < 1. Such powers stay in range, whereas a ratio of gaps might underflow and still count."""

    def terms(x: Value, y: Value, scales: Values, params: Params) -> Values:
        return (raised(ops.abs(gap(x, y, params)), params),)

    def finish(totals: Values, scales: Values, params: Params) -> Value:
        return ops.power(totals[0], 1.0 / params.p)

    def recover(value: Value, params: Params) -> tuple[Values, Values]:
        return (raised(value, params),), ()

    def weights(grad: Value, totals: Values, scales: Values, params: Params) -> Values:
        root = ops.power(totals[0], (1.0 / params.p - 1.0) * 0.5)
        return grad, root * root, root

    def slopes(x: Value, y: Value, weights: Values, scales: Values, params: Params) -> tuple[Value, Value]:
        difference = gap(x, y, params)
        is_equal = difference == 0.0
        size = ops.where(is_equal, 1.0, ops.abs(difference))
        slope = steep(size, weights[2], ops.sign(difference) * weights[0], params)
        return slope, -slope

    return Metric(name, 1, terms, finish, weights, slopes, recover=recover)


def negative(gap: Gap) -> Metric:
    """p < 0, in which the smallest gap dominates. Above -1 it needs no scale, as in `below_one`."""

    def scales(sizes: Values, params: Params) -> Values:
        return (ops.where(params.p > -1.0, 1.0, exact_scale(sizes[0])),)

    def weights(grad: Value, totals: Values, scales: Values, params: Params) -> Values:
        # Two factors of the scaled value. Without a scale it may be subnormal, where its root is not.
        root = ops.power(totals[0], 0.5 / params.p)
        whole = ops.power(totals[0], 1.0 / params.p)
        return grad, ops.where(params.p > -1.0, root, whole), ops.where(params.p > -1.0, root, 1.0)

    def slopes(x: Value, y: Value, weights: Values, scales: Values, params: Params) -> tuple[Value, Value]:
        difference = gap(x, y, params)
        size = ops.where(difference == 0.0, 1.0, ops.divide(ops.abs(difference), scales[0]))
        slope = ops.sign(difference) * ops.power(ops.divide(weights[1], size) * weights[2], 1.0 - params.p) * weights[0]
        return slope, -slope

    scaling = Scaling(1, Fold.SMALLEST, gap_sizes(gap), scales, is_out_of_range)
    return replace(above_one(gap, "negative_p"), weights=weights, slopes=slopes, scaling=scaling, recover=None)
