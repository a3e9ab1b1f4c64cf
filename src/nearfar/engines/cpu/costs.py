"""What a metric's terms cost, counted from the instructions that they emit."""

from functools import cache

from llvmlite import ir

from nearfar.engines.cpu.formulas import Formulas
from nearfar.engines.cpu.numba_private import compiler_lock
from nearfar.engines.cpu.registers import FLOATS, constant, emitting
from nearfar.metrics.definition import Metric, Params

_INSTRUCTIONS_PER_CYCLE = 6  # as emitted: a third fold away or fuse, and four run at once
_HEAVY_CYCLES = 4
_MOST_CYCLES = 16  # the longest terms have branches, of which one runs


@cache
def cycles_per_vector(metric: Metric) -> float:
    function = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), []), "terms")
    with compiler_lock, emitting(ir.IRBuilder(function.append_basic_block())):
        formulas = Formulas(metric, "float32", Params(*(constant(value, FLOATS["float32"]) for value in Params())))
        zero = formulas.coordinate(lambda _: formulas.zero)
        formulas.terms(zero, zero, formulas.unit_scales)
        emitted = sum(len(block.instructions) for block in function.blocks)
        return min((emitted + metric.total_count) / _INSTRUCTIONS_PER_CYCLE, _MOST_CYCLES)


def is_heavy(metric: Metric) -> bool:
    """Whether a term is a chain of instructions too long for the processor to overlap with the next."""
    return cycles_per_vector(metric) > _HEAVY_CYCLES
