"""The ranking formula: the one kernel whose values a search compares and returns.

A program serves one query. It measures a tile of rows at a time, with lanes along the coordinates
whose number and order of summation depend only on d. Rows that beat the *cutoff* join a list, and
a full list is sorted and cut to k, whose last becomes the cutoff.

A screen gives it a bound for each group of rows: a key that none of them beats. It first measures
the *seeds*, the groups with the lowest bounds, which makes the cutoff nearly final. Then it reads
all bounds in order, and measures the groups that may still beat the cutoff. So the result is
exact if the bounds hold, whatever the seeds.
"""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, TypeAlias

import triton.language as tl

from nearfar.engines.gpu.direct import PADDED_ROWS
from nearfar.engines.gpu.language import Block, Blocks, any_of, jit
from nearfar.engines.gpu.layouts import covering
from nearfar.engines.gpu.programs import Buffer, item_bytes
from nearfar.engines.gpu.search import keys
from nearfar.engines.gpu.search.keys import Order
from nearfar.engines.gpu.search.tasks import Chunk, Groups, Task, length_of
from nearfar.engines.gpu.sums import Rows, Walk, evaluate, walk, working_params
from nearfar.engines.gpu.tiles import Matrix, item_start

# The k nearest; how many are within a radius; or those rows themselves, once their places are known.
Goal: TypeAlias = Literal["nearest", "count", "collect"]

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
# A row costs about six times what it does in the direct screen. Measuring at most one in this many before
# calling for that screen therefore adds at most a fifth to its time.
_ROWS_PER_TRY = tl.constexpr(32)
# Besides that share of the rows scanned, a query may measure in vain this many times what it expects to.
_LEAST_PATIENCE = 4


@dataclass(frozen=True)
class Tile:
    goal: Goal
    order: Order
    excludes_self: bool
    walk: Walk
    rows: int
    bounds: int
    threads: int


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
        bound = _load_bounds(bounds, first + lanes, count)
        step = tl.where(bound < best, first, step)
        best = tl.minimum(bound, best)
    is_seed = (best <= keys.threshold(best, seeds)) & (best < no_row)
    # Of many that tie, a few are enough.
    is_seed &= tl.cumsum(is_seed.to(tl.int32), 0) <= 2 * seeds + 2
    keys.append(listed, 0, best, step + lanes, is_seed)
    tl.store(bounds + step + lanes, no_row, is_seed)
    return keys.count_of(is_seed)


@jit
def _load_bounds(bounds: Block, group: Block, count: Block) -> Block:
    """A query's bounds are padded to whole vectors, so the load needs no finer mask."""
    bound = tl.load(bounds + group, group < tl.cdiv(count, 4) * 4, 0)
    return tl.where(group < count, bound, keys.highest(bound))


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
    if TILE.goal == "nearest":  # noqa: SIM102  The first test is made at compile time.
        if count > k:
            limit = keys.threshold(tl.where(is_kept, key, keys.highest(key)), k)
            last_label = tl.where(limit < last_key, keys.highest(last_label), last_label)
            last_key = limit
            is_kept &= key <= limit
            count = keys.count_of(is_kept)
    if TILE.goal != "count":  # noqa: SIM102
        if count > 0:
            keys.append(held, found, key, label, is_kept)
    return State(found + count, last_key, last_label, measured + TILE.rows)


