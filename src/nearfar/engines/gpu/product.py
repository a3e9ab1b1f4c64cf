"""Euclidean, cosine and dot over all pairs, as a guarded matrix product on the tensor cores.

A float32 product is three float16 ones: high by low, low by high, high by high. Tensor cores
truncate as they add, so each step's product starts from zero, the small terms first, and joins
the total outside them. Pairs whose error bound breaks the contract are marked for `repair`.
"""

from dataclasses import dataclass, replace

import triton.language as tl

from nearfar.engines import bounds
from nearfar.engines.gpu import repair
from nearfar.engines.gpu.direct import PADDED_ROWS
from nearfar.engines.gpu.language import Block, Blocks, along, any_of, as_bits, jit
from nearfar.engines.gpu.layouts import ceil_div
from nearfar.engines.gpu.marks import WORD, count_bits, to_words
from nearfar.engines.gpu.packing import FACTOR, FINGERPRINT, IS_SPLIT, SQUARE, is_narrow, launch_packing, measure_plane
from nearfar.engines.gpu.programs import Buffer, Card, Length
from nearfar.engines.gpu.repair import HAS_DENSE_TILE, VOTES
from nearfar.engines.gpu.sums import joined, repeated, unit_scales
from nearfar.engines.gpu.tiles import Pairs, is_computed, locate, result_size, store_tile
from nearfar.metrics.definition import Params


@dataclass(frozen=True)
class Tile:
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    registers: int | None = None
    is_whole: bool = False  # whether no row has low halves
    may_be_whole: bool = False  # whether that depends on the data
    carries: bool = False  # whether the total's rounding is carried into the next step


# With short rows a tile is mostly its epilogue, which three small programs on a processor overlap
# with each other's products. Long rows are bound by reads from the L2 cache, which a large tile saves.
SHORT_TILE = Tile(128, 64, 32, 4, 3, registers=168)
LONG_TILE = Tile(128, 128, 64, 8, 3)
LONGEST_SHORT_ROW = 384
# One product takes a third of the time, so its steps are longer, to spend as little on waiting.
WHOLE_TILE = Tile(128, 128, 128, 8, 3, is_whole=True)
_WHOLE_TYPES = {"float16", "bfloat16", "int8", "uint8", "bool"}
# Two float64 sums for each pair fill the registers at this size.
DOUBLE_TILE = Tile(64, 64, 16, 4, 3, is_whole=True)
# Past this many steps, the roundings of the total would outweigh those of the tensor cores.
MOST_PLAIN_STEPS = 32
# Past this many terms, a sample of tiles is worth a launch of its own: it can spare a product that would fail.
LEAST_SAMPLED_WORK = 2**32
# The product is skipped if three in four of the sampled tiles went to the direct kernel.
_GOOD_TILE_VOTES = tl.constexpr(3)


@jit
def split_product(x_high: Block, x_low: Block, y_high: Block, y_low: Block, start: Block) -> Block:
    return tl.dot(x_high, y_high, tl.dot(x_high, y_low, tl.dot(x_low, y_high, start)))


@jit
def _negated_product(x: Block, y: Block, width: Block, TILE: tl.constexpr, IS_WHOLE: tl.constexpr) -> Block:
    """Negated, because Triton would move an addition back into the tensor cores."""
    DTYPE: tl.constexpr = tl.float64 if x.dtype.element_ty == tl.float64 else tl.float32
    total = tl.zeros((TILE.rows, TILE.columns), DTYPE)
    lost = tl.zeros((TILE.rows, TILE.columns), DTYPE)
    x += along(TILE.depth, 1, 2)
    y += along(TILE.depth, 0, 2)
    for first in range(0, width, TILE.depth):
        if IS_WHOLE:
            part = tl.dot(tl.load(x + first), tl.load(y + first), lost, out_dtype=DTYPE)
        else:
            low = first + width
            part = split_product(tl.load(x + first), tl.load(x + low), tl.load(y + first), tl.load(y + low), lost)
        lowered = total - part
        if TILE.carries:
            lost = part - (total - lowered)
        total = lowered
    return total


