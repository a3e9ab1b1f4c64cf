"""The gradient of Euclidean, cosine and dot over all pairs, as a guarded matrix product.

A row's gradient is the sum of w * (x - y), or of w * y, over the other rows. The weights w are
made from the upstream gradient as a tile passes, and never stored. They can be of any size, so
both factors are split into bfloat16 halves, which have the range of float32. A pair that is too
close for x * sum(w) - sum(w * y) is left out and marked, and `direct_backward` adds it.
"""

from dataclasses import replace

import triton.language as tl

from nearfar.engines import bounds
from nearfar.engines.gpu import arithmetic
from nearfar.engines.gpu.direct import PADDED_ROWS
from nearfar.engines.gpu.direct_backward import MOST_WORDS, launch_slopes, marked_tile
from nearfar.engines.gpu.language import Block, Blocks, along, jit
from nearfar.engines.gpu.layouts import ceil_div, covering, rounded_up
from nearfar.engines.gpu.marks import WORD, to_words
from nearfar.engines.gpu.packing import Packed
from nearfar.engines.gpu.product import Tile, split_product
from nearfar.engines.gpu.programs import Buffer, Length, Stride
from nearfar.engines.gpu.sides import Side, is_entry, load_upstream, result_index
from nearfar.engines.gpu.sums import joined, repeated, unit_scales
from nearfar.engines.gpu.tiles import Pairs, item_start, result_size
from nearfar.metrics.definition import Params

# Own rows by coordinates, stepping through `depth` other rows. A tile makes its own weights, so it is
# as wide as registers allow, and short steps leave room for two programs on a processor.
SINGLE_TILE = Tile(64, 128, 32, 4, 3)
DOUBLE_TILE = Tile(32, 128, 32, 8, 1)
# Programs for each processor that fill the card, twice over.
WAVE = 4
# A shorter split would spend more on its partial gradient than on its product.
LEAST_SPLIT = 256
# Most of a sharp softmax is too small for the product. These take the least normal number to the least that it trusts.
SHARE_LIFT = {"float32": 2.0**56, "float64": 2.0**322}


@jit
def _guarded_weights(
    upstream: Block,
    value: Block,
    x_square: Block,
    y_square: Block,
    limit: Block,
    METRIC: tl.constexpr,
    LIFT: tl.constexpr,
) -> Blocks:
    """Each pair's weight, 0 where the product must leave the pair out, and the pairs that are then still to add."""
    one = tl.full((), 1.0, METRIC.dtype)
    zero = 0.0 * one
    params = Params(2.0 * one, zero, zero)
    totals, scales = joined((zero,), repeated(one, METRIC.total_count - 1)), unit_scales(METRIC)
    if METRIC.is_gap:
        # Between rows of ordinary size, a distance that is trusted needs no scale.
        totals = (value * value if METRIC.degree == 1 else value,)
        is_trusted = (totals[0] >= limit * x_square) & (totals[0] >= limit * y_square)
        weight = METRIC.slopes(one, zero, METRIC.weights(upstream, totals, scales, params), scales, params)[0]
        adds_nothing = (upstream == 0.0) | ((weight == 0.0) & (value == 0.0))
    else:
        is_trusted = (x_square == x_square) & (y_square == y_square)
        weight = METRIC.slopes(zero, one, METRIC.weights(upstream, totals, scales, params), scales, params)[0]
        adds_nothing = upstream == 0.0
    if LIFT != 1:
        weight *= LIFT
    # With rows of ordinary size, these keep both halves of every product in range.
    least = arithmetic.constant(weight, 2.0**-70, 2.0**-700)
    is_trusted &= (tl.abs(weight) > least) & (tl.abs(weight) < arithmetic.constant(weight, 2.0**70, 2.0**700))
    return tl.where(is_trusted, weight, 0.0), ~(is_trusted | adds_nothing)


