"""What the kernels over all pairs share: sizes and strides, the order of tiles, and the result's three forms.

The form is "full" for two inputs. Against itself, only pairs with i <= j are computed, and the
form is "mirrored" or "condensed".
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import triton.language as tl

from nearfar.engines.gpu.formulas import Formula, formula
from nearfar.engines.gpu.language import Block, Blocks, jit, offset_of
from nearfar.engines.gpu.layouts import Layout, ceil_div, merged
from nearfar.engines.gpu.programs import Buffer, Length, Program, Stride, item_bytes
from nearfar.engines.job import Job, Shape

# Tiles that run together share this many rows of tiles, so that their inputs stay in the L2 cache.
_GROUP = tl.constexpr(16)
# With room for the allocator's rounding, this keeps the promise of 2 x (inputs + outputs) + 256 MiB.
_SPARE_BYTES = 224 * 2**20


class Sizes(NamedTuple):
    batch: Any  # a shape
    n: int
    m: int
    d: int


class Strides(NamedTuple):
    batch: Any
    row: Any
    column: Any


class Matrix(NamedTuple):
    buffer: Buffer
    strides: Strides


@dataclass(frozen=True)
class Pairs:
    """A job over all pairs and its inputs, as the planning code of each kernel needs them."""

    program: Program
    job: Job
    sizes: Sizes
    x: Matrix
    y: Matrix

    @property
    def form(self) -> str:
        return "full" if self.job.y_shape is not None else "condensed" if self.job.condensed else "mirrored"

    @property
    def items(self) -> int:
        return math.prod(self.sizes.batch)

    @property
    def work(self) -> int:
        return self.items * self.sizes.n * self.sizes.m * self.sizes.d

    def formula(self, is_quick: bool = False) -> Formula:
        return formula(self.job.metric, self.job.working_type, is_quick)

    def tile_count(self, rows: int, columns: int) -> int:
        return self.items * ceil_div(self.sizes.n, rows) * ceil_div(self.sizes.m, columns)

    def has_room(self) -> bool:
        """Whether the workspace planned so far is within the memory that the contract allows."""
        job = self.job
        inputs = math.prod(job.x_shape) * item_bytes(job.x_type)
        if job.y_shape is not None and job.y_type is not None:
            inputs += math.prod(job.y_shape) * item_bytes(job.y_type)
        return self.program.workspace_bytes <= 2 * (inputs + self.program.result_bytes) + _SPARE_BYTES


def describe(program: Program, job: Job, x: Layout, y: Layout, *others: Shape) -> tuple[Pairs, list[Shape]]:
    """Takes x and y as the program's first tensors. Also gives the batch strides of those with the `others`."""
    *batch, n, d = job.x_shape
    m = n if job.y_shape is None else job.y_shape[-2]
    shape, *steps = merged(job.x_shape, range(len(batch)), x[0], y[0], *others)
    x_matrix, y_matrix = (
        Matrix(program.given(type_name, is_aligned), Strides(step, Length(strides[-2]), Stride(strides[-1])))
        for (strides, is_aligned), type_name, step in zip((x, y), (job.x_type, job.y_type or job.x_type), steps)  # noqa: B905
    )
    pairs = Pairs(program, job, Sizes(tuple(map(int, shape)), Length(n), Length(m), Length(d)), x_matrix, y_matrix)
    return pairs, steps[2:]


@jit
def locate(tile: Block, sizes: Blocks, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> Blocks:
    """A tile's batch item, first row and first column."""
    row_tiles = tl.cdiv(sizes.n, ROWS).to(tl.int32)
    column_tiles = tl.cdiv(sizes.m, COLUMNS).to(tl.int32)
    item = tile // (row_tiles * column_tiles)
    tile = tile % (row_tiles * column_tiles)
    height = tl.minimum(row_tiles, _GROUP)
    top = tile // (height * column_tiles) * height
    tile = tile % (height * column_tiles)
    height = tl.minimum(row_tiles - top, height)
    return item, (top + tile % height).to(sizes.n.dtype) * ROWS, (tile // height).to(sizes.m.dtype) * COLUMNS


@jit
def item_start(matrix: Block, strides: Blocks, item: Block, sizes: Blocks) -> Block:
    return matrix + offset_of(item, sizes.batch, strides.batch)


@jit
def result_size(sizes: Blocks, FORM: tl.constexpr) -> Block:
    n = sizes.n.to(tl.int64)
    return n * (n - 1) // 2 if FORM == "condensed" else n * sizes.m


@jit
def condensed_index(i: Block, j: Block, n: Block) -> Block:
    i = i.to(tl.int64)
    return (i * (2 * n.to(tl.int64) - i - 3) >> 1) + (j - 1)


@jit
def is_computed(i: Block, j: Block, sizes: Blocks, FORM: tl.constexpr) -> Block:
    exists = (i < sizes.n) & (j < sizes.m)
    return exists if FORM == "full" else exists & (i < j) if FORM == "condensed" else exists & (i <= j)


@jit
def store_pairs(out: Block, i: Block, j: Block, value: Block, mask: Block, sizes: Blocks, FORM: tl.constexpr) -> None:
    """`out` is the start of one batch item."""
    if FORM == "condensed":
        tl.store(out + condensed_index(i, j, sizes.n), value, mask)
    else:
        tl.store(out + i.to(tl.int64) * sizes.m + j, value, mask)
        if FORM == "mirrored":
            tl.store(out + j.to(tl.int64) * sizes.m + i, value, mask)


@jit
def store_tile(
    out: Block, i: Block, j: Block, value: Block, is_above_diagonal: Block, sizes: Blocks, FORM: tl.constexpr
) -> None:
    """A mask along the diagonal rules out wide stores, so tiles clear of it do without."""
    if FORM != "mirrored":
        store_pairs(out, i, j, value, is_computed(i, j, sizes, FORM), sizes, FORM)
    elif is_above_diagonal:
        store_pairs(out, i, j, value, is_computed(i, j, sizes, "full"), sizes, FORM)
    else:
        store_pairs(out, i, j, value, is_computed(i, j, sizes, FORM), sizes, FORM)
