"""Any metric's gradient over all pairs, from differences that are recomputed.

A thread keeps a few own rows' coordinates and their gradient in registers, and passes over the
other rows in a fixed order, so nothing needs an atomic. Blocks are (threads, rows, coordinate
groups, coordinates), laid out as in `direct`. Where own rows are too few
to fill the card, the others are shared out among a tile's threads and then among programs.
"""

from dataclasses import dataclass, replace

import triton.language as tl

from nearfar.engines.gpu.coordinates import item_slopes
from nearfar.engines.gpu.direct import REGISTERS, THREADS
from nearfar.engines.gpu.language import (
    LAST_REGISTER_AXIS,
    Block,
    Blocks,
    along,
    any_of,
    carry,
    jit,
    registers,
    sum_of_teams,
    threads,
)
from nearfar.engines.gpu.layouts import ceil_div, covering
from nearfar.engines.gpu.marks import WORD, lowest_bit, without_lowest_bit
from nearfar.engines.gpu.programs import VECTOR_BYTES, Buffer, item_bytes
from nearfar.engines.gpu.sides import Side, is_entry, load_upstream, result_index
from nearfar.engines.gpu.sums import repeated, unit_scales, working_params
from nearfar.engines.gpu.tiles import item_start, result_size
from nearfar.engines.gpu.unit_rows import NUMBERS, to_unit
from nearfar.metrics.definition import Params

# Rows and coordinates of a thread. A pair's weights are worked out by each thread that holds part
# of it, so a metric whose weights are costly gives a thread more coordinates.
PLAIN_SHARE = (4, 8)
WEIGHTED_SHARE = (2, 16)
COSTLY_SHARE = (1, 16)
# A tile's threads share its upstream gradients over this many coordinates.
MOST_DEPTH = 128
# Two steps in a turn let the rows that were loaded ahead change places without copies.
UNROLL = 2
# Threads that take adjacent other rows, so that together they read a whole sector of the upstream gradient.
TEAM = 8
# Warps for each processor that fill the card, twice over.
WAVE = 32
# With fewer steps, a thread would spend more on its own rows than on the others.
LEAST_STEPS = 32
# Terms between carries: within the 1,677 roundings that a float32 gradient may be off.
MOST_STEPS = 1024
# A product's split holds at most this many words of marks for each row.
MOST_WORDS = tl.constexpr(128)


@dataclass(frozen=True)
class Tile:
    thread_rows: int
    thread_depth: int
    vector: int
    down: int  # threads along the own rows
    deep: int  # threads along the coordinates
    team: int = 1  # threads along the other rows
    unroll: int = 1
    chunk: int = 0  # other rows between carries; 0 if there are too few to need one

    @property
    def rows(self) -> int:
        return self.thread_rows * self.down

    @property
    def depth(self) -> int:
        return self.thread_depth * self.deep


# A warp for each own row, which spreads over the other rows.
TINY_TILE = Tile(thread_rows=1, thread_depth=8, vector=1, down=4, deep=1, team=32)


@jit
def _load_pairs(j: Block, is_live: Block, source: Blocks, METRIC: tl.constexpr, FORM: tl.constexpr) -> Blocks:
    """For each thread's rows against its other row j: that row, the upstream gradient, and what was saved."""
    i, k, others, strides, other_norms, grad, grad_strides, saved, plane, sizes = source
    mask = is_entry(i, j, sizes, FORM) & is_live
    exists = (j < sizes.m) & is_live
    other = tl.load(others + j.to(tl.int64) * strides.row, exists & (k < sizes.d), 0).to(METRIC.dtype)
    if METRIC.is_angle:
        other = to_unit(other, other_norms, j, exists)
    loaded: Blocks = (other, load_upstream(grad, grad_strides, i, j, mask, sizes, FORM))
    if METRIC.reads_state and not METRIC.is_angle:
        saved += result_index(i, j, sizes, FORM)
        for place in tl.static_range(1 if METRIC.can_recover else METRIC.total_count + METRIC.scale_count):
            loaded += (tl.load(saved + place * plane, mask, 1.0),)
    return loaded


@jit
def _add_slopes(
    total: Block, own: Block, loaded: Blocks, params: Blocks, METRIC: tl.constexpr, FORM: tl.constexpr
) -> Block:
    other, upstream = loaded[0], loaded[1]
    one = tl.full((), 1.0, METRIC.dtype)
    if METRIC.is_angle:
        # A product of 0 leaves out the radial part, which `carry_back` removes once for the row.
        totals, scales = (0.0 * one, one, one), unit_scales(METRIC)
    elif not METRIC.reads_state:
        totals, scales = repeated(one, METRIC.total_count), unit_scales(METRIC)
    elif METRIC.can_recover:
        totals, scales = METRIC.recover(loaded[2], params)
    else:
        totals, scales = loaded[2 : 2 + METRIC.total_count], loaded[2 + METRIC.total_count :]
    weights = METRIC.weights(upstream, totals, scales, params)
    if FORM == "transposed":
        slope = item_slopes(other, own, weights, scales, params, METRIC, LAST_REGISTER_AXIS)[1]
    else:
        slope = item_slopes(own, other, weights, scales, params, METRIC, LAST_REGISTER_AXIS)[0]
    return tl.where(upstream != 0.0, total + slope, total)


