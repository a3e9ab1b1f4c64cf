"""The rows within a radius, from the same bounds and the same formula as the nearest ones.

The cutoff is known from the start, so a query's groups can be taken in any order. That matters,
because at one radius some queries have thousands of times the matches of others. A query is cut
into *parts*, each a run of groups with a warp of its own. The kernel first counts each part's
matches, and runs again to write them where the counts place them. One binary does both, so the two
cannot disagree.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton.language as tl

from nearfar.engines.gpu.language import Block, Blocks, any_of, jit
from nearfar.engines.gpu.layouts import ceil_div, covering
from nearfar.engines.gpu.programs import Buffer, Length, item_bytes
from nearfar.engines.gpu.search import keys, measuring
from nearfar.engines.gpu.search.measuring import ROWS_PER_TRY, Tile
from nearfar.engines.gpu.search.tasks import Chunk, Corpus, Groups, Space, Task
from nearfar.engines.gpu.sums import working_params

# The rounds in which the kernel runs. A retry counts the parts that gave up on the product.
COUNT = tl.constexpr(0)
RETRY = tl.constexpr(1)
WRITE = tl.constexpr(2)
_GAVE_UP = tl.constexpr(-1)
# Bounds that a thread reads, which limits a part, and the fewest groups in one.
BOUNDS = 16
LEAST_GROUPS = 8
# Warps for each processor that fill the card, twice over.
WAVE = 32
# A part reports the rows that it measured in vain in units of this many, as each report is an atomic.
_WASTE_UNIT = tl.constexpr(128)
# Besides its share of the corpus, a query may waste this many units.
LEAST_PATIENCE = 16


class Parts(NamedTuple):
    each: int  # of a query
    groups: int  # in a part
    patience: int
    round: int = 0


class Ledger(NamedTuple):
    """What the kernel is given for one chunk."""

    radius: Buffer
    excess: Buffer  # the matches counted so far, less the most that may be returned
    flags: Buffer  # zeros: whether each query is open, and then what each has wasted
    starts: Buffer  # 0 and each part's count, which the caller accumulates before the last round
    values: Buffer
    indices: Buffer


@jit
def match_rows(
    x: Block,
    y: Block,
    labels: Block,
    x_lengths: Block,
    y_lengths: Block,
    bounds: Block,
    is_open: Block,
    is_any_open: Block,
    listed: Block,
    radius: Block,
    excess: Block,
    starts: Block,
    values: Block,
    indices: Block,
    x_strides: Blocks,
    y_strides: Blocks,
    sizes: Blocks,
    chunk: Blocks,
    groups: Blocks,
    parts: Blocks,
    params: Blocks,
    METRIC: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Once there are too many matches, every program that starts leaves at once."""
    part = tl.program_id(0)
    is_writing = parts.round == WRITE
    start = tl.load(starts + part, is_writing, 0)
    room = tl.load(starts + part + 1, parts.round != COUNT, 0) - start
    is_wanted = tl.where(is_writing, room > 0, (parts.round == COUNT) | (room == _GAVE_UP))
    # Through `any_of`, so that the warp's threads agree on a value that other programs are changing.
    if any_of((tl.load(excess + tl.zeros((32,), tl.int32), volatile=True) > 0) | ~is_wanted):
        return
    slot = part // parts.each
    source = measuring.find_source((x, x_strides, x_lengths, y, y_strides, y_lengths, labels), slot, chunk, sizes, TILE)
    params = working_params(params, METRIC)
    cutoff = keys.to_key(tl.load(radius).to(METRIC.dtype), TILE.order)
    total = source.length
    if bounds is not None:
        first_group = part % parts.each * parts.groups
        count = tl.minimum(measuring.group_count(source, groups.shift) - first_group, parts.groups)
        group = tl.arange(0, TILE.bounds)
        bounds += slot.to(tl.int64) * groups.stride + first_group
        may_match = measuring.load_bounds(bounds, group, count) <= cutoff
        listed += part.to(tl.int64) * parts.groups
        tl.store(listed + keys.places(0, may_match), group, may_match)
        total = keys.count_of(may_match).to(sizes.m.dtype) << groups.shift
        tl.debug_barrier()

    found, wasted, gives_up = tl.zeros((), tl.int64), tl.zeros((), tl.int32), tl.zeros((), tl.int1)
    first = tl.zeros_like(total)
    while (first < total) & ~gives_up:
        row = first + tl.arange(0, TILE.rows)
        first += TILE.rows
        is_live = row < total
        if bounds is not None:
            own_group = first_group + tl.load(listed + (row >> groups.shift), is_live, 0).to(row.dtype)
            row = (own_group << groups.shift) + (row & ((1 << groups.shift) - 1))
            is_live &= row < sizes.m
        label, is_live = measuring.labelled(source, row, is_live, TILE)
        key = measuring.measure(source, row, label, is_live, params, METRIC, TILE)
        is_match = is_live & (key <= cutoff)
        more = keys.count_of(is_match)
        if is_writing & (more > 0):
            place = keys.places(found, is_match)
            tl.store(values + start + place, keys.to_value(key, TILE.order), is_match & (place < room))
            tl.store(indices + start + place, label, is_match & (place < room))
        found += more
        if is_open is not None:
            wasted += TILE.rows - (more << groups.shift)
            if (parts.round == COUNT) & (wasted >= _WASTE_UNIT):
                wasted -= _WASTE_UNIT
                gives_up = tl.atomic_add(is_open + chunk.items * chunk.rows + slot, 1, sem="relaxed") >= parts.patience
    if is_open is not None:
        tl.store(is_open + slot, 1, gives_up)
        tl.store(is_any_open, 1, gives_up)
    tl.store(starts + part + 1, tl.where(gives_up, _GAVE_UP, found), ~is_writing)
    tl.atomic_add(excess, found, (found > 0) & ~(gives_up | is_writing), sem="relaxed")


