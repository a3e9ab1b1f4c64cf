"""Rows as bytes, and the bound that makes a screen of their products.

A row is first made unit length for a cosine, and centred unless the metric is a dot product. It is
then written as x = s q + e, with a scale s, bytes q and a residual e. By Cauchy-Schwarz, for a
query x and a corpus row y,

    x.y = s_x s_y (q_x . q_y) + x.e_y + e_x.(y - e_y)  <=  estimate + |x||e_y| + |e_x|(|y| + |e_y|).

The *score* of y is x.y - |y|^2 / 2, which is (|x|^2 - |x - y|^2) / 2, or x.y itself for a dot
product. Every rounding, in centring, in the norms and in the bound's own sum, is under 2^-13 of
|x||y|, |x|^2 or |y|^2, as is the error of the direct formula that ranks. `SLACK` times each of
those covers them. An overflow makes the bound infinite or NaN, and no such row is dropped.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from llvmlite import ir

from nearfar.engines import bounds
from nearfar.engines.cpu.flow import Variable, blocks, loop, vectors, when
from nearfar.engines.cpu.formulas import MERGES, Formulas, LaneOps
from nearfar.engines.cpu.kernel import Call, wait_for
from nearfar.engines.cpu.matrices import Rows, Sizes
from nearfar.engines.cpu.memory import Pointer
from nearfar.engines.cpu.registers import Operand, Register, least, where
from nearfar.engines.cpu.search import byte_products
from nearfar.engines.cpu.shuffles import fold_lanes
from nearfar.engines.cpu.tiles import Reader, find_centre
from nearfar.engines.cpu.unit_rows import UnitRows, row_squares
from nearfar.metrics.definition import Fold, Metric, Product

SLACK = 2.0**-11
# More than the norm of a row whose squares all underflow.
_TINY = {"float32": 2.0**-50, "float64": 2.0**-480}
QUERY, CORPUS = 0, 1


class Factors(NamedTuple):
    """Of one row, or of one in each lane."""

    scale: Operand
    residual: Operand  # at least |e|
    norm: Operand  # at least |x| + |e|
    half_square: Operand  # |x|^2 / 2, less slack; 0 for a dot product


def estimate(products: Register, query: Factors, row: Factors) -> Register:
    score: Register = products.cast("sitofp", row.scale.element) * row.scale * query.scale + -row.half_square
    return score


def score_bound(estimated: Register, query: Factors, row: Factors) -> Register:
    bound: Register = estimated + query.norm * row.residual + query.residual * row.norm
    return bound


def score_guess(
    formulas: Formulas, scores: tuple[Register, Register], query: Factors, row: Factors, share: Register
) -> Register:
    """At most the `least_score` of the row's cost, if the estimate errs by at most this share of what it can."""
    estimated, bound = scores
    slack = (query.half_square + row.half_square) * (4 * SLACK)
    if formulas.metric.product is Product.ANGLE:
        slack += 32 * bounds.UNIT_ROUNDOFF[formulas.working_type]
    guess: Register = estimated - (bound - estimated) * share - slack
    return guess


def least_score(formulas: Formulas, cost: Register, half_square: Register) -> Register:
    """A row with a lower score than this has a higher cost, as the direct formula computes it."""
    metric, tolerance = formulas.metric, bounds.VALUE_TOLERANCE[formulas.working_type]
    if metric.product is Product.INNER:
        half_gap = cost
    elif metric.product is Product.ANGLE:
        # The formula finishes the squared gap of these same unit rows with three roundings near 1.
        half_gap = cost + float(metric.is_similarity) + 16 * bounds.UNIT_ROUNDOFF[formulas.working_type]
    else:
        half_gap = (cost * cost if metric.degree == 1 else cost) * (0.5 + 4 * tolerance)
    score: Register = half_square - half_gap
    return score


