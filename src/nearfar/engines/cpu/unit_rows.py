"""The preparation of rows for a cosine over all pairs, as `metrics.angles` describes it."""

from collections.abc import Callable
from dataclasses import replace

from nearfar.engines.cpu.folds import Along, State
from nearfar.engines.cpu.formulas import Formulas
from nearfar.engines.cpu.memory import Pointer
from nearfar.engines.cpu.registers import Operand, Register, first_lanes, where
from nearfar.metrics.angles import floored_square, is_suspect_square, row_scale, unit_factor
from nearfar.metrics.catalogue import METRICS
from nearfar.metrics.definition import Params, Value, Values


def _scales(sizes: Values, params: Params) -> Values:
    return (row_scale(sizes[0], params),)


def _suspect(totals: Values, params: Params) -> Value:
    return is_suspect_square(totals[0], params)


_NORM = METRICS["euclidean"]
assert _NORM.scaling is not None
_ROW_SQUARE = replace(_NORM, scaling=replace(_NORM.scaling, scales=_scales, suspect=_suspect))


def row_squares(
    formulas: Formulas, rows: Callable[[Register], Pointer], count: Operand, d: Operand, capacity: int
) -> State:
    """Each row's squared norm as its total, in units of its scale."""
    state = State(Formulas(_ROW_SQUARE, formulas.working_type, formulas.params), capacity)
    state.fill(Along(lambda row: (rows(row), None), sums=2), count, d)
    return state


class UnitRows:
    """What takes rows with these squares and scales, one in each lane or a single one, to unit length."""

    def __init__(self, formulas: Formulas, square: Register, scale: Register) -> None:
        self._inverse_scale, self._factor = 1.0 / scale, formulas.run(unit_factor, square, scale)
        # Exactly 1 for a unit row and 0 for a zero row, whatever the rounding of its coordinates.
        self.square = where(square == 0.0, 0.0, square / formulas.run(floored_square, square, scale))

    @classmethod
    def in_lanes(cls, state: State, first: Operand, count: Operand) -> "UnitRows":
        is_real = first_lanes(count - first, state.formulas.lanes)
        return cls(state.formulas, *(where(is_real, part, 1.0) for (part,) in state.at(first)))

    @classmethod
    def single(cls, state: State, row: Operand) -> "UnitRows":
        return cls(state.formulas, state.totals[0][row], state.scales[0][row])

    def __call__(self, coordinate: Register) -> Register:
        return coordinate.rounded_product(self._inverse_scale).rounded_product(self._factor)
