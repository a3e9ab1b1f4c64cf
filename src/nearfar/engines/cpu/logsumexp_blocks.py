"""A block of a log-sum-exp: the metric's values from the all-pairs kernel, and what is made of them in the cache.

A value's bits depend on the block that it is found in. Both passes therefore cut the pairs into the
same blocks, which follow from n, m and d alone.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from nearfar.engines.cpu import host
from nearfar.engines.cpu.flow import Variable, either, loop, vectors, when
from nearfar.engines.cpu.formulas import MERGES, LaneOps
from nearfar.engines.cpu.kernel import Call
from nearfar.engines.cpu.matrices import Sizes
from nearfar.engines.cpu.memory import Pointer
from nearfar.engines.cpu.power import least_exponent, log, normal_exp, small_exp
from nearfar.engines.cpu.registers import FLOATS, Operand, Register, constant, least, shuffle, where
from nearfar.engines.cpu.shuffles import fold_lanes
from nearfar.engines.cpu.team import checkpoint
from nearfar.engines.cpu.turns import Grid
from nearfar.metrics.definition import Fold

# Vectors that are worked on side by side, to cover the latency of a running maximum or sum.
ABREAST = 2


class Blocking(NamedTuple):
    """The plan's table starts with an `Inner` for each shape of block. From `values` on, offsets into scratch."""

    block_rows: Operand
    block_columns: Operand
    row_copies: Operand  # of the rows' parts of dscale
    span_blocks: Operand  # the column blocks in one task of the forward pass
    forward_kernel: Operand
    backward_kernel: Operand
    pitch: Operand  # of the weights, in items
    values: Operand
    bias: Operand
    weights: Operand  # in the forward pass, one row's exponents
    row_items: Operand
    column_sums: Operand
    dx: Operand
    dy: Operand
    inner_team: Operand
    inner_scratch: Operand
    scratch_bytes: Operand


class Inner(NamedTuple):
    """Where in the table the plans of the all-pairs kernels start, and the counters that backward needs."""

    forward_plan: Operand
    backward_plan: Operand
    counters: Operand


def largest_finite(working_type: str) -> float:
    return float(np.finfo(working_type).max)


def _larger(first: Register, second: Register) -> Register:
    """A NaN in `second` is passed over."""
    return where(second > first, second, first)


