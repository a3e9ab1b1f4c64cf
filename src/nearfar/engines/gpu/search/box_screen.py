"""Bounds for short rows, from bounding boxes.

The corpus is copied in the order of a Hilbert curve, on which consecutive rows lie close together.
A group's bound is the value of the point of its box that is nearest to the query. With groups of
about sqrt(m) / 2 rows, a query costs about sqrt(m) steps in place of m.

Sorting takes many times the memory of short rows, so a huge corpus is sorted a *slab* at a time, and
one too large to copy is read through its labels.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import triton.language as tl

from nearfar.engines.gpu import arithmetic
from nearfar.engines.gpu.direct import PADDED_ROWS
from nearfar.engines.gpu.language import Block, Blocks, along, jit
from nearfar.engines.gpu.layouts import ceil_div, covering
from nearfar.engines.gpu.programs import Buffer, Length, Stride, item_bytes
from nearfar.engines.gpu.search import frames, keys
from nearfar.engines.gpu.search.tasks import (
    SPARE_BYTES,
    Chunk,
    Corpus,
    Groups,
    Provider,
    Space,
    Task,
    grouped,
    label_type,
    length_of,
)
from nearfar.engines.gpu.sums import joined, unit_scales, working_params
from nearfar.engines.gpu.tiles import Matrix, Sizes, Strides, item_start, locate
from nearfar.engines.job import Shape
from nearfar.engines.search import Search

# In more dimensions a box is near most queries, unless the corpus is huge.
LONGEST_ROW = 4
# Rows that a program codes or copies, which is also the most in a group.
_ROWS = tl.constexpr(512)
_LEAST_GROUP = 16
# A query reads every group's bound, and measures several groups. This many times sqrt(m) groups balances the two.
GROUPS_PER_ROOT = 2
# Rows that are sorted together. That takes under 100 bytes for each, before any query needs memory.
SLAB_ROWS = 2**22
# A tile of bounds.
_QUERIES = tl.constexpr(16)
_BOXES = tl.constexpr(128)


class Boxes(NamedTuple):
    rows: Buffer | None
    labels: Buffer  # each row's index in the corpus
    corners: Buffer  # for each item and coordinate, the least of every group and then the largest


@jit
def _along_curve(cells: Blocks, BITS: tl.constexpr) -> Block:
    """A cell's place on the Hilbert curve. Its boxes overlap half as much as those of a Z-shaped curve.

    From the highest bit down, each axis either mirrors the lower bits of the first axis or exchanges
    its own with them. The bits so met, interleaved, are the Gray code of the place.
    """
    code = tl.zeros(cells[0].shape, tl.int64)
    for bit in range(BITS - 1, -1, -1):
        lower = (1 << bit) - 1
        first = cells[0]
        others: Blocks = ()
        for k in tl.static_range(len(cells)):
            is_set = (cells[k] >> bit & 1) != 0
            code = code * 2 + is_set.to(tl.int64)
            exchanged = tl.where(is_set, 0, (first ^ cells[k]) & lower)
            first ^= tl.where(is_set, lower, exchanged)
            if k > 0:
                others += (cells[k] ^ exchanged,)
        cells = joined((first,), others)
    for power in tl.static_range(6):
        code ^= code >> (1 << power)
    return code


@jit
def code_rows(
    y: Block, lengths: Block, centre: Block, lift: Block, codes: Block, strides: Blocks, sizes: Blocks, D: tl.constexpr
) -> None:
    """Squashes each coordinate into (0, 1), so that no outlier leaves the grid. Padding and NaN come last."""
    BITS: tl.constexpr = min(62 // D, 22)
    tiles = tl.cdiv(sizes.m, _ROWS)
    item = tl.program_id(0) // tiles
    row = tl.program_id(0) % tiles * _ROWS + tl.arange(0, _ROWS)
    is_live = row < length_of(lengths, item, sizes.m)
    starts = item_start(y, strides, item, sizes) + row.to(tl.int64) * strides.row
    cells: Blocks = ()
    for k in tl.static_range(D):
        values = tl.load(starts, is_live, 0)
        values = values.to(lift.dtype.element_ty) - tl.load(centre + item.to(tl.int64) * D + k)
        values = (values * tl.load(lift + item)).to(tl.float32)
        squashed = values / (tl.abs(values) + 2.0 ** (frames.TYPICAL_OCTAVE + 2))
        is_live &= values == values
        cells += ((tl.where(tl.abs(squashed) < 1.0, squashed + 1.0, 0.0) * 2.0 ** (BITS - 1)).to(tl.int32),)
        starts += strides.column
    code = _along_curve(cells, BITS)
    tl.store(codes + item.to(tl.int64) * sizes.m + row, tl.where(is_live, code, keys.highest(code)), row < sizes.m)


@jit
def fill_boxes(
    y: Block,
    lengths: Block,
    labels: Block,
    rows: Block,
    corners: Block,
    strides: Blocks,
    sizes: Blocks,
    stride: Block,
    GROUP: tl.constexpr,
) -> None:
    """NaN is left out of a box, as its row ranks last. A box of no rows has its corners the wrong way round."""
    tiles = tl.cdiv(stride, _ROWS // GROUP)
    item = tl.program_id(0) // tiles
    group = tl.program_id(0) % tiles * (_ROWS // GROUP) + along(_ROWS // GROUP, 0, 2)
    row = group.to(sizes.m.dtype) * GROUP + along(GROUP, 1, 2)
    place = item.to(tl.int64) * sizes.m + row
    label = tl.load(labels + place, row < sizes.m, 0)
    is_live = (row < sizes.m) & (label < length_of(lengths, item, sizes.m))
    starts = item_start(y, strides, item, sizes) + label.to(tl.int64) * strides.row
    corners += item.to(tl.int64) * sizes.d * 2 * stride + group
    for k in range(sizes.d):
        values = tl.load(starts, is_live, 0).to(corners.dtype.element_ty)
        starts += strides.column
        if rows is not None:
            tl.store(rows + place * sizes.d + k, values, row < sizes.m)
        counts = is_live & (values == values)
        low = tl.min(tl.where(counts, values, float("inf")), 1, keep_dims=True)
        high = tl.max(tl.where(counts, values, float("-inf")), 1, keep_dims=True)
        tl.store(corners + 2 * k * stride, low, group < stride)
        tl.store(corners + (2 * k + 1) * stride, high, group < stride)


@jit
def _value(x: Blocks, y: Blocks, params: Blocks, METRIC: tl.constexpr) -> Block:
    """Of rows that are held a coordinate to a block. A query is often inside a box, so scales are always found."""
    scales = unit_scales(METRIC)
    if METRIC.scale_count > 0:
        size = METRIC.sizes(x[0], y[0], params)[0]
        for k in tl.static_range(1, len(x)):
            other = METRIC.sizes(x[k], y[k], params)[0]
            size = arithmetic.minimum(size, other) if METRIC.folds_smallest else arithmetic.maximum(size, other)
        scales = METRIC.scales((size,), params)
    total = METRIC.terms(x[0], y[0], scales, params)[0]
    for k in tl.static_range(1, len(x)):
        total += METRIC.terms(x[k], y[k], scales, params)[0]
    return METRIC.finish((total,), scales, params)


@jit
def screen_by_boxes(
    x: Block,
    corners: Block,
    bounds: Block,
    strides: Blocks,
    sizes: Blocks,
    chunk: Blocks,
    stride: Block,
    slack: Block,
    params: Blocks,
    METRIC: tl.constexpr,
    ORDER: tl.constexpr,
    D: tl.constexpr,
) -> None:
    own_item, top, left = locate(tl.program_id(0), Sizes(sizes.batch, chunk.rows, stride, sizes.d), _QUERIES, _BOXES)
    item = chunk.first_item + own_item
    i = top + along(_QUERIES, 0, 2)
    group = left + along(_BOXES, 1, 2)
    x = item_start(x, strides, item, sizes) + (chunk.skipped.to(tl.int64) * PADDED_ROWS + i) * strides.row
    corners += item.to(tl.int64) * D * 2 * stride + group
    query: Blocks = ()
    nearest: Blocks = ()
    has_nan = i < 0
    is_empty = group < 0
    for _ in tl.static_range(D):
        coordinate = tl.load(x, i < chunk.rows, 0).to(METRIC.dtype)
        low, high = tl.load(corners, group < stride, 0.0), tl.load(corners + stride, group < stride, 0.0)
        has_nan |= coordinate != coordinate
        is_empty |= low > high
        query += (coordinate,)
        nearest += (tl.minimum(tl.maximum(coordinate, low), high),)
        x += strides.column
        corners += 2 * stride
    value = _value(query, nearest, working_params(params, METRIC), METRIC)
    # An infinite query in an infinite box gives NaN, though the box may hold finite rows.
    key = keys.least_key(tl.where(value == value, value, 0.0), None, slack, ORDER)
    key = tl.where(has_nan | is_empty, keys.highest(key) - 1, key)
    tl.store(
        bounds + (own_item.to(tl.int64) * chunk.rows + i) * stride + group, key, (i < chunk.rows) & (group < stride)
    )


def groups_of(m: int) -> Groups:
    return grouped(m, covering(math.isqrt(m) // (2 * GROUPS_PER_ROOT), _ROWS.value, least=_LEAST_GROUP))


def type_of_labels(items: int, m: int) -> str:
    """Those of a single slab stay as the sort gives them."""
    return "int64" if items * m <= SLAB_ROWS else label_type(m)


def fits(search: Search, shape: Shape, is_copied: bool) -> bool:
    """Whether the boxes of such a corpus are within the memory that a search may use."""
    items, m, d = shape
    values = d * (2 * groups_of(m).stride + m * is_copied) * item_bytes(search.working_type)
    taken = values + m * item_bytes(type_of_labels(items, m))
    return items * (taken - m * d * item_bytes(search.corpus_type)) <= SPARE_BYTES


def slabs(items: int, m: int) -> Iterator[tuple[slice, slice]]:
    """Whole batch items, or runs of one item's rows."""
    step = max(SLAB_ROWS // m, 1)
    for first, top in itertools.product(range(0, items, step), range(0, m, SLAB_ROWS)):
        yield slice(first, first + step), slice(top, top + SLAB_ROWS)


def launch_codes(task: Task) -> None:
    pairs, (_, _, m, d) = task.pairs, task.pairs.sizes
    frame = frames.provide(task, task.scratch, is_centred=True)
    frames.launch_frame(task, frame)
    task.program.launch(
        code_rows,
        pairs.items * ceil_div(m, _ROWS.value),
        (pairs.y.buffer, task.y_lengths, *frame, task.program.result((pairs.items, m), "int64")),
        *(pairs.y.strides, pairs.sizes, int(d)),
    )


def provide(task: Task, provider: Provider) -> Boxes:
    """The labels come first, and are always given."""
    items, (_, _, m, d), working_type = task.pairs.items, task.pairs.sizes, task.search.working_type
    labels = task.given((items, m), type_of_labels(items, m))
    rows = provider((items, m, d), working_type) if fits(task.search, (items, m, d), is_copied=True) else None
    return Boxes(rows, labels, provider((items, d, 2, groups_of(m).stride), working_type))


def launch_filling(task: Task) -> None:
    pairs, groups, boxes = task.pairs, groups_of(task.pairs.sizes.m), provide(task, task.program.result)
    task.program.launch(
        fill_boxes,
        pairs.items * ceil_div(groups.stride, _ROWS.value >> groups.shift),
        (pairs.y.buffer, task.y_lengths, boxes.labels, boxes.rows, boxes.corners),
        *(pairs.y.strides, pairs.sizes, groups.stride, 1 << groups.shift),
    )


@dataclass(frozen=True)
class BoxScreen:
    task: Task
    groups: Groups
    boxes: Boxes

    @property
    def corpus(self) -> Corpus:
        (_, _, m, d), (rows, labels, _) = self.task.pairs.sizes, self.boxes
        if rows is None:
            return Corpus(self.task.pairs.y, labels, is_gathered=True)
        return Corpus(Matrix(rows, Strides((Length(m * d),), Length(d), Stride(1))), labels)

    def launch(self, chunk: Chunk, space: Space) -> None:
        task, pairs = self.task, self.task.pairs
        task.program.launch(
            screen_by_boxes,
            chunk.items * ceil_div(chunk.rows, _QUERIES.value) * ceil_div(self.groups.stride, _BOXES.value),
            (pairs.x.buffer, self.boxes.corners, space.bounds),
            *(pairs.x.strides, pairs.sizes, chunk, self.groups.stride, task.slack, pairs.job.params),
            *(pairs.formula(is_quick=True), task.order, int(pairs.sizes.d)),
            warps=item_bytes(task.key_type),  # a float64 value takes two registers
        )