@jit
def _measure(
    source: Blocks,
    listed: Blocks,
    total: Block,
    held: Blocks,
    state: Blocks,
    quota: Blocks,
    params: Blocks,
    METRIC: tl.constexpr,
    TILE: tl.constexpr,
) -> Blocks:
    """Takes in the `total` rows of the listed groups or, without a list, of the corpus."""
    query, own, y, y_strides, labels, length, sizes, shift = source
    for first in range(0, total, TILE.rows):
        row = first + tl.arange(0, TILE.rows)
        is_live = row < total
        if len(listed) > 0:
            bound = tl.load(listed[0] + (row >> shift), is_live, 0)
            row = (tl.load(listed[1] + (row >> shift), is_live, 0) << shift) + (row & ((1 << shift) - 1))
            is_live &= row < sizes.m
        label = row if labels is None else tl.load(labels + row, is_live, 0).to(row.dtype)
        is_live &= label < length
        if TILE.excludes_self:
            is_live &= label != own
        if len(listed) > 0:
            is_live &= keys.precedes(bound, label, state.key, state.label)
        if any_of(is_live):
            rows = Rows(y + row[:, None].to(tl.int64) * y_strides.row, is_live[:, None], (y_strides.column,))
            value = evaluate((query, rows, (sizes.d,)), sizes.d, is_live[:, None], params, METRIC, TILE.walk, False)[0]
            key = keys.to_key(tl.reshape(value, (TILE.rows,)), TILE.order)
            state = _admit(held, state, key, label, is_live, quota.k, TILE)
            if TILE.goal == "nearest":  # noqa: SIM102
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
    radius: Block,
    offsets: Block,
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
    """`labels` are the indices of the rows of a reordered corpus. A query that runs out of patience is left open."""
    slot = tl.program_id(0).to(tl.int64)
    if is_open is not None:  # noqa: SIM102
        if tl.load(is_open + slot, quota.is_retry != 0, 1) == 0:
            return
    item = chunk.first_item + tl.program_id(0) // chunk.rows
    i = chunk.skipped.to(sizes.n.dtype) * PADDED_ROWS + tl.program_id(0) % chunk.rows
    place = item.to(tl.int64) * sizes.n + i
    length = tl.where(i < length_of(x_lengths, item, sizes.n), length_of(y_lengths, item, sizes.m), 0)
    params = working_params(params, METRIC)
    x = item_start(x, x_strides, item, sizes) + i.to(tl.int64) * x_strides.row
    # Triton would pass a single row through shared memory at every step, unless it is narrower than the program.
    COPIES: tl.constexpr = 1 if TILE.walk.depth < TILE.threads else TILE.rows
    query = Rows(x + tl.zeros((COPIES, 1), tl.int32), True, (x_strides.column,))
    if labels is not None:
        labels += item.to(tl.int64) * sizes.m
    source = (query, i, item_start(y, y_strides, item, sizes), y_strides, labels, length, sizes, groups.shift)

    lists = slot * (quota.held + quota.listed)
    held = (list_keys + lists, list_labels + lists)
    if TILE.goal == "nearest":
        last_key = keys.no_rows((), list_keys.dtype.element_ty) - 1
    else:
        last_key = keys.to_key(tl.load(radius).to(METRIC.dtype), TILE.order)
    if TILE.goal == "collect":
        values += tl.load(offsets + place)
        indices += tl.load(offsets + place)
        held = (values.to(list_keys.dtype), indices)
    state = State(tl.zeros((), tl.int32), last_key, keys.highest(sizes.m), tl.zeros((), tl.int64))

    gives_up = tl.zeros((), tl.int1)
    if bounds is None:
        state = _measure(source, (), length, held, state, quota, params, METRIC, TILE)
    else:
        bounds += slot * groups.stride
        listed = (list_keys + lists + quota.held, list_labels + lists + quota.held)
        reach = length if labels is None else tl.where(length > 0, sizes.m, 0)
        count = ((reach + (1 << groups.shift) - 1) >> groups.shift).to(tl.int32)
        first = tl.zeros((), tl.int32)
        waiting = _plant_seeds(bounds, count, listed, quota.seeds, TILE) if TILE.goal == "nearest" else first
        while ((first < count) | (waiting > 0)) & (gives_up == 0):
            tl.debug_barrier()
            total = waiting.to(sizes.m.dtype) << groups.shift
            state = _measure(source, listed, total, held, state, quota, params, METRIC, TILE)
            if TILE.goal == "nearest":  # noqa: SIM102
                if (first == 0) & (state.found >= quota.k):
                    state = _cut(held, state, quota.k, TILE)
            tl.debug_barrier()
            waiting = 0
            while (first < count) & (waiting < _LEAST_LISTED):
                group = first + tl.arange(0, TILE.bounds)
                bound = _load_bounds(bounds, group, count)
                least_label = group.to(sizes.m.dtype) << groups.shift if labels is None else 0
                may_win = keys.precedes(bound, least_label, state.key, state.label)
                more = keys.count_of(may_win)
                if more > 0:
                    keys.append(listed, waiting, bound, group, may_win)
                waiting += more
                first += TILE.bounds
            if is_open is not None:
                in_vain = state.measured + ((waiting - state.found).to(tl.int64) << groups.shift)
                allowed = quota.patience + (first.to(tl.int64) << groups.shift) // _ROWS_PER_TRY
                gives_up = (quota.is_retry == 0) & (in_vain > allowed)
    if is_open is not None:
        tl.store(is_open + slot, gives_up.to(tl.int32), quota.is_retry == 0)
        tl.store(is_any_open, 1, gives_up)
    if gives_up == 0:
        if TILE.goal == "count":
            tl.store(offsets + place + 1, state.found)
        elif TILE.goal == "collect":
            _write(held, state.found, values, indices, state.found, TILE)
        else:
            _write(held, state.found, values + place * quota.k, indices + place * quota.k, quota.k, TILE)


