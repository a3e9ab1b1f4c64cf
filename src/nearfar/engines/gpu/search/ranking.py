"""The k nearest rows of each query.

A program serves one query. Rows that beat the *cutoff* join a list, and a full list is sorted and
cut to k, whose last becomes the cutoff.

A screen gives it a bound for each group of rows: a key that none of them beats. It first measures
the *seeds*, the groups with the lowest bounds, which makes the cutoff nearly final. Then it reads
all bounds in order, and measures the groups that may still beat the cutoff. So the result is
exact if the bounds hold, whatever the seeds.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton.language as tl

from nearfar.engines.gpu.language import Block, Blocks, any_of, jit
from nearfar.engines.gpu.programs import Buffer, item_bytes
from nearfar.engines.gpu.search import keys, measuring
from nearfar.engines.gpu.search.measuring import ROWS_PER_TRY, Tile, load_bounds
from nearfar.engines.gpu.search.tasks import Chunk, Corpus, Groups, Space, Task
from nearfar.engines.gpu.sums import working_params

# Bounds that a thread reads at once. The seeds are chosen among that many for each thread.
MANY_BOUNDS = 16
FEW_BOUNDS = 4
# Choosing among few is cheaper, which pays while a scan of few at a time takes at most this many steps.
_MOST_SHORT_STEPS = 16
# A lone warp needs no barriers. With fewer queries than this for each processor, or long lists, several share one.
LEAST_LONE_WARPS = 2
_SHARED_WARPS = 8
# The scan goes on until it has listed this many groups, so that their rows fill whole tiles.
_LEAST_LISTED = tl.constexpr(32)
# Sorting fewer entries than this takes hardly less time.
_LEAST_SORTED = 64
# Sorting more than this would overflow its 32-bit steps, and never end.
_MOST_HELD = 2**30
# Besides its share of the rows scanned, a query may measure in vain this many times what it expects to.
_LEAST_PATIENCE = 4


class Quota(NamedTuple):
    k: int
    full: int  # the length at which the list is cut
    held: int  # room in the list of rows
    listed: int  # room in the list of groups
    seeds: int
    patience: int  # rows that may be measured in vain before the direct screen is called for
    is_retry: int = 0


class State(NamedTuple):
    found: Block
    key: Block  # with `label`, the cutoff
    label: Block
    measured: Block


@jit
def _plant_seeds(bounds: Block, count: Block, listed: Blocks, seeds: Block, TILE: tl.constexpr) -> Block:
    """Each lane offers the best of the groups that it reads. Those taken are struck from the bounds."""
    lanes = tl.arange(0, TILE.bounds)
    no_row = keys.no_rows((), bounds.dtype.element_ty)
    best = tl.broadcast_to(no_row, lanes.shape)
    step = tl.zeros_like(lanes)
    for first in tl.range(0, count, TILE.bounds, loop_unroll_factor=2):
        bound = load_bounds(bounds, first + lanes, count)
        step = tl.where(bound < best, first, step)
        best = tl.minimum(bound, best)
    is_seed = (best <= keys.threshold(best, seeds)) & (best < no_row)
    # Of many that tie, a few are enough.
    is_seed &= tl.cumsum(is_seed.to(tl.int32), 0) <= 2 * seeds + 2
    keys.append(listed, 0, best, step + lanes, is_seed)
    tl.store(bounds + step + lanes, no_row, is_seed)
    return keys.count_of(is_seed)


@jit
def _cut(held: Blocks, state: Blocks, k: Block, TILE: tl.constexpr) -> Blocks:
    keys.sort(held, state.found, TILE.threads)
    return State(k, tl.load(held[0] + k - 1), tl.load(held[1] + k - 1), state.measured)


@jit
def _admit(
    held: Blocks, state: Blocks, key: Block, label: Block, is_live: Block, k: Block, TILE: tl.constexpr
) -> Blocks:
    found, last_key, last_label, measured = state
    is_kept = is_live & keys.precedes(key, label, last_key, last_label)
    count = keys.count_of(is_kept)
    if count > k:
        limit = keys.threshold(tl.where(is_kept, key, keys.highest(key)), k)
        last_label = tl.where(limit < last_key, keys.highest(last_label), last_label)
        last_key = limit
        is_kept &= key <= limit
        count = keys.count_of(is_kept)
    if count > 0:
        keys.append(held, found, key, label, is_kept)
    return State(found + count, last_key, last_label, measured + TILE.rows)


@jit
def _measure(
    source: Blocks,
    listed: Blocks,
    total: Block,
    shift: Block,
    held: Blocks,
    state: Blocks,
    quota: Blocks,
    params: Blocks,
    METRIC: tl.constexpr,
    TILE: tl.constexpr,
) -> Blocks:
    """Takes in the `total` rows of the listed groups or, without a list, of the corpus."""
    for first in range(0, total, TILE.rows):
        row = first + tl.arange(0, TILE.rows)
        is_live = row < total
        if len(listed) > 0:
            bound = tl.load(listed[0] + (row >> shift), is_live, 0)
            row = (tl.load(listed[1] + (row >> shift), is_live, 0) << shift) + (row & ((1 << shift) - 1))
            is_live &= row < source.sizes.m
        label, is_live = measuring.labelled(source, row, is_live, TILE)
        if len(listed) > 0:
            is_live &= keys.precedes(bound, label, state.key, state.label)
        if any_of(is_live):
            key = measuring.measure(source, row, label, is_live, params, METRIC, TILE)
            state = _admit(held, state, key, label, is_live, quota.k, TILE)
            if state.found >= quota.full:
                state = _cut(held, state, quota.k, TILE)
                tl.debug_barrier()
    return state


@jit
def _write(held: Blocks, found: Block, values: Block, indices: Block, count: Block, TILE: tl.constexpr) -> None:
    keys.sort(held, found, TILE.threads)
    for first in range(0, count, TILE.threads):
        place = first + tl.arange(0, TILE.threads)
        key = tl.load(held[0] + place, place < found, 0)
        label = tl.load(held[1] + place, place < found, -1)
        tl.store(
            values + place, keys.to_value(tl.where(place < found, key, keys.highest(key)), TILE.order), place < count
        )
        tl.store(indices + place, label, place < count)


@jit
def rank_rows(
    x: Block,
    y: Block,
    labels: Block,
    x_lengths: Block,
    y_lengths: Block,
    bounds: Block,
    list_keys: Block,
    list_labels: Block,
    is_open: Block,
    is_any_open: Block,
    values: Block,
    indices: Block,
    x_strides: Blocks,
    y_strides: Blocks,
    sizes: Blocks,
    chunk: Blocks,
    groups: Blocks,
    quota: Blocks,
    params: Blocks,
    METRIC: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A query that runs out of patience is left open."""
    slot = tl.program_id(0).to(tl.int64)
    if is_open is not None:  # noqa: SIM102  The first test is made at compile time.
        if tl.load(is_open + slot, quota.is_retry != 0, 1) == 0:
            return
    inputs = (x, x_strides, x_lengths, y, y_strides, y_lengths, labels)
    source = measuring.find_source(inputs, tl.program_id(0), chunk, sizes, TILE)
    params = working_params(params, METRIC)

    lists = slot * (quota.held + quota.listed)
    held = (list_keys + lists, list_labels + lists)
    last_key = keys.no_rows((), list_keys.dtype.element_ty) - 1
    state = State(tl.zeros((), tl.int32), last_key, keys.highest(sizes.m), tl.zeros((), tl.int64))

    gives_up = tl.zeros((), tl.int1)
    if bounds is None:
        state = _measure(source, (), source.length, groups.shift, held, state, quota, params, METRIC, TILE)
    else:
        bounds += slot * groups.stride
        listed = (list_keys + lists + quota.held, list_labels + lists + quota.held)
        count = measuring.group_count(source, groups.shift)
        first = tl.zeros((), tl.int32)
        waiting = _plant_seeds(bounds, count, listed, quota.seeds, TILE)
        while ((first < count) | (waiting > 0)) & (gives_up == 0):
            tl.debug_barrier()
            total = waiting.to(sizes.m.dtype) << groups.shift
            state = _measure(source, listed, total, groups.shift, held, state, quota, params, METRIC, TILE)
            if (first == 0) & (state.found >= quota.k):
                state = _cut(held, state, quota.k, TILE)
            tl.debug_barrier()
            waiting = 0
            while (first < count) & (waiting < _LEAST_LISTED):
                group = first + tl.arange(0, TILE.bounds)
                bound = load_bounds(bounds, group, count)
                least_label = group.to(sizes.m.dtype) << groups.shift if labels is None else 0
                may_win = keys.precedes(bound, least_label, state.key, state.label)
                more = keys.count_of(may_win)
                if more > 0:
                    keys.append(listed, waiting, bound, group, may_win)
                waiting += more
                first += TILE.bounds
            if is_open is not None:
                in_vain = state.measured + ((waiting - state.found).to(tl.int64) << groups.shift)
                allowed = quota.patience + (first.to(tl.int64) << groups.shift) // ROWS_PER_TRY
                gives_up = (quota.is_retry == 0) & (in_vain > allowed)
    if is_open is not None:
        tl.store(is_open + slot, gives_up.to(tl.int32), quota.is_retry == 0)
        tl.store(is_any_open, 1, gives_up)
    if gives_up == 0:
        _write(held, state.found, values + source.place * quota.k, indices + source.place * quota.k, quota.k, TILE)


