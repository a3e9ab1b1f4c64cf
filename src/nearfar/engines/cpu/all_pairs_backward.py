"""The backward kernel for all pairs: both gradients from one pass over the differences.

Here the lanes run along the coordinates. Rows are packed as *slices* of one vector each, and the
tile keeps a few rows of x and of dx in registers while it streams a slice of y and of dy, with one
weight for each pair. A task sums a block's gradients in its own scratch and then adds them to the
result when the plan says that its turn has come, so the order of every sum is fixed.

The fast tile ignores zero weights and range. If it leaves anything that is not finite, the block
is done again with the careful one.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from nearfar.engines.cpu import host
from nearfar.engines.cpu.flow import Variable, blocks, either, loop, repeat_while, vectors, when
from nearfar.engines.cpu.folds import Range, State, store_all
from nearfar.engines.cpu.formulas import MERGES, Formulas, LaneOps, on_lanes
from nearfar.engines.cpu.kernel import Call, wait_for
from nearfar.engines.cpu.matrices import MIRRORED, Entries, Rows, Sizes, copy_transposed, one_against_many
from nearfar.engines.cpu.memory import Pointer, on_stack
from nearfar.engines.cpu.registers import Operand, Register, lane_numbers, least, where, word
from nearfar.engines.cpu.shuffles import fold_lanes
from nearfar.engines.cpu.unit_rows import RowSquares, UnitRows, row_squares
from nearfar.metrics import angles
from nearfar.metrics.definition import Fold, Metric, Product, Values

# Rows of x and of dx in registers: three quarters of them, as in the forward tile.
TILE_ROWS = host.VECTOR_REGISTERS * 3 // 8
# The pairs weighed at once. A slice of these columns, with its gradient, stays in the L1 cache.
_PATCH_ROWS, _PATCH_COLUMNS = 24, 128
_PITCH = _PATCH_COLUMNS + 16  # not a power of two, so that rows fall in different cache sets
MOST_BLOCK_ROWS = 384
# Rows whose slopes join dy one after another: a longer chain would wait on its own additions.
_CHAIN_ROWS = 3
# A weight is a gradient over a distance. Multiplied by this, it cannot underflow for distances up to it.
_LIFT = {"float32": 2.0**50, "float64": 2.0**500}


class Blocking(NamedTuple):
    """The plan's table has a `Task` for each block of one batch item. Offsets and strides are in bytes."""

    grad_batch_stride: Operand
    grad_stride: Operand
    task_batches: Operand
    item_tasks: Operand
    item_counters: Operand
    block_rows: Operand
    block_columns: Operand
    x_slice: Operand  # from one slice of packed x to the next
    y_slice: Operand
    x: Operand
    dx: Operand
    y: Operand
    dy: Operand
    scratch_bytes: Operand


class Turn(NamedTuple):
    """Where one side of a block goes: after `earlier` others on `counter`, into copy `copy` of the gradient."""

    start: Operand
    counter: Operand
    earlier: Operand
    copy: Operand
    is_first: Operand


