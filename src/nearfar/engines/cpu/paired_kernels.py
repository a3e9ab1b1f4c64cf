"""The kernels for matched vectors: one fused pass forward, and one backward.

Pairs come in *groups*, within which they are evenly spaced, and a *unit* is a run of one group's
pairs whose state stays cached. A task takes several units or, where there are too few to
share out, one *piece* of a unit's coordinates.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from nearfar.engines.cpu import folds, host
from nearfar.engines.cpu.flow import Variable, blocks, either, loop, vectors, when
from nearfar.engines.cpu.folds import Across, Along, Pass, Range, Spacing, State, load_all, merging_wide, store_all
from nearfar.engines.cpu.formulas import Formulas
from nearfar.engines.cpu.kernel import Call
from nearfar.engines.cpu.memory import Pointer, stack_rows
from nearfar.engines.cpu.registers import Operand, Register, first_lanes, least, where
from nearfar.engines.cpu.team import checkpoint
from nearfar.metrics.definition import Metric, Values


def unit_capacity(working_type: str) -> int:
    """The most pairs in a unit. Across pairs that makes runs of several pages, which prefetch well."""
    return (16 << 10) // host.ITEM_BYTES[working_type]


class Geometry(NamedTuple):
    """Strides are in bytes. The plan's table has (length, x stride, y stride) for each group axis, innermost first."""

    is_across: Operand
    d: Operand
    x_step: Operand
    y_step: Operand
    group_pairs: Operand
    x_stride: Operand
    y_stride: Operand
    group_axes: Operand
    pairs: Operand
    unit_pairs: Operand
    group_units: Operand
    units: Operand
    task_units: Operand
    pieces: Operand
    piece_length: Operand
    x_extent: Operand  # from the first item to the one highest in memory
    y_extent: Operand


@dataclass(frozen=True)
class _Unit:
    """Also a `folds.Layout`, which chooses between the other two as the kernel runs."""

    geometry: Geometry
    number: Register
    group: Register
    first: Register  # within its group
    count: Register
    piece: Register
    x: Pointer
    y: Pointer | None
    spacings: tuple[Spacing, Spacing]

    @property
    def offset(self) -> Operand:
        return self.group * self.geometry.group_pairs + self.first

    @property
    def coordinates(self) -> Range:
        start = self.piece * self.geometry.piece_length
        return start, least(start + self.geometry.piece_length, self.geometry.d)

    @property
    def along(self) -> Along:
        x, y, geometry = self.x, self.y, self.geometry
        return Along(
            lambda pair: (x.moved(pair * geometry.x_stride), y and y.moved(pair * geometry.y_stride)),
            spacings=self.spacings,
        )

    @property
    def across(self) -> Across:
        return Across(
            lambda pair: (self.x + pair, self.y and self.y + pair), self.geometry.x_step, self.geometry.y_step
        )

    def segment(self, working_type: str) -> Register:
        return where(self.geometry.is_across != 0, self.across.segment(working_type), self.along.segment(working_type))

    def fold(self, reading: Pass, pairs: Range, coordinates: Range) -> None:
        with either(self.geometry.is_across != 0) as (across, along):
            with across:
                self.across.fold(reading, pairs, coordinates)
            with along:
                self.along.fold(reading, pairs, coordinates)


def _units(call: Call, working_type: str, x_type: str, y_type: str | None) -> Iterator[_Unit]:
    geometry, axes = call.fields(Geometry)
    spacings = (
        Spacing(geometry.x_stride, call.arrays[0].moved(geometry.x_extent)),
        Spacing(geometry.y_stride, call.arrays[1].moved(geometry.y_extent)),
    )
    for task in call.tasks():
        start = task // geometry.pieces * geometry.task_units
        for number in loop(start, least(start + geometry.task_units, geometry.units)):
            group, first = number // geometry.group_units, number % geometry.group_units * geometry.unit_pairs
            rest, x_offset, y_offset = (
                Variable(group),
                Variable(first * geometry.x_stride),
                Variable(first * geometry.y_stride),
            )
            for axis in loop(0, 3 * geometry.group_axes, 3):
                index = rest.value % axes[axis]
                rest.value //= axes[axis]
                x_offset.value += index * axes[axis + 1]
                y_offset.value += index * axes[axis + 2]
            x = call.arrays[0].holding(x_type, working_type).moved(x_offset.value)
            y = call.arrays[1].holding(y_type, working_type).moved(y_offset.value) if y_type else None
            count = least(geometry.unit_pairs, geometry.group_pairs - first)
            yield _Unit(geometry, number, group, first, count, task % geometry.pieces, x, y, spacings)


def _merge_pieces(call: Call, unit: _Unit, state: State, partial: Pointer) -> Register:
    """Leave this piece's results in `partial`. The last piece to finish merges them all, in a fixed order."""
    geometry, lanes, reading, results = unit.geometry, state.formulas.lanes, state.first_pass, state.first_pass.results
    length = (geometry.unit_pairs + lanes - 1) & -lanes

    def copy(source: list[Pointer], target: list[Pointer]) -> None:
        for pair in loop(0, unit.count, lanes):
            store_all(target, pair, load_all(source, pair))

    def saved(piece: Register) -> list[Pointer]:
        return [
            partial + ((unit.number * geometry.pieces + piece) * len(results) + i) * length for i in range(len(results))
        ]

    copy(results, saved(unit.piece))
    is_last: Register = (call.counters + unit.number).fetch_add(1) == geometry.pieces - 1
    with when(is_last):
        for piece, _ in merging_wide(reading, (0, unit.count), state.wide, 0, geometry.pieces, 1):
            copy(saved(piece), results)
    return is_last