class Lists(NamedTuple):
    keys: Buffer
    labels: Buffer


class Outputs(NamedTuple):
    values: Buffer
    indices: Buffer


@dataclass(frozen=True)
class Ranking:
    task: Task
    corpus: Corpus
    tile: Tile
    groups: Groups
    quota: Quota

    @property
    def query_bytes(self) -> int:
        key_bytes, entries = item_bytes(self.task.key_type), self.quota.held + self.quota.listed
        return self.groups.stride * key_bytes + entries * (key_bytes + item_bytes(self.task.label_type)) + 4

    def reserve(self, queries: int, may_give_up: bool) -> tuple[Space, Lists]:
        scratch, key_type = self.task.program.scratch, self.task.key_type
        entries = queries * (self.quota.held + self.quota.listed)
        bounds = scratch(queries * self.groups.stride, key_type) if self.groups.stride else None
        flags = (scratch(queries, "int32"), scratch(1, "int32")) if may_give_up else (None, None)
        return Space(bounds, *flags), Lists(scratch(entries, key_type), scratch(entries, self.task.label_type))

    def launch(self, chunk: Chunk, space: Space, lists: Lists, out: Outputs, is_retry: bool) -> None:
        task, pairs, corpus = self.task, self.task.pairs, self.corpus
        inputs = pairs.x.buffer, corpus.rows.buffer, corpus.labels, task.x_lengths, task.y_lengths
        task.program.launch(
            rank_rows,
            chunk.queries,
            (*inputs, space.bounds, *lists, space.is_open, space.is_any_open, *out),
            *(pairs.x.strides, corpus.rows.strides, pairs.sizes, chunk, self.groups),
            *(self.quota._replace(is_retry=int(is_retry)), pairs.job.params, pairs.formula(), self.tile),
            warps=self.tile.threads // 32,
            registers=measuring.registers(task),
        )