class Outputs(NamedTuple):
    radius: Buffer | None
    offsets: Buffer | None
    values: Buffer | None
    indices: Buffer | None


class Space(NamedTuple):
    """The scratch of one chunk, which the next uses again."""

    bounds: Buffer | None
    keys: Buffer
    labels: Buffer
    is_open: Buffer | None
    is_any_open: Buffer | None


@dataclass(frozen=True)
class Ranking:
    task: Task
    tile: Tile
    groups: Groups
    quota: Quota

    @property
    def _label_type(self) -> str:
        return "int32" if self.task.pairs.sizes.m < 2**30 else "int64"

    @property
    def query_bytes(self) -> int:
        key_bytes, entries = item_bytes(self.task.key_type), self.quota.held + self.quota.listed
        return self.groups.stride * key_bytes + entries * (key_bytes + item_bytes(self._label_type)) + 4

    def reserve(self, queries: int, may_give_up: bool) -> Space:
        scratch, key_type = self.task.program.scratch, self.task.key_type
        entries = queries * (self.quota.held + self.quota.listed)
        bounds = scratch(queries * self.groups.stride, key_type) if self.groups.stride else None
        flags = (scratch(queries, "int32"), scratch(1, "int32")) if may_give_up else (None, None)
        return Space(bounds, scratch(entries, key_type), scratch(entries, self._label_type), *flags)

    def launch(
        self, chunk: Chunk, corpus: Matrix, labels: Buffer | None, space: Space, out: Outputs, is_retry: bool = False
    ) -> None:
        task, pairs = self.task, self.task.pairs
        task.program.launch(
            rank_rows,
            chunk.items * chunk.rows,
            (pairs.x.buffer, corpus.buffer, labels, task.x_lengths, task.y_lengths, *space, *out),
            *(pairs.x.strides, corpus.strides, pairs.sizes, chunk, self.groups),
            *(self.quota._replace(is_retry=int(is_retry)), pairs.job.params, pairs.formula(), self.tile),
            warps=self.tile.threads // 32,
            registers=SHORT_REGISTERS if pairs.sizes.d <= SHORT_ROW else REGISTERS,
        )


def ranking_walk(task: Task) -> Walk:
    d = task.pairs.sizes.d
    return replace(walk(task.pairs.job, d, 1 if d <= SHORT_ROW else LANES, 1), unroll=UNROLL, in_order=True)


def plan(task: Task, goal: Goal, k: int, groups: Groups, seeds: int) -> Ranking:
    """Without a screen, `groups` has a stride of 0."""
    pairs, (_, n, m, d) = task.pairs, task.pairs.sizes
    is_shared = pairs.items * n < LEAST_LONE_WARPS * task.program.card.processors or 2 * seeds > 32 * MANY_BOUNDS
    warps = _SHARED_WARPS if is_shared else 1
    rows = warps * (SHORT_ROWS if d <= SHORT_ROW else LONG_ROWS) * 4 // item_bytes(task.key_type)
    if d <= SHORT_ROW and not groups.stride:
        rows = covering(m, rows, least=32 * warps)
    is_few = max(groups.stride // _MOST_SHORT_STEPS, 4 * seeds) <= 32 * warps * FEW_BOUNDS
    bounds = 32 * warps * (FEW_BOUNDS if is_few else MANY_BOUNDS) if groups.stride else 0
    tile = Tile(goal, task.order, task.search.excludes_self, ranking_walk(task), rows, bounds, 32 * warps)
    full = max(2 * k, _LEAST_SORTED)
    held = min(full + rows, int(m)) if goal == "nearest" else 0
    listed = min(bounds + _LEAST_LISTED.value, int(groups.stride))
    patience = (_LEAST_PATIENCE * (seeds + 8) << groups.shift) + m // 128
    return Ranking(task, tile, groups, Quota(k, full, held, listed, seeds, patience))