@dataclass(frozen=True)
class Quantiser:
    formulas: Formulas
    d: Register
    buffer: Pointer  # one row, padded to whole vectors

    def reader(self, row: Pointer) -> tuple[Reader, Register | None]:
        """Reads the row, at unit length for a cosine; then also whether it is zero."""
        if self.formulas.metric.product is not Product.ANGLE:
            return lambda k, mask: (row + k).load(mask), None
        unit = UnitRows.single(row_squares(self.formulas, lambda _: row, 1, self.d, self.formulas.lanes), 0)
        return lambda k, mask: unit((row + k).load(mask)), unit.square == 0.0

    def _scale(self, read: Reader, centre: Pointer, side: int) -> tuple[Register, Register]:
        """Fill the buffer. Returns the least scale that keeps to `byte_products`' limits, and the squared norm."""
        formulas, add, larger = self.formulas, MERGES[Fold.SUM], MERGES[Fold.LARGEST]
        largest, square, largest_half = (Variable(formulas.zero) for _ in range(3))
        for first, last in blocks(0, self.d, byte_products.CHUNK):
            chunk = Variable(formulas.zero)
            for k, mask in vectors(first, last, formulas.lanes):
                part = read(k, mask) - (centre + k).load()
                part = part if mask is None else where(mask, part, 0.0)
                (self.buffer + k).store(part)
                largest.value, chunk.value = larger(largest.value, LaneOps.abs(part)), chunk.value + part * part
            square.value += chunk.value
            largest_half.value = larger(largest_half.value, fold_lanes(chunk.value, add, apart=2))
        needed = largest.value * (1 / byte_products.LARGEST_BYTES[side])
        if byte_products.LARGEST_HALF_NORMS:
            # Rounding moves each of a half's coordinates by up to 1/2.
            room = byte_products.LARGEST_HALF_NORMS[side] - math.sqrt(byte_products.CHUNK / 2) / 2 - 0.1
            needed = larger(needed, LaneOps.sqrt(largest_half.value) * (1 / room))
        return fold_lanes(needed, larger) + _TINY[formulas.working_type], fold_lanes(square.value, add)

    def quantise(self, row: Pointer, centre: Pointer, side: int, target: Pointer) -> Factors:
        formulas, (read, is_zero) = self.formulas, self.reader(row)
        scale, square = self._scale(read, centre, side)
        inverse, lost = 1.0 / scale, Variable(formulas.zero)
        # Adding this leaves the nearest whole number, offset for a corpus row, in the low bits.
        rounder = LaneOps.constant(scale, 1.5 * 2**23, 1.5 * 2**52) + float(side * byte_products.OFFSET)
        for k in loop(0, self.d, formulas.lanes):
            part = (self.buffer + k).load()
            rounded = part * inverse + rounder
            (target + k).store(rounded.bits().cast("trunc", ir.IntType(8)))
            residual = part - (rounded - rounder) * scale
            lost.value += residual * residual
        norm = LaneOps.sqrt(square) * (1 + SLACK) + _TINY[formulas.working_type]
        residual = LaneOps.sqrt(fold_lanes(lost.value, MERGES[Fold.SUM])) + norm * SLACK + _TINY[formulas.working_type]
        if is_zero is not None:
            residual = where(is_zero, math.inf, residual)  # a zero row has a rule of its own
        half_square = formulas.zero if formulas.metric.product is Product.INNER else square * (0.5 - SLACK)
        return Factors(*(part.first() for part in (scale, residual, norm + residual, half_square)))


class Parts(NamedTuple):
    """A quantised corpus, in one buffer. Offsets and pitches are in bytes."""

    row_pitch: Operand
    centres: Operand
    centre_pitch: Operand
    factors: Operand
    factor_pitch: Operand  # from all the rows' scales to all their residuals, and so on
    rows: Operand

    def centre(self, buffer: Pointer, batch: Operand) -> Pointer:
        return buffer.moved(self.centres + batch * self.centre_pitch)

    def byte_rows(self, buffer: Pointer, first: Operand) -> Rows:
        return Rows(buffer.moved(self.rows).holding("uint8"), self.row_pitch).starting(first)

    def factor_rows(self, buffer: Pointer, first: Operand) -> list[Pointer]:
        return [buffer.moved(self.factors + i * self.factor_pitch) + first for i in range(len(Factors._fields))]


class Sharing(NamedTuple):
    """The plan's table holds each batch item's number of rows."""

    task_rows: Operand
    buffer_bytes: Operand


def quantise_corpus(call: Call, metric: Metric, working_type: str, corpus_type: str) -> None:
    """Arrays: the corpus, the buffer and scratch. An item's first task finds its centre, and the others wait."""
    formulas = Formulas(metric, working_type, call.params(working_type))
    sizes, parts, sharing, lengths = call.fields(Sizes, Parts, Sharing)
    source, buffer = call.arrays[0].holding(corpus_type, working_type), call.arrays[1].holding(working_type)
    quantiser = Quantiser(formulas, sizes.d, call.own_part(call.arrays[2], sharing.buffer_bytes).holding(working_type))
    for task in call.tasks():
        batch, first = task % sizes.batches, task // sizes.batches * sharing.task_rows
        corpus, centre = sizes.rows(source, source, batch)[1], parts.centre(buffer, batch)
        with when(first == 0):
            count = 0 * first if metric.product is Product.INNER else lengths[batch]
            find_centre(centre, _readers(quantiser, corpus), count, sizes.d)
            (call.counters + batch).fetch_add(1)
        wait_for(call.counters + batch, 1)
        targets, factor_rows = parts.byte_rows(buffer, batch * sizes.m), parts.factor_rows(buffer, batch * sizes.m)
        for row in loop(first, least(first + sharing.task_rows, lengths[batch])):
            for place, factor in zip(
                factor_rows, quantiser.quantise(corpus[row], centre, CORPUS, targets[row]), strict=True
            ):
                place[row] = factor


def _readers(quantiser: Quantiser, rows: Rows) -> Callable[[Register], Reader]:
    return lambda row: quantiser.reader(rows[row])[0]
