"""Metrics that are a ratio, of two totals or in each term. Equal vectors give 0, where SciPy may have 0 / 0."""

from dataclasses import replace

from nearfar.metrics.binding import ops
from nearfar.metrics.definition import Fold, Metric, Params, Scaling, Value, Values
from nearfar.metrics.gaps import only_grad, only_total
from nearfar.metrics.ranges import is_too_large, is_too_small


def divisor(totals: Values) -> Value:
    return ops.where((totals[0] == 0.0) & (totals[1] == 0.0), 1.0, totals[1])


def ratio(totals: Values, scales: Values, params: Params) -> Value:
    return ops.divide(totals[0], divisor(totals))


def ratio_weights(grad: Value, totals: Values, scales: Values, params: Params) -> Values:
    """The derivative by each total."""
    by_first = grad / divisor(totals)
    return by_first, -(by_first * ratio(totals, scales, params))


def larger_size(x: Value, y: Value, params: Params) -> Values:
    return (ops.maximum(ops.abs(x), ops.abs(y)),)


def canberra_parts(x: Value, y: Value, shrunk: Value) -> Values:
    """A factor, which is `shrunk` for large coordinates; both times it; and |x| + |y| times it, or 1 for two zeros."""
    factor = ops.where((ops.abs(x) > 4.0) | (ops.abs(y) > 4.0), ops.constant(x, 1.0, 1.0) * shrunk, 1.0)
    size = ops.abs(x * factor) + ops.abs(y * factor)
    return factor, x * factor, y * factor, ops.where(size == 0.0, 1.0, size)


def canberra_scales(sizes: Values, params: Params) -> Values:
    return (ops.where(sizes[0] > 4.0, ops.constant(sizes[0], 4.0, 4.0), 1.0),)


def canberra_suspect(totals: Values, params: Params) -> Value:
    return totals[0] != totals[0]


def canberra_terms(x: Value, y: Value, scales: Values, params: Params) -> Values:
    parts = canberra_parts(x, y, 1.0 / scales[0])
    return (ops.divide(ops.abs(parts[1] - parts[2]), parts[3]) + parts[3] * 0.0,)  # NaN if the divisor overflowed


def canberra_slopes(x: Value, y: Value, weights: Values, scales: Values, params: Params) -> tuple[Value, Value]:
    # The quotient rule's two parts nearly cancel where one coordinate dwarfs the other, so they are merged.
    factor, x_part, y_part, size = canberra_parts(x, y, 0.25)
    direction = ops.sign(x_part - y_part) * factor
    x_slope = ops.divide(ops.divide(ops.abs(y_part) + y_part * ops.sign(x), size) * direction, size)
    y_slope = ops.divide(ops.divide(ops.abs(x_part) + x_part * ops.sign(y), size) * direction, size)
    return x_slope * weights[0], -(y_slope * weights[0])


CANBERRA = Metric(
    "canberra",
    1,
    canberra_terms,
    only_total,
    only_grad,
    canberra_slopes,
    Scaling(1, Fold.LARGEST, larger_size, canberra_scales, canberra_suspect),
    derivative_reads_state=False,
    degree=0,
)


def braycurtis_scales(sizes: Values, params: Params) -> Values:
    """Powers of two, as the coordinates are scaled before they are subtracted."""
    large = ops.constant(sizes[0], 2.0**40, 2.0**40)
    return (ops.where(sizes[0] > large, large, ops.where(sizes[0] < 1.0, 1.0 / large, 1.0)),)


def braycurtis_suspect(totals: Values, params: Params) -> Value:
    both = totals[0] + totals[1]
    return is_too_large(both) | is_too_small(both)


def braycurtis_terms(x: Value, y: Value, scales: Values, params: Params) -> Values:
    x_scaled = x * (1.0 / scales[0])
    y_scaled = y * (1.0 / scales[0])
    return ops.abs(x_scaled - y_scaled), ops.abs(x_scaled + y_scaled)


def braycurtis_slopes(x: Value, y: Value, weights: Values, scales: Values, params: Params) -> tuple[Value, Value]:
    apart = ops.sign(x - y) * weights[0]
    together = ops.sign(x + y) * weights[1]
    return (together + apart) * (1.0 / scales[0]), (together - apart) * (1.0 / scales[0])


BRAYCURTIS = Metric(
    "braycurtis",
    2,
    braycurtis_terms,
    ratio,
    ratio_weights,
    braycurtis_slopes,
    Scaling(1, Fold.LARGEST, larger_size, braycurtis_scales, braycurtis_suspect),
    degree=0,
)


def counted(condition: Value, like: Value) -> Value:
    return ops.where(condition, ops.constant(like, 1.0, 1.0), 0.0)


def hamming_terms(x: Value, y: Value, scales: Values, params: Params) -> Values:
    is_unequal = x != y
    return counted(is_unequal, x), ops.where(is_unequal, ops.constant(x, 1.0, 1.0), 1.0)


def jaccard_terms(x: Value, y: Value, scales: Values, params: Params) -> Values:
    in_x = x != 0.0
    in_y = y != 0.0
    return counted(in_x != in_y, x), counted(in_x | in_y, x)


def rogerstanimoto_terms(x: Value, y: Value, scales: Values, params: Params) -> Values:
    differs = counted((x != 0.0) != (y != 0.0), x)
    return differs * 2.0, differs + 1.0


def flat_slopes(x: Value, y: Value, weights: Values, scales: Values, params: Params) -> tuple[Value, Value]:
    zero = counted(x != y, x) * 0.0
    return zero, zero


HAMMING = Metric("hamming", 2, hamming_terms, ratio, only_grad, flat_slopes, derivative_reads_state=False, degree=0)
JACCARD = replace(HAMMING, name="jaccard", terms=jaccard_terms)
ROGERSTANIMOTO = replace(HAMMING, name="rogerstanimoto", terms=rogerstanimoto_terms)
