"""The dot product and the cosines.

A cosine is the dot product of unit rows. Over all pairs an engine therefore prepares each row once:

    scale = row_scale(largest |x[k]|), or 1 unless is_suspect_square
    square = sum of (x[k] * (1 / scale))^2
    unit[k] = x[k] * (1 / scale) * unit_factor(square, scale)

and takes `finish((x.y, 1, 1), (1, 1))` with default params. Where x.y is so near 1 that the rows
may be equal, it is recomputed as 1 - |x - y|^2 / 2 on the unit rows, or by the paired formula.
In backward, `weights(grad, ...)[0]` weighs the other side's unit rows, and `unit_slope` carries
their sum back to the row itself.
"""

from dataclasses import replace

from nearfar.metrics.binding import ops
from nearfar.metrics.definition import Fold, Metric, Params, Product, Scaling, Value, Values
from nearfar.metrics.gaps import only_grad
from nearfar.metrics.ranges import INFINITY, inverse_root, invertible_scale, is_too_small


def row_sizes(x: Value, y: Value, params: Params) -> Values:
    return ops.abs(x), ops.abs(y)


def dot_scales(sizes: Values, params: Params) -> Values:
    # Scaling could flush the factor of an infinity to zero, and so turn the result into NaN.
    is_finite = (sizes[0] < INFINITY) & (sizes[1] < INFINITY)
    x_scale = ops.where(is_finite, invertible_scale(sizes[0]), 1.0)
    return x_scale, ops.where(is_finite, invertible_scale(sizes[1]), 1.0)


def dot_suspect(totals: Values, params: Params) -> Value:
    size = ops.abs(totals[0])
    return (is_too_small(size) & (size > 0.0)) | (size == INFINITY) | (size != size)


def dot_terms(x: Value, y: Value, scales: Values, params: Params) -> Values:
    return ((x * (1.0 / scales[0])) * (y * (1.0 / scales[1])),)


def dot_finish(totals: Values, scales: Values, params: Params) -> Value:
    return totals[0] * ops.minimum(scales[0], scales[1]) * ops.maximum(scales[0], scales[1])


def dot_slopes(x: Value, y: Value, weights: Values, scales: Values, params: Params) -> tuple[Value, Value]:
    return weights[0] * y, weights[0] * x


DOT = Metric(
    "dot",
    1,
    dot_terms,
    dot_finish,
    only_grad,
    dot_slopes,
    Scaling(2, Fold.LARGEST, row_sizes, dot_scales, dot_suspect),
    Product.INNER,
    derivative_reads_state=False,
    degree=2,
    is_similarity=True,
)


def row_scale(size: Value, params: Params) -> Value:
    return invertible_scale(ops.maximum(size, params.floor))


def floored_square(square: Value, scale: Value, params: Params) -> Value:
    floor = params.floor * (1.0 / scale)
    return ops.maximum(square, floor * floor)


def is_suspect_square(square: Value, params: Params) -> Value:
    """Within these limits the product of two squares is in range too."""
    floored = ops.maximum(square, params.floor * params.floor)
    least = ops.constant(square, 2.0**-60, 2.0**-500)
    return (floored < least) | (floored > ops.constant(square, 2.0**60, 2.0**500))


def unit_factor(square: Value, scale: Value, params: Params) -> Value:
    """What takes a scaled row to length 1: less below the floor, and 0 for a zero row."""
    return inverse_root(floored_square(square, scale, params))


def radial_part(along: Value, square: Value, scale: Value, params: Params) -> Value:
    """`along`, the dot product of a unit row and its gradient; 0 where the floor fixes the norm."""
    return ops.where(floored_square(square, scale, params) > square, 0.0, along)


def scaled_slope(unit: Value, unit_grad: Value, radial: Value, factor: Value) -> Value:
    return (unit_grad - radial * unit) * factor


def unit_slope(unit: Value, unit_grad: Value, radial: Value, factor: Value, scale: Value) -> Value:
    """The gradient of a row's coordinate, from that of its unit row."""
    return scaled_slope(unit, unit_grad, radial, factor) * (1.0 / scale)


def cosine_scales(sizes: Values, params: Params) -> Values:
    return row_scale(sizes[0], params), row_scale(sizes[1], params)


def cosine_suspect(totals: Values, params: Params) -> Value:
    return is_suspect_square(totals[1], params) | is_suspect_square(totals[2], params)


def cosine_terms(x: Value, y: Value, scales: Values, params: Params) -> Values:
    x_scaled = x * (1.0 / scales[0])
    y_scaled = y * (1.0 / scales[1])
    return x_scaled * y_scaled, x_scaled * x_scaled, y_scaled * y_scaled


def similarity(totals: Values, scales: Values, params: Params) -> Value:
    # One root of the product, because sqrt(t * t) is exactly t: equal vectors give exactly 1.
    # Dividing by infinity gives a zero vector the similarity 0, and a zero automatic derivative.
    squares = floored_square(totals[1], scales[0], params) * floored_square(totals[2], scales[1], params)
    ratio = ops.divide(totals[0], ops.sqrt(ops.where(squares == 0.0, INFINITY, squares)))
    return ops.where(ratio > 1.0, 1.0, ops.where(ratio < -1.0, -1.0, ratio))


def similarity_weights(grad: Value, totals: Values, scales: Values, params: Params) -> Values:
    x_factor = unit_factor(totals[1], scales[0], params)
    y_factor = unit_factor(totals[2], scales[1], params)
    along = totals[0] * x_factor * y_factor
    x_radial = radial_part(along, totals[1], scales[0], params)
    return grad, x_factor, y_factor, x_radial, radial_part(along, totals[2], scales[1], params)


def cosine_slopes(x: Value, y: Value, weights: Values, scales: Values, params: Params) -> tuple[Value, Value]:
    grad, x_factor, y_factor, x_radial, y_radial = weights
    x_unit = x * (1.0 / scales[0]) * x_factor
    y_unit = y * (1.0 / scales[1]) * y_factor
    # The scale comes last, as the slope of a tiny row may overflow where its product with `grad` does not.
    x_slope = scaled_slope(x_unit, y_unit, x_radial, x_factor) * grad * (1.0 / scales[0])
    return x_slope, scaled_slope(y_unit, x_unit, y_radial, y_factor) * grad * (1.0 / scales[1])


def distance(totals: Values, scales: Values, params: Params) -> Value:
    return 1.0 - similarity(totals, scales, params)


def distance_weights(grad: Value, totals: Values, scales: Values, params: Params) -> Values:
    return similarity_weights(-grad, totals, scales, params)


COSINE_SIMILARITY = Metric(
    "cosine_similarity",
    3,
    cosine_terms,
    similarity,
    similarity_weights,
    cosine_slopes,
    Scaling(2, Fold.LARGEST, row_sizes, cosine_scales, cosine_suspect),
    Product.ANGLE,
    degree=0,
    is_similarity=True,
)
COSINE = replace(COSINE_SIMILARITY, name="cosine", finish=distance, weights=distance_weights, is_similarity=False)
