"""What some metrics do to each row before any pair is formed.

A preparation runs once for each array, in the framework's own operations, and the framework
differentiates it. A row's result depends on that row alone, to the last bit, so equal rows stay equal.

Rounding a prepared coordinate would lose the small gaps between close rows. A metric of width 2
therefore carries a second item beside each coordinate: a weight to apply after the subtraction, or
what the rounding left over.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from nearfar.metrics.binding import Ops
from nearfar.metrics.definition import Params, Value

SIGNIFICAND_BITS = {"float32": 24, "float64": 53}


class RowOps(Ops, Protocol):
    """For arrays whose last axis is the coordinates. A fold leaves that axis with length 1."""

    working_type: str
    widest_type: str  # on the rows' device

    def cast(self, values: Value, type_name: str) -> Value: ...

    def detach(self, values: Value) -> Value: ...

    def adopted(self, array: Any) -> Value:
        """A NumPy array on the rows' device, in the widest type."""

    def round(self, values: Value) -> Value:
        """To a nearest whole number."""

    def binade(self, sizes: Value) -> Value:
        """A normal power of two, within a factor of two of a normal size; 1 for infinity and NaN."""

    def for_folding(self, rows: Value) -> Value:
        """The same rows, in the memory order that is the quickest to fold."""

    def total(self, values: Value) -> Value:
        """In an order that depends only on the length."""

    def greatest(self, values: Value) -> Value: ...

    def joined(self, parts: list[Value]) -> Value: ...

    def side_by_side(self, first: Value, second: Value) -> Value:
        """Rows of width 2. `second` broadcasts."""

    def products(self, rows: Value, others: Value) -> Value:
        """The dot product of each row with each row of a matrix."""


Preparer: TypeAlias = Callable[[Value], Value]  # rows of the working type -> prepared rows of that type


@dataclass(frozen=True)
class Parameter:
    """An array that a metric takes by keyword, with one entry for each coordinate on each axis."""

    name: str
    rank: int = 1
    is_positive: bool = False  # whether each entry of a vector must be above 0, and not just at least 0
    # A matrix is factorised on the host, so it comes as a float64 NumPy array and has no gradient.
    # (ops, rows) -> what SciPy's `cdist` and `pdist` take from their rows where it is not given.
    estimate: Callable[[RowOps, Value], Value] | None = None


@dataclass(frozen=True)
class Preparation:
    start: Callable[[RowOps, Value, Params], Preparer]  # given the parameter, in the widest type, or None
    parameter: Parameter | None = None


def leading_bits(ops: RowOps, values: Value, count: int) -> Value:
    """The values rounded to at most `count` significant bits, which compilers cannot undo as they may a cast."""
    binade, unit = ops.binade(ops.abs(values)), 2.0 ** (count - 1)
    return ops.round(values / binade * unit) * (1 / unit) * binade


def sum_and_error(first: Value, second: Value) -> tuple[Value, Value]:
    """The rounded sum, and exactly what it misses."""
    total = first + second
    second_part = total - first
    return total, (first - (total - second_part)) + (second - second_part)