def paired_forward(call: Call, metric: Metric, working_type: str, x_type: str, y_type: str | None) -> None:
    """Arrays: x, y, the result, the state to keep or None, and room for the pieces' results."""
    formulas = Formulas(metric, working_type, call.params(working_type))
    out, kept, partial = (array.holding(working_type) for array in call.arrays[2:5])
    state = State(formulas, unit_capacity(working_type))
    keeps = kept.as_integer() != 0
    for unit in _units(call, working_type, x_type, y_type):
        state.read(state.first_pass, unit, (0, unit.count), unit.coordinates)
        is_whole = Variable(unit.geometry.pieces == 1)
        with when(~is_whole.value):
            is_whole.value = _merge_pieces(call, unit, state, partial)
        with when(is_whole.value):
            for pair, mask, totals, scales in state.completed(unit, unit.count, unit.geometry.d, keeps):
                (out + (unit.offset + pair)).store(formulas.finish(totals, scales), mask)
                with when(keeps):
                    for row, part in enumerate(totals + scales):
                        (kept + (row * unit.geometry.pairs + unit.offset + pair)).store(part, mask)


def _weigh(formulas: Formulas, unit: _Unit, grad: Pointer, kept: Pointer) -> tuple[list[Pointer], int]:
    """Buffers of each pair's gradient, scales and weights, and where the weights begin."""
    metric, buffers = formulas.metric, []
    for pair in loop(0, unit.count, formulas.lanes):
        mask = first_lanes(unit.count - pair, formulas.lanes)
        upstream = (grad + (unit.offset + pair)).load(mask)
        state = (formulas.zero.like(1.0),) * metric.state_count
        if metric.derivative_reads_state:
            state = tuple(
                (kept + (row * unit.geometry.pairs + unit.offset + pair)).load(mask) for row in range(len(state))
            )
        totals, scales = state[: metric.total_count], state[metric.total_count :]
        items = (upstream, *scales, *formulas.weights(upstream, totals, scales))
        buffers = stack_rows(formulas.working_type, len(items), unit_capacity(formulas.working_type))
        store_all(buffers, pair, items)
    return buffers, 1 + metric.scale_count


def paired_backward(
    call: Call,
    metric: Metric,
    working_type: str,
    x_type: str,
    y_type: str | None,
    dx_type: str | None,
    dy_type: str | None,
) -> None:
    """Arrays: x, y, the result's gradient, the kept state, dx and dy.

    Gradients are dense: (group, pair, coordinate) along, and (group, coordinate, pair) across.
    """
    formulas = Formulas(metric, working_type, call.params(working_type))
    lanes = formulas.lanes
    grad, kept = (array.holding(working_type) for array in call.arrays[2:4])
    targets = [kind and array.holding(kind) for array, kind in zip(call.arrays[4:6], (dx_type, dy_type), strict=True)]

    for unit in _units(call, working_type, x_type, y_type):
        buffers, split = _weigh(formulas, unit, grad, kept)
        d, (start, stop) = unit.geometry.d, unit.coordinates
        checkpoint(unit.count * (stop - start))

        def write(slopes: Values, upstream: Register, at: Operand, mask: Register | None) -> None:
            for target, slope in zip(targets, slopes, strict=True):
                if target:
                    (target + at).store(where(upstream == 0.0, 0.0, slope), mask)

        with either(unit.geometry.is_across != 0) as (across, along):
            with across:
                for first, last in blocks(start, stop, folds.ACROSS_DEPTH):
                    for pair, mask in vectors(0, unit.count, lanes):
                        items = load_all(buffers, pair)
                        for k in loop(first, last, metric.width):
                            sides = unit.across.load(formulas, pair, k, mask)
                            both = map(formulas.items, formulas.slopes(*sides, items[split:], items[1:split]))
                            for item, slopes in enumerate(zip(*both, strict=True)):
                                at = (unit.group * d + k + item) * unit.geometry.group_pairs + unit.first + pair
                                write(slopes, items[0], at, mask)
            with along:
                # A masked store is slow on AMD, so a row's last vector runs over into the rows that follow it.
                owned_stop = where(unit.geometry.pieces == 1, (unit.offset + unit.count) * d, 0)
                for pair in loop(0, unit.count):
                    x, y = unit.along.locate(pair)
                    items = tuple(buffer[pair].spread(lanes) for buffer in buffers)
                    for k, mask in vectors(start, stop, lanes):
                        at = (unit.offset + pair) * d + k
                        parts = (x + k).load(mask), (y + k).load(mask) if y else formulas.zero
                        slopes = formulas.slopes_along(*parts, items[split:], items[1:split])
                        if mask is None:
                            write(slopes, items[0], at, None)
                            continue
                        with either(at + lanes <= owned_stop) as branches:
                            for branch, written in zip(branches, (None, mask), strict=True):
                                with branch:
                                    write(slopes, items[0], at, written)


def convert(call: Call, source_type: str, target_type: str) -> None:
    """Arrays: the source and the target, both contiguous. The plan's one field is their length."""
    source, target = call.arrays[0].holding(source_type), call.arrays[1].holding(target_type)
    (length,), _ = call.fields(_Length)
    for _ in call.tasks():
        for index, mask in vectors(0, length, host.lane_count(source_type)):
            (target + index).store((source + index).load(mask), mask)


class _Length(NamedTuple):
    length: Operand