@dataclass(frozen=True)
class _Side:
    """A block's rows of x or of y, packed, and their gradient."""

    formulas: Formulas
    source: Rows
    rows: Range
    d: Register
    packed: Pointer
    gradient: Pointer | None
    slice_bytes: Register

    @property
    def count(self) -> Operand:
        return self.rows[1] - self.rows[0]

    def at(self, buffer: Pointer, row: Operand, k: Operand) -> Pointer:
        lanes = self.formulas.lanes
        return buffer.moved(k // lanes * self.slice_bytes + row * host.VECTOR_BYTES)

    def pack(self, padded_count: Operand) -> RowSquares | None:
        """Returns the rows' squares if they were made unit length."""
        formulas, lanes, state = self.formulas, self.formulas.lanes, None
        rows = self.source.starting(self.rows[0])
        if formulas.metric.product is Product.ANGLE:
            state = row_squares(formulas, rows.__getitem__, self.count, self.d, MOST_BLOCK_ROWS)
        for place in loop(0, padded_count):
            row = least(place, self.count - 1)
            unit = state and UnitRows.single(state, row)
            for k, mask in vectors(0, self.d, lanes):
                part = (rows[row] + k).load(mask)
                self.at(self.packed, place, k).store(unit(part) if unit else part)
        return state

    def gradient_vectors(self, count: Operand) -> Iterator[Pointer]:
        if self.gradient:
            for k in loop(0, self.d, self.formulas.lanes):
                for row in loop(0, count):
                    yield self.at(self.gradient, row, k)

    def commit(self, target: Rows, is_first: Register, factor: Register, state: RowSquares | None) -> None:
        formulas, lanes, gradient = self.formulas, self.formulas.lanes, self.gradient
        assert gradient
        for row in loop(0, self.count):
            if state:
                square, scale, along = state.squares[row], state.scales[row], Variable(formulas.zero.to("float64"))
                for k in loop(0, self.d, lanes):
                    summed = self.at(gradient, row, k).load()
                    along.value += where(summed == 0.0, 0.0, summed * self.at(self.packed, row, k).load()).to("float64")
                total = fold_lanes(along.value, MERGES[Fold.SUM]).to(formulas.working_type)
                radial, unit_factor = (
                    formulas.run(angles.radial_part, total, square, scale),
                    formulas.run(angles.unit_factor, square, scale),
                )
            for k, mask in vectors(0, self.d, lanes):
                part = Variable(self.at(gradient, row, k).load() * factor)
                if state:
                    slope = on_lanes(angles.unit_slope)(
                        self.at(self.packed, row, k).load(), part.value, radial, unit_factor, scale
                    )
                    part.value = where((part.value == 0.0) & (total == 0.0), 0.0, slope)
                with when(is_first == 0):
                    part.value += (target[self.rows[0] + row] + k).load(mask)
                (target[self.rows[0] + row] + k).store(part.value, mask)


@dataclass(frozen=True)
class _Block:
    formulas: Formulas
    sizes: Sizes
    x: _Side
    y: _Side
    grad: Entries
    out: Entries

    @property
    def padded_rows(self) -> Operand:
        return (self.x.count + TILE_ROWS - 1) // TILE_ROWS * TILE_ROWS

    def _items(self, upstream: Register, state: tuple[Values, Values], value: Register | None, is_fast: bool) -> Values:
        """What the tile needs of each pair: for a product form one coefficient, otherwise all that `slopes` takes."""
        formulas, product = self.formulas, self.formulas.metric.product
        if product in (Product.INNER, Product.ANGLE):
            return tuple(formulas.weights(upstream, *state)[:1])
        if product is Product.SQUARED_GAP and is_fast:
            lift, totals = _LIFT[formulas.working_type], state[0]
            if value is not None:
                totals = (value * value,)
            weights = formulas.weights(upstream * lift, totals, formulas.unit_scales)
            coefficient = formulas.slopes(formulas.zero.like(1.0), formulas.zero, weights, formulas.unit_scales)[0]
            if value is not None:
                coefficient = where((formulas.suspect(totals) & (value != 0.0)) | (value > lift), math.nan, coefficient)
            return (coefficient,)
        return (upstream, *state[1], *formulas.weights(upstream, *state))

    def _slopes(self, x: Register, y: Register, items: Values, is_fast: bool) -> Values:
        formulas, product = self.formulas, self.formulas.metric.product
        if product in (Product.INNER, Product.ANGLE):
            slopes = formulas.run(angles.dot_slopes, x, y, items, ())
        elif product is Product.SQUARED_GAP and is_fast:
            gap = x - y
            slopes = gap * items[0], -(gap * items[0])
        else:
            split = 1 + formulas.metric.scale_count
            slopes = formulas.slopes(x, y, items[split:], items[1:split])
        return tuple(slopes if is_fast else (where(items[0] == 0.0, 0.0, slope) for slope in slopes))

    def _weigh(self, rows: Range, columns: Range, mirrored: Pointer, is_fast: bool) -> list[Pointer]:
        """Buffers of the items of a patch's pairs. Pairs that the job lacks get a gradient of 0."""
        formulas, sizes, metric, lanes = self.formulas, self.sizes, self.formulas.metric, self.formulas.lanes
        (top, bottom), (left, right), buffers = rows, columns, []
        sums_again = metric.derivative_reads_state and not metric.recover and metric.product is not Product.ANGLE
        for place in loop(0, (bottom - top + TILE_ROWS - 1) // TILE_ROWS * TILE_ROWS):
            row = least(top + place, bottom - 1)
            start, grad, out = (
                where(top + place < bottom, sizes.first_column(row, left), right),
                self.grad[row],
                self.out[row],
            )
            if sums_again:
                summed = State(formulas, _PATCH_COLUMNS)
                summed.fill(
                    one_against_many(self.x.source[row], self.y.source.starting(left)),
                    right - left,
                    sizes.d,
                    True,
                )
            for column in loop(left, right, lanes):
                places = lane_numbers(lanes) + word(column - left)
                mask = (places < word(right - left)) & (places >= word(least(start, right) - left))
                (grad + column + _PATCH_COLUMNS).prefetch()
                upstream, value, at = Variable((grad + column).load(mask)), None, place * _PITCH + column - left
                with when(sizes.entries == MIRRORED):
                    upstream.value += (mirrored + at).load(mask & (places != word(row - left)))
                state = (formulas.zero.like(1.0),) * metric.total_count, formulas.unit_scales
                if metric.recover:
                    (out + column + _PATCH_COLUMNS).prefetch()
                    value = (out + column).load(mask)
                    state = formulas.recover(value)
                items = self._items(upstream.value, summed.at(column - left) if sums_again else state, value, is_fast)
                buffers = [on_stack(formulas.working_type, _PATCH_ROWS, _PITCH) for _ in items]
                store_all(buffers, at, items)
        return buffers

    def _accumulate(self, rows: Range, columns: Range, buffers: list[Pointer], is_fast: bool) -> None:
        formulas, lanes, x, y = self.formulas, self.formulas.lanes, self.x, self.y
        height = 1 if not is_fast else TILE_ROWS if formulas.metric.product else TILE_ROWS // 2
        for k in loop(0, self.sizes.d, lanes):
            for top in loop(*rows, height):
                xs = [x.at(x.packed, top - x.rows[0] + row, k).load() for row in range(height)]
                dxs = [Variable(formulas.zero) for _ in xs]
                for column in loop(self.sizes.first_column(top, columns[0]), columns[1]):
                    place, packed_column = (top - rows[0]) * _PITCH + column - columns[0], column - y.rows[0]
                    y_part = y.at(y.packed, packed_column, k).load()
                    dys = [y.at(y.gradient, packed_column, k).load() if y.gradient else formulas.zero]
                    for row, (x_part, dx) in enumerate(zip(xs, dxs, strict=True)):
                        items = tuple(buffer[place + row * _PITCH].spread(lanes) for buffer in buffers)
                        slopes = self._slopes(x_part, y_part, items, is_fast)
                        dx.value += slopes[0]
                        if row and row % _CHAIN_ROWS == 0:
                            dys.append(slopes[1])
                        else:
                            dys[-1] += slopes[1]
                    if y.gradient:
                        y.at(y.gradient, packed_column, k).store(sum(dys[1:], dys[0]))
                if x.gradient:
                    for row, dx in enumerate(dxs):
                        total = x.at(x.gradient, top - x.rows[0] + row, k)
                        total.store(total.load() + dx.value)

    def sum_slopes(self) -> Register:
        """Fill both sides' gradients. Returns the factor that undoes any lift."""
        formulas, sizes, attempt = self.formulas, self.sizes, Variable(0)
        mirrored, is_fast = on_stack(formulas.working_type, _PATCH_ROWS, _PITCH), Variable(attempt.value == 0)
        for _ in repeat_while(lambda: attempt.value < 2):
            is_fast.value = attempt.value == 0
            for side, count in ((self.x, self.padded_rows), (self.y, self.y.count)):
                for vector in side.gradient_vectors(count):
                    vector.store(formulas.zero)
            for rows in blocks(*self.x.rows, _PATCH_ROWS):
                for columns in blocks(sizes.first_column(rows[0], self.y.rows[0]), self.y.rows[1], _PATCH_COLUMNS):
                    with when(sizes.entries == MIRRORED):
                        patch = Rows(mirrored + -(rows[0] * _PITCH + columns[0]), _PITCH * mirrored.item_bytes)
                        copy_transposed(
                            Rows(self.grad.first, self.grad.stride), patch, columns, rows, lambda j, i: j > i
                        )
                    with either(is_fast.value) as branches:
                        for branch, fast in zip(branches, (True, False), strict=True):
                            with branch:
                                self._accumulate(rows, columns, self._weigh(rows, columns, mirrored, fast), fast)
            is_spoiled = Variable(formulas.zero != 0.0)
            for side in (self.x, self.y):
                for vector in side.gradient_vectors(side.count):
                    is_spoiled.value |= ~(LaneOps.abs(vector.load()) < math.inf)
            attempt.value += where(is_spoiled.value.any(), 1, 2)
        lift = _LIFT[formulas.working_type] if formulas.metric.product is Product.SQUARED_GAP else 1.0
        return where(is_fast.value, formulas.zero.like(1 / lift), 1.0)


def all_pairs_backward(
    call: Call, metric: Metric, working_type: str, x_type: str, y_type: str, needs: tuple[bool, bool]
) -> None:
    """Arrays: x, y, the result's gradient, the result, dx, dy and scratch. dx and dy are (copy, batch, row, d)."""
    formulas = Formulas(metric, working_type, call.params(working_type))
    sizes, blocking, table = call.fields(Sizes, Blocking)
    grad, out, *targets = (array.holding(working_type) for array in call.arrays[2:6])
    scratch = call.own_part(call.arrays[6], blocking.scratch_bytes).holding(working_type)
    turn_length = len(Turn._fields)
    for task in call.tasks():
        entry, first = (
            table + task % blocking.item_tasks * (2 * turn_length),
            task // blocking.item_tasks * blocking.task_batches,
        )
        turns = [Turn(*(entry[side * turn_length + i] for i in range(turn_length))) for side in (0, 1)]
        rows = turns[0].start, least(turns[0].start + blocking.block_rows, sizes.n)
        columns = turns[1].start, least(turns[1].start + blocking.block_columns, sizes.m)
        for batch in loop(first, least(first + blocking.task_batches, sizes.batches)):
            sources = sizes.rows(
                call.arrays[0].holding(x_type, working_type), call.arrays[1].holding(y_type, working_type), batch
            )
            dx, dy = (
                scratch.moved(offset) if needed else None
                for offset, needed in zip((blocking.dx, blocking.dy), needs, strict=True)
            )
            x = _Side(formulas, sources[0], rows, sizes.d, scratch.moved(blocking.x), dx, blocking.x_slice)
            y = _Side(formulas, sources[1], columns, sizes.d, scratch.moved(blocking.y), dy, blocking.y_slice)
            upstream = Entries(grad.moved(batch * blocking.grad_batch_stride), blocking.grad_stride, sizes)
            block = _Block(formulas, sizes, x, y, upstream, sizes.dense(out, batch))
            states = x.pack(block.padded_rows), y.pack(y.count)
            factor = block.sum_slopes()
            for side, state, turn, target, count in zip(
                (x, y), states, turns, targets, (sizes.n, sizes.m), strict=True
            ):
                if side.gradient:
                    counter = call.counters + (batch * blocking.item_counters + turn.counter)
                    wait_for(counter, turn.earlier)
                    item = target + (turn.copy * sizes.batches + batch) * count * sizes.d
                    side.commit(Rows(item, sizes.d * item.item_bytes), turn.is_first, factor, state)
                    counter.fetch_add(1)
