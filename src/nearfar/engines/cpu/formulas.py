"""A metric's functions, run on registers."""

from collections.abc import Callable
from functools import partial
from typing import Any

from nearfar.engines.cpu import host, registers
from nearfar.engines.cpu.power import log, power, term_power
from nearfar.engines.cpu.registers import FLOATS, Operand, Register, lane_numbers, shuffle, where
from nearfar.metrics.binding import bind
from nearfar.metrics.definition import Fold, Metric, Params, Value, Values


def _unless_nan(operand: Operand, result: Register) -> Register:
    """NaN where `operand` is. A scalar is a constant or a parameter, and never is."""
    return where(operand != operand, operand, result) if getattr(operand, "lanes", None) else result


class LaneOps:
    """`metrics.binding.Ops` for registers."""

    log = staticmethod(log)
    power = staticmethod(power)
    where = staticmethod(where)

    @staticmethod
    def abs(value: Register) -> Register:
        return value.apply("fabs")

    @staticmethod
    def sign(value: Register) -> Register:
        return where((value < 0.0) | (value > 0.0), value.like(1.0).apply("copysign", value), value)

    @staticmethod
    def sqrt(value: Register) -> Register:
        return value.apply("sqrt")

    @staticmethod
    def divide(numerator: Register, denominator: Operand) -> Any:
        return numerator / denominator

    @staticmethod
    def maximum(first: Register, second: Operand) -> Register:
        return _unless_nan(second, where(first < second, second, first))

    @staticmethod
    def minimum(first: Register, second: Operand) -> Register:
        return _unless_nan(second, where(first > second, second, first))

    @staticmethod
    def constant(like: Register, single: float, double: float) -> Register:
        return like.like(single if like.element == FLOATS["float32"] else double)


class _TermOps(LaneOps):
    """For what is worked out for every coordinate."""

    power = staticmethod(term_power)


def _add(first: Register, second: Register) -> Any:
    return first + second


def _larger_size(first: Register, second: Register) -> Register:
    """Without a sign, floats order as their bits do, and NaN comes last: one instruction."""
    return first.bits().apply("smax", second.bits()).cast("bitcast", first.element)


MERGES: dict[Fold, Callable[[Register, Register], Register]] = {
    Fold.SUM: _add,
    Fold.LARGEST: _larger_size,
    Fold.SMALLEST: LaneOps.minimum,
}


def on_lanes(function: Callable[..., Any]) -> Any:
    return bind(function, {"ops": LaneOps})


class Formulas:
    """A metric in one kernel. `formulas.terms(x, y, scales)` and the like fill in the params."""

    def __init__(self, metric: Metric, working_type: str, params: Params) -> None:
        self.metric, self.working_type, self.params = metric, working_type, params
        self.zero = registers.constant(0.0, FLOATS[working_type], host.lane_count(working_type))
        self.lanes = host.lane_count(working_type)
        self.unit_scales: Values = (registers.constant(1.0, FLOATS[working_type]),) * metric.scale_count
        self.value_is_scale = metric.scaling is not None and metric.scaling.suspect is None

    def with_default_params(self) -> "Formulas":
        """Constants, which fold away."""
        return Formulas(self.metric, self.working_type, Params(*map(self.zero.like, Params())))

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        ops = _TermOps if function in (self.metric.terms, self.metric.slopes) else LaneOps
        return bind(function, {"ops": ops})(*arguments, self.params)

    def coordinate(self, item: Callable[[int], Register]) -> Value:
        """A coordinate as the metric takes it, given its items by number."""
        return item(0) if self.metric.width == 1 else (item(0), item(1))

    def items(self, coordinate: Value) -> Values:
        return (coordinate,) if self.metric.width == 1 else tuple(coordinate)

    def along(self, vector: Register) -> Value:
        """The coordinates in a stretch of one row. One of two items fills both of its lanes."""
        if self.metric.width == 1:
            return vector
        return self.coordinate(lambda item: shuffle(vector, vector, [lane & -2 | item for lane in range(self.lanes)]))

    def merged(self, first: Register, second: Operand = None) -> Register:
        """The inverse of `along`, for the items of a coordinate."""
        return first if self.metric.width == 1 else where(lane_numbers(self.lanes) & 1 == 0, first, second)

    def slopes_along(self, x: Register, y: Register, weights: Values, scales: Values) -> Values:
        slopes = self.slopes(self.along(x), self.along(y), weights, scales)
        return tuple(self.merged(*self.items(slope)) for slope in slopes)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        function = getattr(self.metric, name, None) or getattr(self.metric.scaling, name)
        return partial(self.run, function)