class Blocks:
    """One thread's work on one block after another. `row_items` are buffers with an item for each row."""

    def __init__(self, call: Call, scratch: Pointer, working_type: str) -> None:
        self.call, self.working_type, self.lanes = call, working_type, host.lane_count(working_type)
        self.sizes, self.blocking, self.grid, self.table = call.fields(Sizes, Blocking, Grid)
        self.scratch = call.own_part(scratch, self.blocking.scratch_bytes).holding(working_type)
        self.values, self.bias, self.weights = (
            self.scratch.moved(offset) for offset in (self.blocking.values, self.blocking.bias, self.blocking.weights)
        )
        self.step = ABREAST * self.lanes
        self.zero = constant(0.0, FLOATS[working_type], self.step)

    def row_items(self, number: int, type_name: str) -> Pointer:
        length = (self.blocking.block_rows + self.step) * host.ITEM_BYTES["float64"]
        return self.scratch.moved(self.blocking.row_items + number * length).holding(type_name)

    def place(self, batch: Register, row_block: Register, column_block: Register) -> None:
        sizes, blocking = self.sizes, self.blocking
        self.top, self.left = row_block * blocking.block_rows, column_block * blocking.block_columns
        self.rows = least(blocking.block_rows, sizes.n - self.top)
        self.columns = least(blocking.block_columns, sizes.m - self.left)
        x, y = sizes.rows(self.call.arrays[0], self.call.arrays[1], batch)
        self.batch, self.x, self.y = batch, x[self.top], y[self.left]
        shape = where(self.rows < blocking.block_rows, 2, 0) + where(self.columns < blocking.block_columns, 1, 0)
        self.inner = Inner(*(self.table[shape * len(Inner._fields) + i] for i in range(len(Inner._fields))))

    def run(self, kernel: Register, plan: Register, *arrays: Pointer | None) -> None:
        """One of the all-pairs kernels on this block's rows. Scratch follows `arrays`."""
        team, scratch = (self.scratch.moved(at) for at in (self.blocking.inner_team, self.blocking.inner_scratch))
        self.call.run_inside(
            kernel, team.holding("int64"), self.inner.counters, self.table + plan, self.x, self.y, *arrays, scratch
        )

    def find_values(self, scale: Pointer, bias: Pointer) -> None:
        """`bias` may be null. Its copy masks the lanes past the block's last column."""
        checkpoint(self.rows * self.columns * (self.sizes.d + self.lanes))
        self.run(self.blocking.forward_kernel, self.inner.forward_plan, self.values)
        self.scale = scale[self.batch]
        for column, mask in vectors(0, self.columns, self.lanes):
            part = Variable(bias.zero())
            with when(bias.as_integer() != 0):
                part.value = (bias + (self.batch * self.sizes.m + self.left + column)).load(mask)
            (self.bias + column).store(part.value)
        (self.bias + self.columns).store(self.zero.like(-math.inf))

    def exponents(self, row: Register) -> Iterator[tuple[Register, Register, Register]]:
        """Each column at which some start, their values, and the exponents. Where masked these are 0 and -inf."""
        values = self.values + row * self.columns
        for column in loop(0, self.columns, self.step):
            bias = (self.bias + column).load(lanes=self.step)
            value = where(bias == -math.inf, 0.0, (values + column).load(lanes=self.step))
            yield column, value, value * self.scale + bias

    def _folded(self, wide: Register, merge: Callable[[Register, Register], Register] = MERGES[Fold.SUM]) -> Register:
        parts = [shuffle(wide, wide, range(start, start + self.lanes)) for start in range(0, self.step, self.lanes)]
        for part in parts[1:]:
            parts[0] = merge(parts[0], part)
        return fold_lanes(parts[0], merge).first()

    def sum_rows(self, peaks: Pointer, totals: Pointer) -> None:
        """Each row's peak and total over this block's columns."""
        most = largest_finite(self.working_type)
        for row in loop(0, self.rows):
            peak, total = Variable(self.zero.like(-most)), Variable(self.zero)
            for column, _, exponent in self.exponents(row):
                (self.weights + column).store(exponent)
                peak.value = _larger(peak.value, exponent)
            found = self._folded(peak.value, _larger)
            with either(found < math.inf) as (finite, infinite):
                with finite:
                    for column in loop(0, self.columns, self.step):
                        total.value += small_exp((self.weights + column).load(lanes=self.step) - found)
                with infinite:
                    for column in loop(0, self.columns, self.step):
                        exponent = (self.weights + column).load(lanes=self.step)
                        total.value += where(exponent < math.inf, 0.0, exponent)
            peaks[row], totals[row] = where(found < math.inf, found, most), self._folded(total.value)

    def weigh(self, peaks: Pointer, totals: Pointer, grad: Pointer, sums: tuple[Pointer, Pointer] | None) -> None:
        """Fill in the weights, given the block's first row of each. `sums` take those for scale and bias."""
        factors, floors = (self.row_items(number, self.working_type) for number in (0, 1))
        for row, mask in vectors(0, self.rows, self.lanes):
            upstream, total = (grad + row).load(mask), (totals + row).load(mask)
            factor = where((upstream == 0.0) | (total == 0.0), 0.0, upstream / total)
            (factors + row).store(factor)
            # Subnormal weights would be slow to multiply, so they are 0.
            size = LaneOps.abs(factor)
            (floors + row).store(least_exponent(size) - where((size < 1.0) & (size > 0.0), log(size), 0.0))
        if sums:
            for column in loop(0, self.columns, self.step):
                (sums[1] + column).store(self.zero)
        for row in loop(0, self.rows):
            weights, along = self.weights + row * self.blocking.pitch, Variable(self.zero)
            peak, factor, floor = peaks[row], factors[row], floors[row]
            with either(grad[row] == 0.0) as (silent, heard):
                with silent:
                    for column in loop(0, self.columns, self.step):
                        (weights + column).store(self.zero)
                with heard:
                    for column, value, exponent in self.exponents(row):
                        is_nothing = exponent - peak < floor
                        weight = where(is_nothing, 0.0, normal_exp(exponent - peak) * factor)
                        (weights + column).store(weight)
                        if sums:
                            along.value += weight * where(is_nothing, 0.0, value)
                            (sums[1] + column).store((sums[1] + column).load(lanes=self.step) + weight)
            if sums:
                sums[0][row] = self._folded(along.value)
