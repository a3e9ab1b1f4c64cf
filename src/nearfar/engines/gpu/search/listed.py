"""The gradient of the pairs that a search has found, without gathering their rows and without atomics.

The pairs are put in the order of the rows that *own* them, first on one side and then on the other. A
program takes a block of pairs and a few coordinates, and adds up each owner's run of slopes by a scan.
The runs at a block's two ends may go on in the next, so they become the terms of another, far smaller
round. A row that a million pairs share therefore costs no more than a million rows do.
"""

from dataclasses import dataclass, replace
from functools import lru_cache

import torch
import triton.language as tl

from nearfar.engines.gpu.coordinates import item_slopes
from nearfar.engines.gpu.language import Block, Blocks, along, jit
from nearfar.engines.gpu.layouts import ceil_div, covering, layout_of
from nearfar.engines.gpu.programs import Buffer, Program
from nearfar.engines.gpu.search.tasks import Operand, Task, label_type, start
from nearfar.engines.gpu.sums import Rows, evaluate, joined, load_items, read_state, store_state, walk, working_params
from nearfar.engines.job import Array, Gradients, Needs, Shape
from nearfar.engines.search import Search

# Of a block. A round leaves two terms for this many, and eight float32 items are a sector of the cache.
PAIRS = 256
_MOST_DEPTH = 8
# Elements in a tile that finds the pairs' state, and the most of them in one row.
_STATE_TILE = 1024
_MOST_STATE_DEPTH = 128
# Pairs that are sorted together, at under 100 bytes each, and items of the terms that their first round leaves.
CHUNK_PAIRS = 2**22
_CHUNK_ITEMS = 2**25


@dataclass(frozen=True)
class _Tile:
    pairs: int
    depth: int
    side: int  # 0 for x, 1 for y


@jit
def _listed_rows(listed: Blocks, pair: Block, exists: Block) -> Blocks:
    """Without `rows`, each row of x has `k` pairs in turn. A missing pair does not exist."""
    x, y, rows, columns, x_strides, y_strides, first, k = listed
    j = tl.load(columns + pair, exists, -1)
    i = (first + pair.to(tl.int64)) // k if rows is None else tl.load(rows + pair, exists, 0)
    return Rows(x + i * x_strides.row, j >= 0, (x_strides.column,)), Rows(
        y + j * y_strides.row, j >= 0, (y_strides.column,)
    )


