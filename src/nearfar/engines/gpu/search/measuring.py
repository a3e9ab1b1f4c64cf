"""The ranking formula: the one way in which a search finds the values that it compares and returns.

A program serves one query. It measures a tile of rows at a time, with lanes along the coordinates
whose number and order of summation depend only on d.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import triton.language as tl

from nearfar.engines.gpu.direct import PADDED_ROWS
from nearfar.engines.gpu.language import Block, Blocks, jit
from nearfar.engines.gpu.layouts import covering
from nearfar.engines.gpu.programs import item_bytes
from nearfar.engines.gpu.search import keys
from nearfar.engines.gpu.search.keys import Order
from nearfar.engines.gpu.search.tasks import Corpus, Task, length_of
from nearfar.engines.gpu.sums import Rows, Walk, evaluate, walk
from nearfar.engines.gpu.tiles import item_start

# Up to this length a thread takes whole rows. Beyond it, the lanes of a row read one cache line.
SHORT_ROW = 8
LANES = 32
# Rows that a warp measures at once in float32, and steps along them in flight.
SHORT_ROWS = 128
LONG_ROWS = 16
UNROLL = 2
# Sixteen warps fit a processor. Short rows need fewer registers, and more warps to hide their many short waits.
REGISTERS = 128
SHORT_REGISTERS = 64
# A row costs about six times what it does in the direct screen. Measuring at most one in this many before
# calling for that screen therefore adds at most a fifth to its time.
ROWS_PER_TRY = tl.constexpr(32)


@dataclass(frozen=True)
class Tile:
    order: Order
    excludes_self: bool
    gathers: bool
    walk: Walk
    rows: int
    bounds: int  # that a program reads at once
    threads: int


class Source(NamedTuple):
    """A query and its corpus."""

    query: Any
    own: Any  # the query's index in its batch item
    place: Any  # and in the whole batch
    rows: Any
    strides: Any
    labels: Any  # one pointer, or none
    length: Any  # rows that are not padding; 0 for a padded query
    sizes: Any


@jit
def find_source(inputs: Blocks, slot: Block, chunk: Blocks, sizes: Blocks, TILE: tl.constexpr) -> Blocks:
    """For the chunk's query number `slot`."""
    x, x_strides, x_lengths, y, y_strides, y_lengths, labels = inputs
    item = chunk.first_item + slot // chunk.rows
    i = chunk.skipped.to(sizes.n.dtype) * PADDED_ROWS + slot % chunk.rows
    place = item.to(tl.int64) * sizes.n + i
    length = tl.where(i < length_of(x_lengths, item, sizes.n), length_of(y_lengths, item, sizes.m), 0)
    x = item_start(x, x_strides, item, sizes) + i.to(tl.int64) * x_strides.row
    # Triton would pass a single row through shared memory at every step, unless it is narrower than the program.
    COPIES: tl.constexpr = 1 if TILE.walk.depth < TILE.threads else TILE.rows
    query = Rows(x + tl.zeros((COPIES, 1), tl.int32), True, (x_strides.column,))
    own_labels: Blocks = () if labels is None else (labels + item.to(tl.int64) * sizes.m,)
    return Source(query, i, place, item_start(y, y_strides, item, sizes), y_strides, own_labels, length, sizes)


@jit
def labelled(source: Blocks, row: Block, is_live: Block, TILE: tl.constexpr) -> Blocks:
    """The indices of these rows of a corpus that may have been reordered, and which of them can be neighbours."""
    label = row if len(source.labels) == 0 else tl.load(source.labels[0] + row, is_live, 0).to(row.dtype)
    is_live &= label < source.length
    if TILE.excludes_self:
        is_live &= label != source.own
    return label, is_live


@jit
def measure(
    source: Blocks, row: Block, label: Block, is_live: Block, params: Blocks, METRIC: tl.constexpr, TILE: tl.constexpr
) -> Block:
    """The keys of a tile of rows."""
    starts = source.rows + (label if TILE.gathers else row)[:, None].to(tl.int64) * source.strides.row
    pair = (source.query, Rows(starts, is_live[:, None], (source.strides.column,)), (source.sizes.d,))
    value = evaluate(pair, source.sizes.d, is_live[:, None], params, METRIC, TILE.walk, False)[0]
    return keys.to_key(tl.reshape(value, (TILE.rows,)), TILE.order)


@jit
def group_count(source: Blocks, shift: Block) -> Block:
    """Of the groups that may hold a neighbour. In a reordered corpus, padding can lie anywhere."""
    reach = source.length if len(source.labels) == 0 else tl.where(source.length > 0, source.sizes.m, 0)
    return ((reach + (1 << shift) - 1) >> shift).to(tl.int32)


@jit
def load_bounds(bounds: Block, group: Block, count: Block) -> Block:
    """A query's bounds are padded to whole vectors, so the load needs no finer mask."""
    bound = tl.load(bounds + group, group < tl.cdiv(count, 4) * 4, 0)
    return tl.where(group < count, bound, keys.highest(bound))


def ranking_walk(task: Task) -> Walk:
    d = task.pairs.sizes.d
    return replace(walk(task.pairs.job, d, 1 if d <= SHORT_ROW else LANES, 1), unroll=UNROLL, in_order=True)


def registers(task: Task) -> int:
    return SHORT_REGISTERS if task.pairs.sizes.d <= SHORT_ROW else REGISTERS


def plan_tile(task: Task, corpus: Corpus, warps: int, bounds: int) -> Tile:
    """A thread reads `bounds` bounds at once, which is 0 without a screen."""
    _, _, m, d = task.pairs.sizes
    rows = warps * (SHORT_ROWS if d <= SHORT_ROW else LONG_ROWS) * 4 // item_bytes(task.key_type)
    if d <= SHORT_ROW and not bounds:
        rows = covering(m, rows, least=32 * warps)
    walk, threads = ranking_walk(task), 32 * warps
    return Tile(task.order, task.search.excludes_self, corpus.is_gathered, walk, rows, bounds * threads, threads)
