"""The preparation of rows for a cosine over all pairs, as `metrics.angles` describes it."""

from dataclasses import replace

from nearfar.engines.cpu.folds import Along, State
from nearfar.engines.cpu.formulas import Formulas
from nearfar.engines.cpu.matrices import Rows
from nearfar.engines.cpu.registers import Operand
from nearfar.metrics.angles import is_suspect_square, row_scale
from nearfar.metrics.catalogue import METRICS
from nearfar.metrics.definition import Params, Value, Values


def _scales(sizes: Values, params: Params) -> Values:
    return (row_scale(sizes[0], params),)


def _suspect(totals: Values, params: Params) -> Value:
    return is_suspect_square(totals[0], params)


_NORM = METRICS["euclidean"]
assert _NORM.scaling is not None
_ROW_SQUARE = replace(_NORM, scaling=replace(_NORM.scaling, scales=_scales, suspect=_suspect))


def row_squares(formulas: Formulas, rows: Rows, count: Operand, d: Operand, capacity: int) -> State:
    """Each row's squared norm as its total, in units of its scale."""
    state = State(Formulas(_ROW_SQUARE, formulas.working_type, formulas.params), capacity)
    state.fill(Along(lambda row: (rows[row], None), sums=2), count, d)
    return state