@jit
def product_pairs(
    x: Block,
    x_measures: Block,
    y: Block,
    y_measures: Block,
    out: Block,
    marks: Block,
    counts: Block,
    verdicts: Block,
    spacing: Block,
    is_sample: Block,
    plane: Block,
    width: Block,
    limit: Block,
    sizes: Blocks,
    METRIC: tl.constexpr,
    TILE: tl.constexpr,
    FORM: tl.constexpr,
    MOST_LISTED: tl.constexpr,
) -> None:
    """One launch takes every tile whose number `spacing` divides, as a sample, and a second takes the others."""
    program = tl.program_id(0)
    tile = program * spacing if is_sample != 0 else program + program // (spacing - 1) + 1
    is_hopeless = tl.load(verdicts + VOTES, is_sample == 0, 0) > 0
    item, top, left = locate(tile, sizes, TILE.rows, TILE.columns)
    if FORM != "full" and left + TILE.columns <= top:
        tl.store(counts + tile, 0)
        return
    if is_hopeless:
        tl.store(counts + tile, MOST_LISTED + 1)
        return
    i = top + along(TILE.rows, 0, 2)
    j = left + along(TILE.columns, 1, 2)
    x_slot = item.to(tl.int64) * (tl.cdiv(sizes.n, PADDED_ROWS) * PADDED_ROWS) + i
    y_slot = item.to(tl.int64) * (tl.cdiv(sizes.m, PADDED_ROWS) * PADDED_ROWS) + j
    x_measures += x_slot
    y_measures += y_slot
    HALVES: tl.constexpr = 1 if METRIC.dtype == tl.float64 else 2
    x += x_slot * width * HALVES
    y += y_slot * width * HALVES
    if TILE.may_be_whole:
        if any_of(tl.load(x_measures + IS_SPLIT * plane)) | any_of(tl.load(y_measures + IS_SPLIT * plane)):
            negated = _negated_product(x, y, width, TILE, False)
        else:
            negated = _negated_product(x, y, width, TILE, True)
    else:
        negated = _negated_product(x, y, width, TILE, TILE.is_whole)

    x_square = tl.load(x_measures + SQUARE * plane)
    y_square = tl.load(y_measures + SQUARE * plane)
    x_factor = tl.load(x_measures + FACTOR * plane)
    y_factor = tl.load(y_measures + FACTOR * plane)
    limit = tl.full((), limit, METRIC.dtype)
    one = tl.full((), 1.0, METRIC.dtype)
    squares = x_square + y_square
    if METRIC.is_gap:
        total = squares + negated * (2.0 * x_factor) * y_factor
        is_trusted = total > limit * squares
    else:
        total = negated * -x_factor * y_factor
        is_trusted = squares == squares
        if METRIC.is_angle:
            # Only equal rows must give exactly 1.
            x_bits, y_bits = tl.load(x_measures + FINGERPRINT * plane), tl.load(y_measures + FINGERPRINT * plane)
            is_trusted &= (total <= limit) | (as_bits(x_bits) != as_bits(y_bits))
    count = 0
    if any_of(~is_trusted):
        ACROSS: tl.constexpr = TILE.columns // WORD
        words = to_words(~is_trusted & is_computed(i, j, sizes, FORM))
        count = tl.sum(count_bits(words))
        own_marks = marks + tile.to(tl.int64) * (TILE.rows * ACROSS)
        tl.store(own_marks + along(TILE.rows, 0, 2) * ACROSS + along(ACROSS, 1, 2), words)
    tl.store(counts + tile, count)
    if is_sample != 0:
        tl.atomic_add(verdicts + VOTES, tl.where(count > MOST_LISTED, 1, -_GOOD_TILE_VOTES), sem="relaxed")
    if count > MOST_LISTED:
        tl.store(verdicts + HAS_DENSE_TILE, 1)
    else:
        totals = joined((total,), repeated(one, METRIC.total_count - 1))
        value = METRIC.finish(totals, unit_scales(METRIC), Params(2.0 * one, 0.0 * one, 0.0 * one))
        store_tile(out + item * result_size(sizes, FORM), i, j, value, left >= top + TILE.rows, sizes, FORM)


