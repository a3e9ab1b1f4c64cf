"""Jensen-Shannon distance, of rows that are first made to sum to 1.

With t = (p - q) / (p + q), a coordinate's term is (p + q) / 4 times

    (1 + t) log(1 + t) + (1 - t) log(1 - t) = t^2 + t^4 / 6 + ... + t^(2j) / (j (2j - 1)) + ...

The left side cancels for small t, where the series takes over. Each share p keeps its remainder as
a second item, so that t is accurate however close the rows are.
"""

from nearfar.metrics.binding import ops
from nearfar.metrics.definition import Metric, Params, Value, Values
from nearfar.metrics.preparation import SIGNIFICAND_BITS, Preparation, RowOps, leading_bits, sum_and_error
from nearfar.metrics.ranges import INFINITY, inverse_root
from nearfar.metrics.whitening import fine_gap

# Up to this |t| both series below are within 1e-14, and beyond it the logarithms lose under 4 bits.
SERIES_LIMIT = 0.25


def contrast(x: Value, y: Value, params: Params) -> Values:
    """t, and p + q or 1 in place of 0."""
    both = ops.abs(x[0]) + ops.abs(y[0])
    divisor = ops.where(both == 0.0, 1.0, both)
    return fine_gap(x, y, params) / divisor, divisor


def times_its_log(value: Value) -> Value:
    return value * ops.log(ops.where(value > 0.0, value, 1.0))


def terms(x: Value, y: Value, scales: Values, params: Params) -> Values:
    t, both = contrast(x, y, params)
    square = t * t
    tail = 1 / 66 + square * (1 / 91 + square * (1 / 120 + square * (1 / 153 + square * (1 / 190))))
    series = square * (
        1.0 + square * (1 / 6 + square * (1 / 15 + square * (1 / 28 + square * (1 / 45 + square * tail))))
    )
    divergence = ops.where(ops.abs(t) <= SERIES_LIMIT, series, times_its_log(1.0 + t) + times_its_log(1.0 - t))
    return (ops.where(((x[0] < 0.0) | (y[0] < 0.0)) & (t == t), INFINITY, divergence * both * 0.25),)


def finish(totals: Values, scales: Values, params: Params) -> Value:
    return ops.sqrt(totals[0])


def recover(value: Value, params: Params) -> tuple[Values, Values]:
    return (value * value,), ()


def weights(grad: Value, totals: Values, scales: Values, params: Params) -> Values:
    return (grad * inverse_root(totals[0]) * 0.25,)


def log_over_mean(share: Value, t: Value, both: Value) -> Value:
    """log(1 + t), by the series of 2 atanh(t / (2 + t)). A share of 0, whose slope is infinite, gets 0."""
    z = t / (2.0 + t)
    square = z * z
    tail = 1 / 9 + square * (1 / 11 + square * (1 / 13 + square * (1 / 15)))
    series = 2.0 * z * (1.0 + square * (1 / 3 + square * (1 / 5 + square * (1 / 7 + square * tail))))
    return ops.where(ops.abs(t) <= SERIES_LIMIT, series, ops.log(ops.where(share <= 0.0, 1.0, 2.0 * share / both)))


def slopes(x: Value, y: Value, weights: Values, scales: Values, params: Params) -> tuple[Value, Value]:
    t, both = contrast(x, y, params)
    x_slope = log_over_mean(x[0], t, both) * weights[0]
    y_slope = log_over_mean(y[0], -t, both) * weights[0]
    return (x_slope, x_slope), (y_slope, y_slope)


JENSENSHANNON = Metric("jensenshannon", 1, terms, finish, weights, slopes, recover=recover, degree=0, width=2)


def _shares(ops: RowOps, rows: Value) -> Value:
    """A row of zeros, or with a negative entry, becomes -1s. As in SciPy, it is infinitely far from any."""
    bits, fixed = SIGNIFICAND_BITS[ops.working_type], ops.detach(rows)
    largest = ops.greatest(ops.abs(fixed))
    is_usable = (largest > 0.0) & (largest < INFINITY) & (ops.greatest(-fixed) <= 0.0)
    scaled = ops.where(is_usable, rows, 1.0) / ops.binade(largest)
    smooth, fixed = scaled / ops.total(scaled), ops.detach(scaled)

    def halves(values: Value) -> Values:
        """Their products are exact, so it does not matter whether a compiler fuses them."""
        top = leading_bits(ops, values, bits // 2)
        return top, values - top

    # A correctly rounded ratio and its remainder are the same for all multiples of a row.
    peak = ops.greatest(fixed)
    ratio = ops.divide(fixed, peak)
    (top, bottom), (peak_top, peak_bottom) = halves(ratio), halves(peak)
    remainder = fixed - top * peak_top - top * peak_bottom - bottom * peak_top - bottom * peak_bottom
    inverse = 1.0 / ops.total(ratio)
    inverse_top, inverse_bottom = halves(inverse)
    high, low = sum_and_error(top * inverse_top, top * inverse_bottom + bottom * inverse_top)
    low = low + bottom * inverse_bottom + ops.divide(remainder, peak) * inverse
    # On this grid the shares sum exactly, which shows what the rounding of `inverse` has cost.
    coarse = ops.round(high * 2.0 ** (bits - 2)) * 2.0 ** (2 - bits)
    low = low - high * ((ops.total(coarse) - 1.0) + ops.total((high - coarse) + low))
    moving = ops.where(is_usable, high + (smooth - ops.detach(smooth)), rows * 0.0 - 1.0)
    return ops.side_by_side(moving, ops.where(is_usable, low, 0.0))


SHARES = Preparation(lambda ops, _, params: lambda rows: _shares(ops, ops.for_folding(rows)))
