"""A metric's direct formula on packed rows, which all pairs and the search share."""

import math

from nearfar.engines import bounds
from nearfar.engines.cpu.flow import Variable
from nearfar.engines.cpu.folds import Pass, State, load_all
from nearfar.engines.cpu.formulas import Formulas, LaneOps
from nearfar.engines.cpu.registers import Operand, Register, where
from nearfar.metrics.catalogue import METRICS
from nearfar.metrics.definition import Fold, Product


class Direct:
    """What to fold for up to `capacity` pairs, and how to finish it. A cosine sums the squared gap of unit rows."""

    def __init__(self, formulas: Formulas, capacity: int) -> None:
        self.formulas, self.state = formulas, State(formulas, capacity)
        self.is_angle = formulas.metric.product is Product.ANGLE
        self.reading = self.pass_of("sqeuclidean") if self.is_angle else self.state.first_pass
        # Only a total of differences can be zero both for equal rows and by underflow.
        metric = formulas.metric
        self.suspects_zeros = (
            metric.scale_count == metric.total_count == metric.width == 1 and not formulas.value_is_scale
        )
        self._exact_zero = Variable(formulas.zero.like(math.nan))  # 0 once that is known to be exact

    def pass_of(self, name: str) -> Pass:
        """The terms of another metric, into the first total."""
        other = Formulas(METRICS[name], self.formulas.working_type, self.formulas.params)
        return Pass(other, other.terms, Fold.SUM, self.state.totals[:1])

    def note_least_magnitudes(self, in_x: Register, in_y: Register) -> None:
        """Unequal coordinates differ by a unit roundoff of the smaller. If that cannot underflow, 0 is no suspect."""
        formulas = self.formulas
        gap = LaneOps.minimum(in_x, in_y) * bounds.UNIT_ROUNDOFF[formulas.working_type]
        (term,) = formulas.terms(gap, formulas.zero, formulas.unit_scales)
        self._exact_zero.value = where((term > 0.0) & (formulas.params.shift == 0.0), formulas.zero, math.nan)

    def cosines(self, dot: Register) -> Register:
        plain, one = self.formulas.with_default_params(), dot.like(1.0)
        value: Register = plain.finish((dot, one, one), plain.unit_scales)
        return value

    def finish(self, place: Operand, x_square: Operand = None, y_square: Operand = None) -> tuple[Register, Register]:
        """A vector of values, and which are suspects. A cosine needs the `UnitRows.square` of both sides."""
        formulas, totals, none = self.formulas, load_all(self.state.totals, place), self.formulas.zero != 0.0
        if self.is_angle:
            dot = (x_square + y_square - totals[0]) * 0.5
            return self.cosines(where(x_square * y_square == 0.0, 0.0, dot)), none
        if formulas.value_is_scale:
            return formulas.finish(totals, formulas.scales(load_all(self.state.scales, place))), none
        value = formulas.finish(totals, formulas.unit_scales)
        if formulas.metric.scaling is None:
            return value, none
        return value, formulas.suspect(totals) & (totals[0] != self._exact_zero.value)