def _shared_bytes(tile: Tile) -> int:
    return (tile.rows + tile.columns) * tile.depth * (2 if tile.is_whole else 4) * tile.stages


def _fitted(tile: Tile, card: Card) -> Tile:
    """Shorter steps, where shared memory cannot hold every stage or the card's roundings would spoil a cosine."""
    error = bounds.tensor_core_error("float32", "float16", card.capability, tile.depth, MOST_PLAIN_STEPS)
    fits = _shared_bytes(tile) <= card.shared_bytes and error <= bounds.largest_cosine_error("float32")
    return tile if fits else _fitted(replace(tile, depth=tile.depth // 2), card)


def _tile(pairs: Pairs) -> Tile:
    d = pairs.sizes.d
    if pairs.job.working_type == "float64":
        return replace(DOUBLE_TILE, carries=d > 1024 * DOUBLE_TILE.depth)
    is_whole = not pairs.formula().is_gap and {pairs.x.buffer.type_name, pairs.y.buffer.type_name} <= _WHOLE_TYPES
    tile = SHORT_TILE if d <= LONGEST_SHORT_ROW else WHOLE_TILE if is_whole else LONG_TILE
    tile = _fitted(replace(tile, is_whole=is_whole), pairs.program.card)
    return replace(tile, carries=d > MOST_PLAIN_STEPS * tile.depth, may_be_whole=is_narrow(pairs) and not is_whole)


def _limit(pairs: Pairs, tile: Tile, steps: int) -> float:
    """The guard's threshold."""
    working_type, capability = pairs.job.working_type, pairs.program.card.capability
    if not pairs.formula().is_gap:
        return bounds.largest_trusted_cosine(working_type)
    dot_error = bounds.tensor_core_error(working_type, "float16", capability, tile.depth, 2 if tile.carries else steps)
    square_error = bounds.packed_square_error(working_type, pairs.sizes.d)
    return bounds.least_trusted_gap(working_type, dot_error, square_error, pairs.job.metric.degree)


def launch_product(pairs: Pairs, out: Buffer) -> None:
    program, tile = pairs.program, _tile(pairs)
    steps = ceil_div(pairs.sizes.d, tile.depth)
    width, tiles = Length(steps * tile.depth), pairs.tile_count(tile.rows, tile.columns)
    ledger = repair.ledger(program, tiles, tile.rows, tile.columns)
    x, y = launch_packing(pairs, "float16", width, ledger.verdicts)
    wave = program.card.processors * min(program.card.shared_bytes // _shared_bytes(tile), 3)
    is_sampled = pairs.work >= LEAST_SAMPLED_WORK and tiles >= 4 * wave
    # An odd spacing wanders through the rows of tiles.
    spacing = ceil_div(tiles, wave) | 1 if is_sampled else 1
    sampled = ceil_div(tiles, spacing)
    for count, is_sample in ((sampled, 1), (tiles - sampled, 0)):
        program.launch(
            product_pairs,
            count,
            (*x, *y, out, ledger.marks, ledger.counts, ledger.verdicts),
            *(spacing, is_sample, measure_plane(pairs), width, _limit(pairs, tile, steps), pairs.sizes),
            *(pairs.formula(is_quick=True), tile, pairs.form, ledger.most_listed),
            warps=tile.warps,
            stages=tile.stages,
            registers=tile.registers,
        )
    # The packed rows have served, and their memory is large enough for the panels.
    panels = replace(x.rows, type_name=pairs.job.working_type), replace(y.rows, type_name=pairs.job.working_type)
    repair.launch_repair(pairs, ledger, panels, out)