@dataclass(frozen=True)
class Matching:
    task: Task
    corpus: Corpus
    tile: Tile
    groups: Groups
    parts: Parts

    @property
    def query_bytes(self) -> int:
        """The bounds, the lists and the caller's `Ledger`, with what it derives from that."""
        part_bytes = self.parts.groups * item_bytes("int16") + item_bytes("int64")
        return self.groups.stride * item_bytes(self.task.key_type) + self.parts.each * part_bytes + 32

    def reserve(self, queries: int, ledger: Ledger, may_give_up: bool) -> tuple[Space, Buffer | None]:
        """The screens' space, and the parts' lists of groups."""
        if not self.groups.stride:
            return Space(None, None, None), None
        scratch = self.task.program.scratch
        flags = (ledger.flags, scratch(1, "int32")) if may_give_up else (None, None)
        listed = scratch(queries * self.parts.each * self.parts.groups, "int16")
        return Space(scratch(queries * self.groups.stride, self.task.key_type), *flags), listed

    def launch(self, chunk: Chunk, space: Space, listed: Buffer | None, ledger: Ledger, round: int) -> None:
        task, pairs, corpus = self.task, self.task.pairs, self.corpus
        inputs = pairs.x.buffer, corpus.rows.buffer, corpus.labels, task.x_lengths, task.y_lengths
        task.program.launch(
            match_rows,
            chunk.queries * self.parts.each,
            (*inputs, *space, listed, ledger.radius, ledger.excess, ledger.starts, ledger.values, ledger.indices),
            *(pairs.x.strides, corpus.rows.strides, pairs.sizes, chunk, self.groups),
            *(self.parts._replace(round=round), pairs.job.params, pairs.formula(), self.tile),
            warps=1,
            registers=measuring.registers(task),
        )


def plan(task: Task, corpus: Corpus, groups: Groups) -> Matching:
    """Without a screen, `groups` has a stride of 0, and a query is one part."""
    pairs, (_, n, m, _) = task.pairs, task.pairs.sizes
    tile = measuring.plan_tile(task, corpus, 1, BOUNDS if groups.stride else 0)
    share = pairs.items * n * groups.stride // (WAVE * task.program.card.processors)
    size = covering(min(share, groups.stride), tile.bounds, least=LEAST_GROUPS)
    patience = LEAST_PATIENCE + m // (ROWS_PER_TRY.value * _WASTE_UNIT.value)
    return Matching(task, corpus, tile, groups, Parts(max(ceil_div(groups.stride, size), 1), Length(size), patience))