@jit
def _add_span(
    total: Block,
    own: Block,
    span: Blocks,
    source: Blocks,
    params: Blocks,
    METRIC: tl.constexpr,
    TILE: tl.constexpr,
    FORM: tl.constexpr,
) -> Block:
    """Each step loads for the next, as the compiler would wait for the upstream gradient before anything else."""
    start, stop, member = span
    ahead = _load_pairs(start + member, True, source, METRIC, FORM)
    for first in tl.range(start, stop, TILE.team, loop_unroll_factor=TILE.unroll):
        loaded = ahead
        ahead = _load_pairs(first + TILE.team + member, True, source, METRIC, FORM)
        total = _add_slopes(total, own, loaded, params, METRIC, FORM)
    return total


@jit
def direct_slopes(
    x: Block,
    y: Block,
    x_norms: Block,
    y_norms: Block,
    grad: Block,
    saved: Block,
    marks: Block,
    partials: Block,
    x_strides: Blocks,
    y_strides: Blocks,
    grad_strides: Blocks,
    items: Block,
    length: Block,
    sizes: Blocks,
    params: Blocks,
    METRIC: tl.constexpr,
    TILE: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    """Each split of `length` other rows gets its own partial gradient.

    With `marks`, only the marked pairs count, and they are added to what the product left there.
    """
    depth_tiles = tl.cdiv(sizes.d, TILE.depth).to(tl.int32)
    row_tiles = tl.cdiv(sizes.n, TILE.rows).to(tl.int32)
    tile = tl.program_id(0) // depth_tiles
    top = (tile % row_tiles).to(sizes.n.dtype) * TILE.rows
    item = tile // row_tiles % items
    split = tile // row_tiles // items
    start = split.to(sizes.m.dtype) * length
    stop = tl.minimum(start + length, sizes.m)
    if marks is not None:
        words = tl.cdiv(sizes.m, WORD)
        marks += item.to(tl.int64) * sizes.n * words
        row, word = top + along(TILE.rows, 0, 2), start // WORD + along(MOST_WORDS, 1, 2)
        if not any_of(tl.load(marks + row.to(tl.int64) * words + word, (row < sizes.n) & (word * WORD < stop), 0) != 0):
            return

    LEADERS: tl.constexpr = TILE.down * TILE.deep
    front = (tl.program_id(0) % depth_tiles).to(sizes.d.dtype) * TILE.depth
    thread = threads(LEADERS * TILE.team, 4)
    i, k = _rows_and_coordinates(top, front, thread // TILE.team, TILE)
    x = item_start(x, x_strides, item, sizes) + i.to(tl.int64) * x_strides.row + k.to(tl.int64) * x_strides.column
    own = tl.load(x, (i < sizes.n) & (k < sizes.d), 0).to(METRIC.dtype)
    params = working_params(params, METRIC)
    if METRIC.is_angle:
        own = to_unit(own, x_norms, item.to(tl.int64) * sizes.n + i, i < sizes.n)
        y_norms += item.to(tl.int64) * sizes.m * NUMBERS
        params = Params(params.p, params.shift, tl.full((), 0.0, METRIC.dtype))
    if saved is not None:
        saved += item * result_size(sizes, FORM)
    others = item_start(y, y_strides, item, sizes) + k.to(tl.int64) * y_strides.column
    grad = item_start(grad, grad_strides, item, sizes)
    plane = items * result_size(sizes, FORM)
    source = (i, k, others, y_strides, y_norms, grad, grad_strides, saved, plane, sizes)

    total = tl.zeros(own.shape, METRIC.dtype)
    if marks is not None:
        for first in range(start, stop, WORD):
            bits = tl.load(marks + i.to(tl.int64) * words + first // WORD, i < sizes.n, 0)
            part = tl.zeros(own.shape, METRIC.dtype)
            while any_of(bits != 0):
                loaded = _load_pairs(first + lowest_bit(bits), bits != 0, source, METRIC, FORM)
                part = _add_slopes(part, own, loaded, params, METRIC, FORM)
                bits = without_lowest_bit(bits)
            total += part
    else:
        member = thread % TILE.team if TILE.team > 1 else 0
        if TILE.chunk > 0:
            part = total
            for first in range(start, stop, TILE.chunk):
                span = (first, tl.minimum(first + TILE.chunk, stop), member)
                total, part = carry(total, _add_span(part, own, span, source, params, METRIC, TILE, FORM))
        else:
            total = _add_span(total, own, (start, stop, member), source, params, METRIC, TILE, FORM)
    if TILE.team > 1:
        total = sum_of_teams(total, TILE.team)
        i, k = _rows_and_coordinates(top, front, threads(LEADERS, 4), TILE)
    partials += ((split.to(tl.int64) * items + item) * sizes.n + i) * sizes.d + k
    if marks is not None:
        total += tl.load(partials, (i < sizes.n) & (k < sizes.d), 0.0)
    tl.store(partials, total, (i < sizes.n) & (k < sizes.d))


@jit
def _rows_and_coordinates(top: Block, front: Block, thread: Block, TILE: tl.constexpr) -> Blocks:
    i = top + registers(TILE.thread_rows, 0, 4) * TILE.down + thread // TILE.deep
    group = registers(TILE.thread_depth // TILE.vector, 1, 4) * TILE.deep + thread % TILE.deep
    return i, front + group * TILE.vector + registers(TILE.vector, 2, 4)


def _vector(side: Side) -> int:
    """How many adjacent items a thread takes: those of one coordinate, unless a single load can bring more."""
    job, (buffer, strides) = side.pairs.job, side.pairs.y
    is_whole = all(step % 4 == 0 for step in (*strides.batch, strides.row, side.pairs.sizes.d))
    is_wide = buffer.is_aligned and is_whole and strides.column == 1
    return VECTOR_BYTES // item_bytes(job.working_type) if is_wide else job.metric.width


def plan_direct(side: Side) -> tuple[Tile, int]:
    """The tile, and how many other rows make a split."""
    pairs, (_, n, m, d) = side.pairs, side.pairs.sizes
    if pairs.program.is_tiny:
        return replace(TINY_TILE, vector=pairs.job.metric.width), max(m, 1)
    metric = pairs.formula()
    is_plain = metric.is_angle or not metric.reads_state
    rows, full_depth = COSTLY_SHARE if metric.is_costly else PLAIN_SHARE if is_plain else WEIGHTED_SHARE
    full_depth = full_depth * 4 // item_bytes(pairs.job.working_type)
    depth = covering(d, full_depth, least=4)
    rows *= 2 if depth < full_depth else 1
    deep = covering(ceil_div(d, depth), MOST_DEPTH // depth)
    wave = WAVE * 32 * pairs.program.card.processors
    holders = pairs.items * ceil_div(n, rows) * ceil_div(d, depth)
    is_small = holders * ceil_div(m, LEAST_STEPS) < wave
    team = covering(m, min(TEAM, THREADS // deep)) if deep == 1 or is_small else 1
    rows = 1 if is_small else rows
    tile = Tile(rows, depth, _vector(side), THREADS // deep // team, deep, team, 1 if metric.is_costly else UNROLL)
    # Rounded down, because a few programs beyond a whole wave would have the card to themselves.
    splits = wave // (pairs.items * ceil_div(n, tile.rows) * ceil_div(d, tile.depth) * THREADS)
    splits = max(1, min(splits, m // (team * LEAST_STEPS * (2 if is_small else 1))))
    length = max(1, ceil_div(m, splits * team * UNROLL)) * team * UNROLL
    return replace(tile, chunk=MOST_STEPS * team if length > MOST_STEPS * team else 0), length


def marked_tile(side: Side) -> Tile:
    """One warp, in which each row follows its own marks."""
    depth = WEIGHTED_SHARE[1] * 4 // item_bytes(side.pairs.job.working_type)
    deep = covering(ceil_div(side.pairs.sizes.d, depth), MOST_DEPTH // depth, least=2)
    return Tile(1, depth, _vector(side), 32 // deep, deep)


def launch_slopes(side: Side, tile: Tile, length: int, partials: Buffer, marks: Buffer | None = None) -> None:
    pairs, (_, n, m, d) = side.pairs, side.pairs.sizes
    # The compiler must not spread a thread's upstream gradients over a vector, so it is told nothing of them.
    batch, row, column = side.grad.strides
    grad_strides = side.grad.strides._replace(batch=tuple(map(int, batch)), row=int(row), column=int(column))
    pairs.program.launch(
        direct_slopes,
        max(ceil_div(m, length), 1) * pairs.items * ceil_div(n, tile.rows) * ceil_div(d, tile.depth),
        (pairs.x.buffer, pairs.y.buffer, *side.norms, side.grad.buffer, side.saved, marks, partials),
        *(pairs.x.strides, pairs.y.strides, grad_strides, pairs.items, length),
        *(pairs.sizes._replace(n=int(n), m=int(m)), pairs.job.params, pairs.formula(), tile, side.form),
        warps=tile.down * tile.deep * tile.team // 32,
        registers=REGISTERS,
    )
