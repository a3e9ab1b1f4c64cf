"""The preparation of rows for a cosine over all pairs, as `metrics.angles` describes it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from nearfar.engines.cpu.flow import blocks, loop
from nearfar.engines.cpu.folds import Along, State, store_all
from nearfar.engines.cpu.formulas import Formulas
from nearfar.engines.cpu.memory import Pointer, on_stack, pointer_at, stack_rows
from nearfar.engines.cpu.registers import Operand, Register, builder, first_lanes, subroutine, unify, where
from nearfar.metrics.angles import floored_square, is_suspect_square, row_scale, unit_factor
from nearfar.metrics.catalogue import METRICS
from nearfar.metrics.definition import Params, Value, Values

# Few enough that the rows are still cached if they need scaling.
_AT_ONCE = 32


def _scales(sizes: Values, params: Params) -> Values:
    return (row_scale(sizes[0], params),)


def _suspect(totals: Values, params: Params) -> Value:
    return is_suspect_square(totals[0], params)


_NORM = METRICS["euclidean"]
assert _NORM.scaling is not None
_ROW_SQUARE = replace(_NORM, scaling=replace(_NORM.scaling, scales=_scales, suspect=_suspect))


class RowSquares(NamedTuple):
    """Buffers of each row's squared norm, in units of its scale, and of that scale."""

    formulas: Formulas
    squares: Pointer
    scales: Pointer


def row_squares(
    formulas: Formulas, rows: Callable[[Register], Pointer], count: Operand, d: Register, capacity: int
) -> RowSquares:
    """A kernel needs this in several places, and a call costs less than compiling it for each."""
    working_type, addresses = formulas.working_type, on_stack("int64", capacity)
    for row in loop(0, count):
        source = rows(row)
        addresses[row] = source.as_integer()

    def write(listed: Any, squares: Any, scales: Any, *scalars: Any) -> None:
        count, d, *params = map(Register, scalars)
        state = State(Formulas(_ROW_SQUARE, working_type, Params(*params)), _AT_ONCE)
        results = [Pointer(address, working_type) for address in (squares, scales)]
        for first, last in blocks(0, count, _AT_ONCE):
            state.fill(_listed_rows(Pointer(listed) + first, source), last - first, d)
            for row in loop(0, last - first, formulas.lanes):
                store_all(results, first + row, sum(state.at(row), ()))

    buffers = stack_rows(working_type, 2, capacity)
    arguments = [one.address for one in (addresses, *buffers)] + [
        one.value for one in (*unify(count, d), *formulas.params)
    ]
    builder().call(subroutine(f"row_squares_{source.stored_type}", write, *arguments), arguments)
    return RowSquares(formulas, *buffers)


def _listed_rows(addresses: Pointer, like: Pointer) -> Along:
    return Along(lambda row: (pointer_at(addresses[row]).holding(like.stored_type, like.working_type), None))


class UnitRows:
    """What takes rows with these squares and scales, one in each lane or a single one, to unit length."""

    def __init__(self, formulas: Formulas, square: Register, scale: Register) -> None:
        self._inverse_scale, self._factor = 1.0 / scale, formulas.run(unit_factor, square, scale)
        # Exactly 1 for a unit row and 0 for a zero row, whatever the rounding of its coordinates.
        self.square = where(square == 0.0, 0.0, square / formulas.run(floored_square, square, scale))

    @classmethod
    def in_lanes(cls, rows: RowSquares, first: Operand, count: Operand) -> "UnitRows":
        is_real = first_lanes(count - first, rows.formulas.lanes)
        return cls(rows.formulas, *(where(is_real, (part + first).load(), 1.0) for part in (rows.squares, rows.scales)))

    @classmethod
    def single(cls, rows: RowSquares, row: Operand) -> "UnitRows":
        return cls(rows.formulas, rows.squares[row], rows.scales[row])

    def __call__(self, coordinate: Register) -> Register:
        return coordinate.rounded_product(self._inverse_scale).rounded_product(self._factor)
