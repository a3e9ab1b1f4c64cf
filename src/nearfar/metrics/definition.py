"""What a metric declares. Engines branch on these declarations, never on a metric's name.

The value of one pair of vectors is

    scales = metric.scales(fold(metric.sizes(x[k], y[k])))
    totals = fold(metric.terms(x[k], y[k], scales))
    value = metric.finish(totals, scales)

Scales keep the totals in range. Ordinary data needs none, so a tuned engine first takes every
scale to be the constant 1, which compilers fold away, and finds the true ones only for a pair
whose totals are `suspect`. The totals and then the scales are the pair's *state*, from which

    weights = metric.weights(grad, totals, scales)
    dx[k], dy[k] = metric.slopes(x[k], y[k], weights, scales)

Every function also takes `params` last. Sizes, terms, totals, scales and weights are tuples.
A term need not vanish on zeros, so an engine that pads must mask the terms, not the inputs.

Where `metric.width` is 2, coordinate k is items 2k and 2k + 1 of a row (see `preparation`). x[k],
y[k], dx[k] and dy[k] are then each a tuple of two values, and a job's d counts items.
"""

import enum
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

# Whatever an engine computes with: a SIMD register, a Triton block or a framework's array.
Value: TypeAlias = Any
Values: TypeAlias = tuple[Value, ...]


class Params(NamedTuple):
    """A metric's run-time values: floats in a job, values of the working type in a kernel."""

    p: Value = 2.0
    shift: Value = 0.0  # added to every coordinate of the difference
    floor: Value = 0.0  # least norm in a cosine; widest gap that has no cityblock gradient


class Fold(enum.Enum):
    """How partial results merge, and `start`, the result of merging none. All carry NaN along."""

    SUM = "sum"
    LARGEST = "largest"  # of values that are never negative
    SMALLEST = "smallest"

    @property
    def start(self) -> float:
        return math.inf if self is Fold.SMALLEST else 0.0


class Product(enum.Enum):
    """How the totals follow from a matrix product."""

    INNER = "inner"  # the one total is x.y; the slopes are weight * (y, x)
    SQUARED_GAP = "squared gap"  # the one total is |x|^2 + |y|^2 - 2 x.y; slopes are linear in x - y
    ANGLE = "angle"  # rows are made unit length first (see `angles`), so the totals are (x.y, 1, 1)


@dataclass(frozen=True, eq=False)
class Scaling:
    """How a metric finds its scales."""

    count: int
    fold: Fold
    sizes: Callable[[Value, Value, Params], Values]
    scales: Callable[[Values, Params], Values]
    # Whether totals summed with scales of 1 may have left the range. None means that the value is
    # the first scale itself, so scales are always found and only the derivative needs the totals.
    suspect: Callable[[Values, Params], Value] | None


@dataclass(frozen=True, eq=False)
class Metric:
    """One metric, as plain arithmetic on `ops`. Its totals are sums."""

    name: str
    total_count: int
    terms: Callable[[Value, Value, Values, Params], Values]
    finish: Callable[[Values, Values, Params], Value]
    weights: Callable[[Value, Values, Values, Params], Values]
    slopes: Callable[[Value, Value, Values, Values, Params], tuple[Value, Value]]
    scaling: Scaling | None = None
    product: Product | None = None
    # False if `weights` and `slopes` read neither totals nor scales.
    derivative_reads_state: bool = True
    # (value, params) -> (totals, scales): a state that gives this value. It spares the backward
    # pass over all pairs from summing each pair again.
    recover: Callable[[Value, Params], tuple[Values, Values]] | None = None
    degree: int = 1  # scaling both vectors by t scales the value by t to this power
    # Whether the value grows with each |x[k] - y[k]|, so that no row in a box is nearer than its nearest point.
    has_box_bound: bool = False
    is_similarity: bool = False  # nearest means largest
    width: int = 1  # the adjacent items of a row that make one coordinate: 1 or 2

    @property
    def scale_count(self) -> int:
        return self.scaling.count if self.scaling else 0

    @property
    def state_count(self) -> int:
        return self.total_count + self.scale_count
