"""The value and state of a block of pairs, straight from the metric's definition.

Every direct kernel is this one routine on another block. x and y are blocks of pointers to rows,
which broadcast against each other. Coordinates lie along one more axis, whose lanes each keep
their own sum until the end, so that the loop holds nothing but loads and the metric's terms.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton.language as tl

from nearfar.engines.gpu import arithmetic
from nearfar.engines.gpu.coordinates import as_coordinates
from nearfar.engines.gpu.language import Block, Blocks, along, any_of, carry, jit, offset_of
from nearfar.engines.job import Job
from nearfar.metrics.definition import Params, Product

# How many terms a lane adds before it carries its sum. With the terms' own roundings and the sum
# over the lanes, that stays within the 167 roundings that the float32 tolerance allows (9,000 in
# float64). A cosine's errors count twice, once in the product and once in the norms.
_STEPS_OF_ONE_LANE = 128
_STEPS_OF_MANY_LANES = 32
_STEPS_IN_DOUBLE = 2048


class Rows(NamedTuple):
    starts: Any  # a block of pointers
    exists: Any
    strides: Any  # of the axes that hold the coordinates; none for zero vectors


@dataclass(frozen=True)
class Walk:
    """How a block moves along a row: `depth` items at a time, on its last axis, number `axis`."""

    depth: int
    axis: int
    chunk: int  # items between carries; 0 if there are too few to need one
    unroll: int = 1
    length: int = 0  # of a row that is short enough to unroll whole
    reads_ahead: bool = False  # whether a step loads for the next
    is_chained: bool = False  # whether an unrolled sum rounds as a loop would, in every kernel
    in_order: bool = False  # whether the lanes are added in one order whatever their layout, as an angle's always are


def walk(job: Job, length: int, depth: int, axis: int) -> Walk:
    steps = _STEPS_OF_MANY_LANES
    if job.working_type == "float64":
        steps = _STEPS_IN_DOUBLE
    elif depth == 1:
        steps = _STEPS_OF_ONE_LANE // (2 if job.metric.product is Product.ANGLE else 1)
    return Walk(depth, axis, steps * depth if length > steps * depth else 0)


@jit
def working_params(params: Blocks, METRIC: tl.constexpr) -> Blocks:
    DTYPE: tl.constexpr = METRIC.dtype
    return Params(tl.full((), params.p, DTYPE), tl.full((), params.shift, DTYPE), tl.full((), params.floor, DTYPE))


@jit
def repeated(value: Block, COUNT: tl.constexpr) -> Blocks:
    values: Blocks = ()
    for _ in tl.static_range(COUNT):
        values += (value,)
    return values


@jit
def joined(first: Blocks, second: Blocks) -> Blocks:
    """The interpreter has lists and tuples where the compiler has only tuples."""
    values: Blocks = ()
    for place in tl.static_range(len(first) + len(second)):
        values += (first[place] if place < len(first) else second[place - len(first)],)
    return values


@jit
def carry_each(totals: Blocks, parts: Blocks) -> Blocks:
    carried: Blocks = ()
    for place in tl.static_range(len(totals)):
        carried += (carry(totals[place], parts[place]),)
    return [both[0] for both in carried], [both[1] for both in carried]


@jit
def unit_scales(METRIC: tl.constexpr) -> Blocks:
    return repeated(tl.full((), 1.0, METRIC.dtype), METRIC.scale_count)


@jit
def load_items(rows: Blocks, k: Block, is_inside: Block, shape: Blocks, DTYPE: tl.constexpr) -> Block:
    return tl.load(rows.starts + offset_of(k, shape, rows.strides), rows.exists & is_inside, 0).to(DTYPE)


@jit
def load_coordinates(
    rows: Blocks, k: Block, is_inside: Block, shape: Blocks, METRIC: tl.constexpr, DEPTH: tl.constexpr
) -> Block:
    """Of the `DEPTH` items k or, if that is 1, the one that starts at item k."""
    if len(rows.strides) == 0:
        return tl.full((), 0.0, METRIC.dtype)
    elif METRIC.width > DEPTH:
        return load_items(rows, k, is_inside, shape, METRIC.dtype), load_items(
            rows, k + 1, is_inside, shape, METRIC.dtype
        )
    else:
        return as_coordinates(load_items(rows, k, is_inside, shape, METRIC.dtype), METRIC, -1)


@jit
def _blank(rows: Blocks, lanes: Block, METRIC: tl.constexpr, DEPTH: tl.constexpr) -> Block:
    if len(rows.strides) == 0:
        return tl.full((), 0.0, METRIC.dtype)
    elif METRIC.width > DEPTH:
        return repeated(tl.zeros(rows.starts.shape, METRIC.dtype), METRIC.width)
    else:
        return as_coordinates(tl.zeros((rows.starts + lanes).shape, METRIC.dtype), METRIC, -1)


@jit
def fold_sizes(sizes: Block, AXIS: tl.constexpr, METRIC: tl.constexpr) -> Block:
    folded = tl.min(sizes, AXIS, keep_dims=True) if METRIC.folds_smallest else tl.max(sizes, AXIS, keep_dims=True)
    has_nan = tl.max((sizes != sizes).to(tl.int32), AXIS, keep_dims=True) != 0
    return tl.where(has_nan, float("nan"), folded)


@jit
def _pairwise(lanes: Block) -> Block:
    """A sum of two is the same in any layout."""
    if lanes.shape[1] == 1:
        return lanes
    else:
        return _pairwise(tl.sum(tl.reshape(lanes, (lanes.shape[0], lanes.shape[1] // 2, 2)), 2))


@jit
def _add_span(
    totals: Blocks,
    sizes: Blocks,
    pair: Blocks,
    span: Blocks,
    scales: Blocks,
    params: Blocks,
    METRIC: tl.constexpr,
    WALK: tl.constexpr,
    TOTALS: tl.constexpr,
) -> Blocks:
    # `TOTALS` must be an argument: Triton would take (totals, ()) and ((), sizes) for one signature.
    x, y, shape = pair
    start, stop, lanes = span
    if WALK.length > 0:
        start, stop = 0, WALK.length
    STEP: tl.constexpr = WALK.depth if WALK.depth > 1 else METRIC.width
    if WALK.reads_ahead:
        x_next = load_coordinates(x, start + lanes, start < stop, shape, METRIC, 1)
        y_next = load_coordinates(y, start + lanes, start < stop, shape, METRIC, 1)
    for first in tl.range(start, stop, STEP, loop_unroll_factor=WALK.unroll):
        k = first + lanes
        is_inside = k < stop if WALK.depth > 1 else True
        if WALK.reads_ahead:
            x_values, y_values = x_next, y_next
            x_next = load_coordinates(x, k + STEP, k + STEP < stop, shape, METRIC, 1)
            y_next = load_coordinates(y, k + STEP, k + STEP < stop, shape, METRIC, 1)
        else:
            x_values = load_coordinates(x, k, is_inside, shape, METRIC, WALK.depth)
            y_values = load_coordinates(y, k, is_inside, shape, METRIC, WALK.depth)
        if WALK.depth > 1 and METRIC.width > 1:
            is_inside = first + along(STEP // METRIC.width, WALK.axis, WALK.axis + 1) * METRIC.width < stop
        if TOTALS:
            terms = METRIC.terms(x_values, y_values, scales, params)
            added: Blocks = ()
            for place in tl.static_range(len(totals)):
                added += (tl.where(is_inside, totals[place] + terms[place], totals[place]),)
            totals = added
        if len(sizes) > 0:
            found = METRIC.sizes(x_values, y_values, params)
            folded: Blocks = ()
            for place in tl.static_range(len(sizes)):
                size = tl.where(is_inside, found[place], METRIC.no_size)
                if METRIC.folds_smallest:
                    folded += (arithmetic.minimum(sizes[place], size),)
                else:
                    folded += (arithmetic.maximum(sizes[place], size),)
            sizes = folded
    return totals, sizes


@jit
def sum_lanes(lanes: Block, IN_ORDER: tl.constexpr) -> Block:
    """Over the last axis. `tl.sum` adds in an order that follows the block's layout.

    An angle's three totals can each have another layout, and equal rows need them equal to the bit.
    """
    total = tl.sum(lanes, -1, keep_dims=True)
    if IN_ORDER:
        total = tl.reshape(_pairwise(tl.reshape(lanes, (total.numel, lanes.numel // total.numel))), total.shape)
    return total


@jit
def sweep(
    pair: Blocks,
    start: Block,
    stop: Block,
    scales: Blocks,
    params: Blocks,
    METRIC: tl.constexpr,
    WALK: tl.constexpr,
    TOTALS: tl.constexpr,
    SIZES: tl.constexpr,
) -> Blocks:
    """The totals and the folded sizes of coordinates `start` to `stop`, or () for what is not asked for.

    `pair` is (x, y, the shape of the axes that hold the coordinates).
    """
    lanes = along(WALK.depth, WALK.axis, len(pair[0].starts.shape)) if WALK.depth > 1 else 0
    x_blank = _blank(pair[0], lanes, METRIC, WALK.depth)
    y_blank = _blank(pair[1], lanes, METRIC, WALK.depth)
    totals: Blocks = ()
    sizes: Blocks = ()
    if TOTALS:
        totals = [tl.zeros_like(term) for term in METRIC.terms(x_blank, y_blank, scales, params)]
    if WALK.is_chained:
        # From a zero that it can see, the compiler would add two products, and might fuse either with the sum.
        totals = [total + (params.shift - params.shift) for total in totals]
    if SIZES:
        sizes = [tl.full(size.shape, METRIC.no_size, size.dtype) for size in METRIC.sizes(x_blank, y_blank, params)]
    if TOTALS and WALK.chunk > 0:
        parts = totals
        for first in range(start, stop, WALK.chunk):
            span = (first, tl.minimum(first + WALK.chunk, stop), lanes)
            parts, sizes = _add_span(parts, sizes, pair, span, scales, params, METRIC, WALK, TOTALS)
            totals, parts = carry_each(totals, parts)
    else:
        totals, sizes = _add_span(totals, sizes, pair, (start, stop, lanes), scales, params, METRIC, WALK, TOTALS)
    if WALK.depth > 1:
        totals = [sum_lanes(total, WALK.in_order or METRIC.is_angle) for total in totals]
        sizes = [fold_sizes(size, WALK.axis, METRIC) for size in sizes]
    return totals, sizes


@jit
def needed_scales(is_suspect: Block, sizes: Blocks, params: Blocks, METRIC: tl.constexpr) -> Blocks:
    """The scales of the suspect pairs, 1 for the others, and the pairs whose totals they would change."""
    scales = [tl.where(is_suspect, scale, 1.0) for scale in METRIC.scales(sizes, params)]
    is_scaled = scales[0] != 1.0
    for place in tl.static_range(1, len(scales)):
        is_scaled |= scales[place] != 1.0
    return scales, is_scaled


@jit
def _spread(values: Blocks, like: Block) -> Blocks:
    return [tl.broadcast_to(value, like.shape) for value in values]


@jit
def evaluate(
    pair: Blocks, d: Block, is_live: Block, params: Blocks, METRIC: tl.constexpr, WALK: tl.constexpr, KEEP: tl.constexpr
) -> Blocks:
    """Each pair's value and, to be relied on only with `KEEP`, its totals and scales."""
    scales = unit_scales(METRIC)
    if METRIC.is_extreme:
        scales = METRIC.scales(sweep(pair, 0, d, scales, params, METRIC, WALK, False, True)[1], params)
        totals = sweep(pair, 0, d, scales, params, METRIC, WALK, True, False)[0] if KEEP else scales
        value = METRIC.finish(totals, scales, params)
    else:
        totals = sweep(pair, 0, d, scales, params, METRIC, WALK, True, False)[0]
        value = METRIC.finish(totals, scales, params)
        if METRIC.scale_count > 0:
            is_suspect = METRIC.suspect(totals, params) & is_live
            totals, scales = _spread(totals, value), _spread(scales, value)
            if any_of(is_suspect):
                sizes = sweep(pair, 0, d, scales, params, METRIC, WALK, False, True)[1]
                scales, is_scaled = needed_scales(is_suspect, sizes, params, METRIC)
                # Equal rows and zero rows are suspect, but need no scale.
                if any_of(is_scaled):
                    totals = _spread(sweep(pair, 0, d, scales, params, METRIC, WALK, True, False)[0], value)
                    value = METRIC.finish(totals, scales, params)
    return value, totals, scales


@jit
def store_state(state: Block, plane: Block, values: Blocks, mask: Block) -> None:
    for place in tl.static_range(len(values)):
        tl.store(state + place * plane.to(tl.int64), values[place], mask)


@jit
def load_state(state: Block, plane: Block, mask: Block, METRIC: tl.constexpr) -> Blocks:
    """The totals and scales that `store_state` wrote, with `plane` elements from one to the next."""
    totals: Blocks = ()
    scales: Blocks = ()
    for place in tl.static_range(METRIC.total_count + METRIC.scale_count):
        value = tl.load(state + place * plane.to(tl.int64), mask, 1.0)
        if place < METRIC.total_count:
            totals += (value,)
        else:
            scales += (value,)
    return totals, scales


@jit
def read_state(state: Block, place: Block, plane: Block, mask: Block, like: Block, METRIC: tl.constexpr) -> Blocks:
    """What the derivative needs: for a metric that does not read its state, anything of the right type."""
    if METRIC.reads_state:
        return load_state(state + place, plane, mask, METRIC)
    else:
        return repeated(like, METRIC.total_count), unit_scales(METRIC)
