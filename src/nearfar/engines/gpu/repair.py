"""Recomputes by the metric's definition the pairs that the product marked.

Where a tile of the product has few, one program lists them and works through the list, each pair
with loads of its own. A *dense* tile, which has many, is redone on the direct kernel, for which
the inputs are transposed only if there is such a tile. On ordinary data every program leaves at once.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton.language as tl

from nearfar.engines.gpu import direct
from nearfar.engines.gpu.direct import direct_tile
from nearfar.engines.gpu.language import Block, Blocks, along, any_of, jit
from nearfar.engines.gpu.layouts import covering
from nearfar.engines.gpu.marks import WORD, count_bits, lowest_bit, without_lowest_bit
from nearfar.engines.gpu.programs import Buffer, Program, item_bytes
from nearfar.engines.gpu.sums import Rows, evaluate, walk, working_params
from nearfar.engines.gpu.tiles import Pairs, item_start, locate, result_size, store_pairs

# A listed pair costs about this many pairs of a direct tile.
LISTED_COST = 24
# Of one input, in a step through the list. More would cost the occupancy that hides its scattered loads.
LIST_TILE_BYTES = 8192
MOST_LIST_DEPTH = 128
# Programs for each processor that take turns at the dense tiles.
DENSE_WAVE = 24
# The product's two verdicts.
HAS_DENSE_TILE = tl.constexpr(0)
VOTES = tl.constexpr(1)


class Ledger(NamedTuple):
    """What the product leaves for each of its tiles."""

    marks: Buffer
    counts: Buffer
    verdicts: Buffer
    tiles: int
    rows: int
    columns: int
    most_listed: int


@dataclass(frozen=True)
class _Tile:
    rows: int
    columns: int
    most_listed: int


@jit
def _list_marks(marks: Block, listed: Block, WORDS: tl.constexpr) -> None:
    """Writes the place of each marked pair in its tile, row by row."""
    word = tl.arange(0, WORDS)
    bits = tl.load(marks + word)
    counts = count_bits(bits)
    slot = tl.cumsum(counts) - counts
    while any_of(bits != 0):
        tl.store(listed + slot, word * WORD + lowest_bit(bits), bits != 0)
        bits = without_lowest_bit(bits)
        slot += 1
    tl.debug_barrier()


@jit
def repair_listed(
    x: Block,
    y: Block,
    out: Block,
    marks: Block,
    counts: Block,
    listed: Block,
    x_strides: Blocks,
    y_strides: Blocks,
    sizes: Blocks,
    params: Blocks,
    METRIC: tl.constexpr,
    TILE: tl.constexpr,
    WALK: tl.constexpr,
    AT_ONCE: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    tile = tl.program_id(0)
    count = tl.load(counts + tile)
    if (count == 0) | (count > TILE.most_listed):
        return
    item, top, left = locate(tile, sizes, TILE.rows, TILE.columns)
    params = working_params(params, METRIC)
    WORDS: tl.constexpr = TILE.rows * TILE.columns // WORD
    listed += tile.to(tl.int64) * TILE.most_listed
    _list_marks(marks + tile.to(tl.int64) * WORDS, listed, WORDS)
    x, y = item_start(x, x_strides, item, sizes), item_start(y, y_strides, item, sizes)
    for first in range(0, count, AT_ONCE):
        slot = first + along(AT_ONCE, 0, 2)
        exists = slot < count
        place = tl.load(listed + slot, exists, 0).to(tl.int32)
        i = top + place // TILE.columns
        j = left + place % TILE.columns
        x_rows = Rows(x + i.to(tl.int64) * x_strides.row, exists, (x_strides.column,))
        y_rows = Rows(y + j.to(tl.int64) * y_strides.row, exists, (y_strides.column,))
        value = evaluate((x_rows, y_rows, (sizes.d,)), sizes.d, exists, params, METRIC, WALK, False)[0]
        store_pairs(out + item * result_size(sizes, FORM), i, j, value, exists, sizes, FORM)


@jit
def repair_dense(
    x_panels: Block,
    y_panels: Block,
    out: Block,
    counts: Block,
    verdicts: Block,
    tiles: Block,
    sizes: Blocks,
    params: Blocks,
    METRIC: tl.constexpr,
    TILE: tl.constexpr,
    PART: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    ACROSS: tl.constexpr = TILE.columns // PART.columns
    PARTS: tl.constexpr = TILE.rows // PART.rows * ACROSS
    params = working_params(params, METRIC)
    for task in range(tl.program_id(0), tiles * PARTS * tl.load(verdicts + HAS_DENSE_TILE), tl.num_programs(0)):
        if tl.load(counts + task // PARTS) > TILE.most_listed:
            item, top, left = locate(task // PARTS, sizes, TILE.rows, TILE.columns)
            corner = (item, top + task % PARTS // ACROSS * PART.rows, left + task % ACROSS * PART.columns)
            direct_tile((x_panels, 0, y_panels, 0), out, None, corner, sizes, params, METRIC, PART, FORM)


def ledger(program: Program, tiles: int, rows: int, columns: int) -> Ledger:
    marks = program.scratch(tiles * rows * columns // WORD.value, "int32")
    counts, verdicts = program.scratch(tiles, "int32"), program.scratch(2, "int32")
    return Ledger(marks, counts, verdicts, tiles, rows, columns, rows * columns // LISTED_COST)


def launch_repair(pairs: Pairs, ledger: Ledger, panels: tuple[Buffer, Buffer], out: Buffer) -> None:
    program, job, d = pairs.program, pairs.job, pairs.sizes.d
    tile = _Tile(ledger.rows, ledger.columns, ledger.most_listed)
    depth = covering(d, MOST_LIST_DEPTH, least=32)
    at_once = LIST_TILE_BYTES // item_bytes(job.working_type) // depth
    listed = program.scratch(ledger.tiles * ledger.most_listed, "int16")
    program.launch(
        repair_listed,
        ledger.tiles,
        (pairs.x.buffer, pairs.y.buffer, out, ledger.marks, ledger.counts, listed),
        *(pairs.x.strides, pairs.y.strides, pairs.sizes, job.params),
        *(pairs.formula(), tile, walk(job, d, depth, 1), at_once, pairs.form),
    )
    direct.launch_panels(pairs, panels, ledger.verdicts)
    part = direct.wide_tile(pairs, reads_panels=True)
    parts = ledger.tiles * ledger.rows * ledger.columns // (part.rows * part.columns)
    program.launch(
        repair_dense,
        min(parts, DENSE_WAVE * program.card.processors),
        (*panels, out, ledger.counts, ledger.verdicts),
        *(ledger.tiles, pairs.sizes, job.params, pairs.formula(), tile, part, pairs.form),
        warps=part.warps,
        registers=part.registers,
    )