@jit
def product_slopes(
    x: Block,
    x_squares: Block,
    y: Block,
    y_squares: Block,
    grad: Block,
    values: Block,
    marks: Block,
    partials: Block,
    grad_strides: Blocks,
    items: Block,
    length: Block,
    width: Block,
    limit: Block,
    sizes: Blocks,
    METRIC: tl.constexpr,
    TILE: tl.constexpr,
    FORM: tl.constexpr,
    LIFT: tl.constexpr,
) -> None:
    HALVES: tl.constexpr = 1 if METRIC.dtype == tl.float64 else 2
    depth_tiles = width // TILE.columns
    row_tiles = tl.cdiv(sizes.n, TILE.rows).to(tl.int32)
    tile = tl.program_id(0) // depth_tiles
    front = tl.program_id(0) % depth_tiles * TILE.columns
    i = (tile % row_tiles).to(sizes.n.dtype) * TILE.rows + along(TILE.rows, 0, 2)
    k = front + along(TILE.columns, 1, 2)
    item = tile // row_tiles % items
    split = tile // row_tiles // items
    start = split.to(sizes.m.dtype) * length
    x_slot = item.to(tl.int64) * (tl.cdiv(sizes.n, PADDED_ROWS) * PADDED_ROWS) + i
    y_first = item.to(tl.int64) * (tl.cdiv(sizes.m, PADDED_ROWS) * PADDED_ROWS)
    x_square = tl.load(x_squares + x_slot)
    grad = item_start(grad, grad_strides, item, sizes)
    words = tl.cdiv(sizes.m, WORD)
    marks += (item.to(tl.int64) * sizes.n + i) * words
    limit = tl.full((), limit, METRIC.dtype)

    negated = tl.zeros((TILE.rows, TILE.columns), METRIC.dtype)
    weight_sums = tl.zeros((TILE.rows, TILE.depth), METRIC.dtype)
    for first in range(start, tl.minimum(start + length, sizes.m), TILE.depth):
        j = tl.multiple_of(first, TILE.depth) + along(TILE.depth, 1, 2)
        mask = is_entry(i, j, sizes, FORM)
        upstream = load_upstream(grad, grad_strides, i, j, mask, sizes, FORM)
        value = upstream
        if METRIC.is_gap:
            value = tl.load(values + item * result_size(sizes, FORM) + result_index(i, j, sizes, FORM), mask, 0.0)
        weight, is_left = _guarded_weights(
            upstream, value, x_square, tl.load(y_squares + y_first + j), limit, METRIC, LIFT
        )
        word = first // WORD + along(TILE.depth // WORD, 1, 2)
        tl.store(marks + word, to_words(is_left), (i < sizes.n) & (word < words) & (front == 0))
        weight_sums += weight
        others = y + (y_first + first + along(TILE.depth, 0, 2)) * width * HALVES + k
        if HALVES == 1:
            negated -= tl.dot(weight, tl.load(others), out_dtype=tl.float64)
        else:
            high = weight.to(tl.bfloat16)
            low = (weight - high.to(tl.float32)).to(tl.bfloat16)
            negated -= split_product(high, low, tl.load(others), tl.load(others + width), tl.zeros_like(negated))

    if METRIC.is_gap:
        x += x_slot * width * HALVES + k
        own = tl.load(x).to(METRIC.dtype)
        if HALVES == 2:
            own += tl.load(x + width).to(tl.float32)
        gradient = own * tl.sum(weight_sums, 1, keep_dims=True) + negated
    else:
        gradient = 0.0 - negated
    if LIFT != 1:
        gradient *= 1 / LIFT
    partials += ((split.to(tl.int64) * items + item) * sizes.n + i) * sizes.d + k
    tl.store(partials, gradient, (i < sizes.n) & (k < sizes.d))


def backward_tile(pairs: Pairs) -> Tile:
    tile = DOUBLE_TILE if pairs.job.working_type == "float64" else SINGLE_TILE
    return replace(tile, columns=covering(pairs.sizes.d, tile.columns, least=32))


def packed_width(pairs: Pairs) -> Length:
    return Length(rounded_up(pairs.sizes.d, backward_tile(pairs).columns))


def split_length(pairs: Pairs) -> int:
    """How many other rows make a split."""
    tile, (_, n, m, d) = backward_tile(pairs), pairs.sizes
    tiles = pairs.items * ceil_div(n, tile.rows) * ceil_div(d, tile.columns)
    wanted = min(WAVE * pairs.program.card.processors // tiles, m // LEAST_SPLIT)
    splits = max(wanted, ceil_div(m, MOST_WORDS.value * WORD.value))
    return rounded_up(ceil_div(m, splits), tile.depth)


def launch_product_slopes(side: Side, packed: tuple[Packed, Packed], length: int, partials: Buffer) -> None:
    pairs, (_, n, m, d) = side.pairs, side.pairs.sizes
    program, job, tile = pairs.program, pairs.job, backward_tile(pairs)
    marks = program.scratch(pairs.items * n * ceil_div(m, WORD.value), "int32")
    steps = length // tile.depth
    dot_error = bounds.tensor_core_error(job.working_type, "bfloat16", program.card.capability, tile.depth, steps)
    limit = bounds.least_trusted_gradient_gap(job.working_type, dot_error, steps + tile.depth)
    strides = side.grad.strides
    program.launch(
        product_slopes,
        ceil_div(m, length) * pairs.items * ceil_div(n, tile.rows) * ceil_div(d, tile.columns),
        (*packed[0], *packed[1], side.grad.buffer, side.saved, marks, partials),
        strides._replace(row=Stride(strides.row), column=Stride(strides.column)),
        *(pairs.items, Length(length), packed_width(pairs), limit, pairs.sizes),
        *(pairs.formula(is_quick=True), tile, side.form, SHARE_LIFT[job.working_type] if side.of_shares else 1),
        warps=tile.warps,
        stages=tile.stages,
    )
    launch_slopes(side, marked_tile(side), length, partials, marks)