@jit
def find_states(
    x: Block,
    y: Block,
    rows: Block,
    columns: Block,
    state: Block,
    x_strides: Blocks,
    y_strides: Blocks,
    first: Block,
    k: Block,
    count: Block,
    d: Block,
    params: Blocks,
    METRIC: tl.constexpr,
    WALK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    pair = tl.program_id(0) * ROWS + along(ROWS, 0, 2)
    x_rows, y_rows = _listed_rows((x, y, rows, columns, x_strides, y_strides, first, k), pair, pair < count)
    _, totals, scales = evaluate(
        (x_rows, y_rows, (d,)), d, y_rows.exists, working_params(params, METRIC), METRIC, WALK, True
    )
    store_state(state + pair, count, joined(totals, scales), pair < count)


@jit
def _owner(owners: Block, place: Block, count: Block, first: Block, k: Block) -> Block:
    """Places past the end have the last one's."""
    place = tl.minimum(place, count - 1)
    return (first + place.to(tl.int64)) // k if owners is None else tl.load(owners + place).to(tl.int64)


@jit
def _continue_run(earlier_owner: Block, earlier_sum: Block, owner: Block, term: Block) -> Blocks:
    return owner, tl.where(earlier_owner == owner, earlier_sum + term, term)


@jit
def _add_runs(terms: Block, block: Block, item: Block, owned: Blocks, targets: Blocks, d: Block) -> None:
    """Adds whole runs to the gradient. If another round follows, it gets the first run and the last."""
    owners, count, first, k = owned
    gradient, next_owners, next_terms = targets
    SIZE: tl.constexpr = terms.shape[0]
    within = along(SIZE, 0, 2)
    owner = _owner(owners, block * SIZE + within, count, first, k)
    _, sums = tl.associative_scan((tl.broadcast_to(owner, terms.shape), terms), 0, _continue_run)
    is_end = ((within == SIZE - 1) | (owner != _owner(owners, block * SIZE + within + 1, count, first, k))) & (item < d)
    if next_terms is not None:
        head, tail = (
            _owner(owners, block * SIZE, count, first, k),
            _owner(owners, block * SIZE + SIZE - 1, count, first, k),
        )
        tl.store(next_owners + 2 * block + tl.arange(0, 2), tl.where(tl.arange(0, 2) == 0, head, tail))
        next_terms += block.to(tl.int64) * 2 * d + item
        is_open = (owner == head) | (owner == tail)
        tl.store(next_terms + tl.where(owner == tail, d, 0), sums, is_end & is_open)
        tl.store(next_terms, 0.0, (head == tail) & (item < d))
        is_end &= ~is_open
    gradient += owner * d + item
    tl.store(gradient, tl.load(gradient, is_end & (owner >= 0)) + sums, is_end & (owner >= 0))


@jit
def _block_and_items(program: Block, d: Block, TILE: tl.constexpr) -> Blocks:
    tiles = tl.cdiv(d, TILE.depth).to(tl.int32)
    return program // tiles, (program % tiles).to(d.dtype) * TILE.depth + along(TILE.depth, 1, 2)


@jit
def add_listed_slopes(
    x: Block,
    y: Block,
    rows: Block,
    columns: Block,
    state: Block,
    grad: Block,
    order: Block,
    owners: Block,
    gradient: Block,
    next_owners: Block,
    next_terms: Block,
    x_strides: Blocks,
    y_strides: Blocks,
    first: Block,
    k: Block,
    count: Block,
    d: Block,
    grad_stride: Block,
    params: Blocks,
    METRIC: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Without `order` and `owners`, the side is x and has no `rows`, so the pairs are in order already."""
    block, item = _block_and_items(tl.program_id(0), d, TILE)
    place = block * TILE.pairs + along(TILE.pairs, 0, 2)
    pair = place if order is None else tl.load(order + place, place < count, 0)
    x_rows, y_rows = _listed_rows((x, y, rows, columns, x_strides, y_strides, first, k), pair, place < count)
    upstream = tl.load(grad + pair.to(tl.int64) * grad_stride, y_rows.exists, 0.0)
    params = working_params(params, METRIC)
    totals, scales = read_state(state, pair, count, y_rows.exists, upstream, METRIC)
    x_items = load_items(x_rows, item, item < d, (d,), METRIC.dtype)
    y_items = load_items(y_rows, item, item < d, (d,), METRIC.dtype)
    slopes = item_slopes(x_items, y_items, METRIC.weights(upstream, totals, scales, params), scales, params, METRIC, -1)
    terms = tl.where(upstream == 0.0, 0.0, slopes[TILE.side])
    _add_runs(terms, block, item, (owners, count, first, k), (gradient, next_owners, next_terms), d)


@jit
def add_open_runs(
    owners: Block,
    terms: Block,
    gradient: Block,
    next_owners: Block,
    next_terms: Block,
    count: Block,
    d: Block,
    TILE: tl.constexpr,
) -> None:
    block, item = _block_and_items(tl.program_id(0), d, TILE)
    place = block * TILE.pairs + along(TILE.pairs, 0, 2)
    terms = tl.load(terms + place.to(tl.int64) * d + item, (place < count) & (item < d), 0.0)
    _add_runs(terms, block, item, (owners, count, 0, 1), (gradient, next_owners, next_terms), d)


def _next_round(task: Task, blocks: int, is_last: bool) -> tuple[Buffer, Buffer] | tuple[None, None]:
    if is_last:
        return None, None
    return task.scratch((blocks, 2), "int64"), task.scratch((blocks, 2, task.pairs.sizes.d), task.search.working_type)


@lru_cache(maxsize=1024)
def gradient_program(
    search: Search, ordinal: int, x: Operand, y: Operand, span: Shape, has_rows: bool, grad_stride: int, needs: Needs
) -> Program:
    """For the chunk of pairs that `span` gives as (first, k, count).

    It is given x, y, the rows, the columns and the gradient, and for each side its order, owners and result.
    """
    task = start(search, ordinal, x, y)
    program, pairs, metric, d = task.program, task.pairs, task.pairs.formula(), task.pairs.sizes.d
    (first, k, count), working_type = span, search.working_type
    rows, columns, grad = (program.given(name, False) for name in ("int64", "int64", working_type))
    state = task.scratch((search.metric.state_count, count), working_type) if metric.reads_state else None
    inputs = pairs.x.buffer, pairs.y.buffer, rows if has_rows else None, columns, state
    values = pairs.x.strides, pairs.y.strides, *span, d
    if state:
        depth = covering(d, _MOST_STATE_DEPTH, least=4)
        constants = metric, walk(pairs.job, d, depth, 1), _STATE_TILE // depth
        program.launch(find_states, ceil_div(count, _STATE_TILE // depth), inputs, *values, search.params, *constants)
    for side, own in enumerate((x, y)):
        order, owners = (program.given(name, False) for name in ("int64", label_type(own.shape[1])))
        gradient, tile = program.given(working_type, True), _Tile(PAIRS, covering(d, _MOST_DEPTH), side)
        if not needs[side]:
            continue
        blocks, tiles, is_sorted = ceil_div(count, PAIRS), ceil_div(d, tile.depth), side == 0 and not has_rows
        left = _next_round(task, blocks, blocks == 1 or (is_sorted and PAIRS % k == first % k == 0))
        buffers = *inputs, grad, *((None, None) if is_sorted else (order, owners)), gradient, *left
        program.launch(add_listed_slopes, blocks * tiles, buffers, *values, grad_stride, search.params, metric, tile)
        while left[0]:
            terms, blocks = 2 * blocks, ceil_div(2 * blocks, PAIRS)
            taken, left = left, _next_round(task, blocks, blocks == 1)
            program.launch(add_open_runs, blocks * tiles, (*taken, gradient, *left), terms, d, replace(tile, side=0))
    return program


def _operand(rows: Array) -> Operand:
    strides, is_aligned = layout_of(rows)
    return Operand((1, *rows.shape), ((0, *strides), is_aligned), False)


def gradients(
    search: Search, x: Array, y: Array, rows: Array | None, columns: Array, grad: Array, needs: Needs
) -> Gradients:
    """Of `columns` (q, k), the rows of y or -1 for none, against `rows` (q,), or else each row of x in turn."""
    k, d = columns.shape[1], x.shape[1]
    rows = None if rows is None else rows[:, None].expand(-1, k).contiguous().view(-1)
    columns, grad = columns.contiguous().view(-1), grad.reshape(-1)
    totals = [grad.new_zeros(one.shape) if need else None for one, need in zip((x, y), needs, strict=True)]
    step = max(min(CHUNK_PAIRS, _CHUNK_ITEMS * PAIRS // (2 * d)), 1)
    for first in range(0, len(columns), step):
        part = slice(first, first + step)
        listed = None if rows is None else rows[part], columns[part]
        tensors = [x, y, *listed, grad[part]]
        for side, total, owners in zip((x, y), totals, listed, strict=True):
            order = None
            if total is not None and owners is not None:
                # Narrow keys take half the passes.
                owners, order = owners.to(getattr(torch, label_type(len(side)))).sort(stable=True)
            tensors += order, owners, total
        key = _operand(x), _operand(y), (first, k, len(listed[1])), rows is not None, grad.stride(0), tuple(needs)
        gradient_program(search, x.get_device(), *key)(*(x if one is None else one for one in tensors))
    return tuple(None if total is None else total.to(one.dtype) for one, total in zip((x, y), totals, strict=True))
