"""One block of the backward pass over all pairs: both gradients from one pass over the pairs.

The lanes run along the coordinates. The tile keeps a few rows of x and of dx in registers while it
streams a slice of y and of dy, with one weight for each pair. A block is tried in up to three ways,
until one leaves everything finite: as a guarded product, by the fast tile, which ignores zero
weights and range, and by the careful one.
"""

import math
from dataclasses import dataclass, replace

from nearfar.engines.cpu import host
from nearfar.engines.cpu.backward_product import GuardedProduct
from nearfar.engines.cpu.backward_sides import MOST_BLOCK_ROWS, Side
from nearfar.engines.cpu.flow import Variable, blocks, either, loop, repeat_while, when
from nearfar.engines.cpu.folds import Range, State, store_all, values
from nearfar.engines.cpu.formulas import Formulas, LaneOps, on_lanes
from nearfar.engines.cpu.matrices import MIRRORED, Entries, Rows, Sizes, copy_transposed, one_against_many
from nearfar.engines.cpu.memory import Pointer, on_stack
from nearfar.engines.cpu.registers import Operand, Register, lane_numbers, least, where, word
from nearfar.engines.cpu.team import checkpoint
from nearfar.engines.cpu.tiles import find_centre, plain_readers
from nearfar.engines.cpu.unit_rows import RowSquares
from nearfar.metrics import angles
from nearfar.metrics.definition import Metric, Product, Values
from nearfar.metrics.ranges import has_lost_digits

# Rows of x and of dx in registers: three quarters of them, as in the forward tile.
TILE_ROWS = host.VECTOR_REGISTERS * 3 // 8
PRODUCT, FAST, CAREFUL = 0, 1, 2
# The pairs weighed at once. A slice of these columns, with its gradient, stays in the L1 cache.
_PATCH_ROWS, _PATCH_COLUMNS = 24, 128
_PITCH = _PATCH_COLUMNS + 16  # not a power of two, so that rows fall in different cache sets
# Rows whose slopes join dy one after another: a longer chain would wait on its own additions.
_CHAIN_ROWS = 3
# A weight is a gradient over a distance. Multiplied by this, it cannot underflow for distances up to it.
_LIFT = {"float32": 2.0**50, "float64": 2.0**500}