def plan(task: Task, corpus: Corpus, groups: Groups, k: int) -> Ranking:
    """Without a screen, `groups` has a stride of 0."""
    pairs, (_, n, m, _) = task.pairs, task.pairs.sizes
    seeds = min(k + task.search.excludes_self, m)
    if corpus.labels:
        # The nearest few boxes hold most neighbours.
        seeds = 2 + (2 * seeds >> groups.shift)
    is_shared = pairs.items * n < LEAST_LONE_WARPS * task.program.card.processors or 2 * seeds > 32 * MANY_BOUNDS
    warps = _SHARED_WARPS if is_shared else 1
    is_few = max(groups.stride // _MOST_SHORT_STEPS, 4 * seeds) <= 32 * warps * FEW_BOUNDS
    tile = measuring.plan_tile(task, corpus, warps, (FEW_BOUNDS if is_few else MANY_BOUNDS) if groups.stride else 0)
    full = max(2 * k, _LEAST_SORTED)
    held, listed = min(full + tile.rows, int(m)), min(tile.bounds + _LEAST_LISTED.value, int(groups.stride))
    if held > _MOST_HELD:
        raise ValueError(f"k must be under {_MOST_HELD // 4:,} on a GPU for a corpus of {m:,} rows, got {k:,}")
    patience = (_LEAST_PATIENCE * (seeds + 8) << groups.shift) + m // 128
    return Ranking(task, corpus, tile, groups, Quota(k, full, held, listed, seeds, patience))