def product_roundings() -> int:
    """The most that a term passes through in a block's product, and then its weight in the sum of them."""
    product = max(_PATCH_COLUMNS + MOST_BLOCK_ROWS // _PATCH_COLUMNS, MOST_BLOCK_ROWS // _CHAIN_ROWS + _CHAIN_ROWS) + 2
    return product + _PATCH_COLUMNS // 2 + MOST_BLOCK_ROWS // _PATCH_ROWS


def reads_whole_rows(metric: Metric) -> bool:
    """Whether a coordinate's slope needs sums over the rows that the result does not hold."""
    return metric.derivative_reads_state and not metric.recover


def has_product(metric: Metric) -> bool:
    """The guard needs each pair's distance, which the forward pass must have kept."""
    return metric.product is Product.SQUARED_GAP and metric.recover is not None


def _load(place: Pointer, is_whole: Register, mask: Register) -> Register:
    """A masked load is slow on AMD."""
    loaded = Variable(place.zero())
    with either(is_whole) as (whole, part):
        with whole:
            loaded.value = place.load()
        with part:
            loaded.value = place.load(mask)
    vector: Register = loaded.value
    return vector


@dataclass(frozen=True)
class Block:
    formulas: Formulas
    sizes: Sizes
    x: Side
    y: Side
    grad: Entries
    out: Entries

    def padded_rows(self, way: Register) -> Operand:
        """The careful tile takes one row at a time."""
        return where(way == CAREFUL, self.x.count, (self.x.count + TILE_ROWS - 1) // TILE_ROWS * TILE_ROWS)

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

    def _slopes(self, x: Register, y: Register, items: Values, way: int) -> Values:
        formulas, product, is_fast = self.formulas, self.formulas.metric.product, way != CAREFUL
        if way == PRODUCT or product in (Product.INNER, Product.ANGLE):
            slopes = formulas.run(angles.dot_slopes, x, y, items, ())
        elif product is Product.SQUARED_GAP and is_fast:
            gap = x - y
            slopes = gap * items[0], -(gap * items[0])
        else:
            split = 1 + formulas.metric.scale_count
            slopes = formulas.slopes_along(x, y, items[split:], items[1:split])
        return tuple(slopes if is_fast else (where(items[0] == 0.0, 0.0, slope) for slope in slopes))

    def _summed_again(
        self, recovered: tuple[Values, Values], is_lost: Register, row: Register, columns: Range
    ) -> tuple[Values, Values]:
        """The state of a vector of pairs, taken from the rows where the value has lost it. Such rows are whole."""
        summed, parts = State(self.formulas, self.formulas.lanes), [Variable(one) for one in sum(recovered, ())]
        summed.first_pass = replace(summed.first_pass, is_rare=True)
        with when(is_lost.any(), likely=False):
            layout = one_against_many(self.x.source[row], self.y.source.starting(columns[0]))
            summed.fill(layout, columns[1] - columns[0], self.sizes.d, True)
            for part, fresh in zip(parts, sum(summed.at(0), ()), strict=True):
                part.value = where(is_lost, fresh, part.value)
        return values(parts[: len(recovered[0])]), values(parts[len(recovered[0]) :])

    def _weigh(
        self, rows: Range, columns: Range, mirrored: Pointer, is_fast: bool, product: GuardedProduct | None
    ) -> list[Pointer]:
        """Buffers of the items of a patch's pairs. Pairs that the job lacks get a gradient of 0."""
        formulas, sizes, metric, lanes = self.formulas, self.sizes, self.formulas.metric, self.formulas.lanes
        (top, bottom), (left, right), buffers = rows, columns, []
        sums_again = reads_whole_rows(metric) and metric.product is not Product.ANGLE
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
                is_whole = (column >= start) & (column + lanes <= right)
                upstream, value, at = (
                    Variable(_load(grad + column, is_whole, mask)),
                    None,
                    place * _PITCH + column - left,
                )
                with when(sizes.entries == MIRRORED):
                    upstream.value += where(mask & (places != word(row - left)), (mirrored + at).load(), 0.0)
                state = (formulas.zero.like(1.0),) * metric.total_count, formulas.unit_scales
                if metric.recover:
                    (out + column + _PATCH_COLUMNS).prefetch()
                    value = _load(out + column, is_whole, mask)
                    state = formulas.recover(value)
                    is_lost = on_lanes(has_lost_digits)(value) & (upstream.value != 0.0)
                    if not is_fast:
                        state = self._summed_again(state, is_lost, row, (column, least(column + lanes, right)))
                    elif not has_product(metric):  # whose own check of range is stricter
                        upstream.value = where(is_lost, math.nan, upstream.value)
                items = self._items(upstream.value, summed.at(column - left) if sums_again else state, value, is_fast)
                if product and value is not None:
                    items = (product.trusted(row - self.x.rows[0], column - self.y.rows[0], items[0], value),)
                buffers = [on_stack(formulas.working_type, _PATCH_ROWS, _PITCH) for _ in items]
                store_all(buffers, at, items)
        if product:
            corner = top - self.x.rows[0], left - self.y.rows[0]
            product.add_weights(buffers[0], _PITCH, *corner, (bottom - top, right - left))
        return buffers

    def _accumulate(self, rows: Range, columns: Range, buffers: list[Pointer], way: int) -> None:
        formulas, lanes, x, y = self.formulas, self.formulas.lanes, self.x, self.y
        height = 1 if way == CAREFUL else TILE_ROWS if formulas.metric.product else TILE_ROWS // 2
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
                        slopes = self._slopes(x_part, y_part, items, way)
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

    def _patch(self, rows: Range, columns: Range, way: Register, product: GuardedProduct | None) -> None:
        checkpoint((rows[1] - rows[0]) * (columns[1] - columns[0]) * self.sizes.d)
        mirrored = on_stack(self.formulas.working_type, _PATCH_ROWS, _PITCH)
        with when(self.sizes.entries == MIRRORED):
            patch = Rows(mirrored + -(rows[0] * _PITCH + columns[0]), _PITCH * mirrored.item_bytes)
            copy_transposed(Rows(self.grad.first, self.grad.stride), patch, columns, rows, lambda j, i: j > i)
        for one in (PRODUCT, FAST, CAREFUL) if product else (FAST, CAREFUL):
            with when(way == one):
                buffers = self._weigh(rows, columns, mirrored, one != CAREFUL, product if one == PRODUCT else None)
                self._accumulate(rows, columns, buffers, one)

    def _try(self, way: Register, product: GuardedProduct | None) -> Register:
        """Returns whether it went well."""
        failed = Variable(way < 0)
        for side, count in ((self.x, self.padded_rows(way)), (self.y, self.y.count)):
            for vector in side.gradient_vectors(count):
                vector.store(self.formulas.zero)
        if product:
            with when(way == PRODUCT):
                product.start()
        for rows in blocks(*self.x.rows, _PATCH_ROWS):
            for columns in blocks(self.sizes.first_column(rows[0], self.y.rows[0]), self.y.rows[1], _PATCH_COLUMNS):
                with when(~failed.value):
                    self._patch(rows, columns, way, product)
                    if product:
                        failed.value = (way == PRODUCT) & product.has_failed()
        if product:
            with when((way == PRODUCT) & ~failed.value):
                product.finish()
        is_spoiled = Variable(self.formulas.zero != 0.0)
        for side in (self.x, self.y):
            for vector in side.gradient_vectors(side.count):
                is_spoiled.value |= ~(LaneOps.abs(vector.load()) < math.inf)
        went_well: Register = ~(failed.value | is_spoiled.value.any())
        return went_well

    def sum_slopes(
        self, first_way: Register, centre: Pointer, guard: Register
    ) -> tuple[list[RowSquares | None], Register]:
        """Fill both sides' gradients. Returns their rows' squares for a cosine, and the factor that undoes any lift."""
        formulas, way, is_done = self.formulas, Variable(first_way - 1), Variable(first_way < 0)
        product = GuardedProduct(self.x, self.y, guard) if has_product(formulas.metric) else None
        for _ in repeat_while(lambda: ~is_done.value):
            way.value += 1
            if product:  # the other ways' centre is zero
                count, rows = where(way.value == PRODUCT, self.y.count, 0), self.y.source.starting(self.y.rows[0])
                find_centre(centre, plain_readers(rows), count, self.sizes.d)
            states = [
                side.pack(count, centre if product else None)
                for side, count in ((self.x, self.padded_rows(way.value)), (self.y, self.y.count))
            ]
            is_done.value = self._try(way.value, product) | (way.value == CAREFUL)
        lift = _LIFT[formulas.working_type] if formulas.metric.product is Product.SQUARED_GAP else 1.0
        return states, where(way.value != CAREFUL, formulas.zero.like(1 / lift), 1.0)
