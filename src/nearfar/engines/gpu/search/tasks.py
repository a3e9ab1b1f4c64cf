"""A search as the planning code of each kernel needs it, and the chunks of queries in which it runs."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

import triton.language as tl

from nearfar.engines import bounds
from nearfar.engines.gpu import programs
from nearfar.engines.gpu.direct import PADDED_ROWS
from nearfar.engines.gpu.language import Block, jit
from nearfar.engines.gpu.layouts import Layout, ceil_div
from nearfar.engines.gpu.programs import Buffer, Length, Program, item_bytes
from nearfar.engines.gpu.search.keys import Order, order_of
from nearfar.engines.gpu.tiles import Matrix, Pairs, describe
from nearfar.engines.job import Job, Shape
from nearfar.engines.search import Search

# Gives a program a buffer of this shape and type: as a result where it is made, and as an input where it is used.
Provider: TypeAlias = Callable[[Shape, str], Buffer]

# A search may use the size of its inputs and 1 GiB more. Of that, a chunk of queries gets the first
# figure, and copies of the inputs the second.
CHUNK_BYTES = 640 * 2**20
SPARE_BYTES = 320 * 2**20


class Operand(NamedTuple):
    """All that a program depends on, of the queries or the corpus."""

    shape: Shape
    layout: Layout
    has_lengths: bool


class Chunk(NamedTuple):
    """Whole batch items, or a run of one item's rows that starts on a multiple of `PADDED_ROWS`."""

    first_item: int
    items: int
    skipped: int  # in units of `PADDED_ROWS`, which tells the compiler that they are aligned
    rows: int

    @property
    def queries(self) -> int:
        return self.items * self.rows


class Groups(NamedTuple):
    """A screen gives each query one bound for every `2 ** shift` consecutive rows of the corpus."""

    shift: int
    stride: int  # between the bounds of one query and the next


class Corpus(NamedTuple):
    """As it is measured. Where a screen has reordered it, `labels` are the indices of its rows in that order."""

    rows: Matrix
    labels: Buffer | None = None
    is_gathered: bool = False  # whether the rows still lie in their first order


class Space(NamedTuple):
    """What the screens share with the kernel that measures, for one chunk after another."""

    bounds: Buffer | None
    is_open: Buffer | None  # for each query, whether it gave up on the product
    is_any_open: Buffer | None


def label_type(m: int) -> str:
    return "int32" if m < 2**30 else "int64"


def grouped(m: int, size: int) -> Groups:
    """The bounds of each query start on a whole sector of the cache."""
    return Groups(size.bit_length() - 1, Length(ceil_div(m, 8 * size) * 8))


@dataclass(frozen=True)
class Task:
    search: Search
    pairs: Pairs
    x_lengths: Buffer | None
    y_lengths: Buffer | None

    @property
    def program(self) -> Program:
        return self.pairs.program

    @property
    def key_type(self) -> str:
        return self.search.working_type.replace("float", "int")

    @property
    def label_type(self) -> str:
        return label_type(self.pairs.sizes.m)

    @property
    def order(self) -> Order:
        return order_of(self.search.metric)

    @property
    def slack(self) -> float:
        """Three of the contract's tolerances (see `keys.least_key`)."""
        p = abs(self.search.params.p)
        is_count = p == 0 and self.search.metric.width == 1  # with weights it is a sum like any other
        if is_count and self.pairs.sizes.d * bounds.UNIT_ROUNDOFF[self.search.working_type] < 1:
            return 0.0
        return min(3 * bounds.VALUE_TOLERANCE[self.search.working_type] / min(p or 1.0, 1.0), 1.0)

    def given(self, shape: Shape, type_name: str) -> Buffer:
        return self.program.given(type_name, is_aligned=True)

    def scratch(self, shape: Shape, type_name: str) -> Buffer:
        return self.program.scratch(math.prod(shape), type_name)

    def has_room(self, copied_bytes: int) -> bool:
        _, n, m, d = self.pairs.sizes
        rows = n * item_bytes(self.search.query_type) + m * item_bytes(self.search.corpus_type)
        return copied_bytes <= self.pairs.items * rows * d + SPARE_BYTES

    def chunks(self, query_bytes: int) -> Iterator[Chunk]:
        """As few as fit the memory, of like sizes. The first is the largest."""
        items, n, unit = self.pairs.items, self.pairs.sizes.n, PADDED_ROWS.value
        most = max(CHUNK_BYTES // query_bytes // unit, 1)
        units = ceil_div(n, unit)
        if units <= most:
            step = ceil_div(items, ceil_div(items, max(CHUNK_BYTES // (query_bytes * n), 1)))
            yield from (Chunk(first, min(step, items - first), 0, n) for first in range(0, items, step))
        else:
            step = ceil_div(units, ceil_div(units, most))
            for item in range(items):
                yield from (Chunk(item, 1, top, min(step * unit, n - top * unit)) for top in range(0, units, step))


def start(search: Search, ordinal: int, x: Operand, y: Operand) -> Task:
    """A program that is given x, y and then those of their lengths that exist."""
    program = Program(programs.card(ordinal), is_tiny=False)
    types = search.query_type, search.corpus_type, search.working_type
    job = Job("all_pairs", search.metric, search.params, x.shape, y.shape, *types, (*x.shape[:2], y.shape[1]))
    pairs, _ = describe(program, job, x.layout, y.layout)
    # No kernel here gains from knowing what divides n or m, and each such fact would be another binary.
    pairs = replace(pairs, sizes=pairs.sizes._replace(n=x.shape[1], m=y.shape[1]))
    return Task(search, pairs, *(program.given("int64", False) if one.has_lengths else None for one in (x, y)))


@jit
def length_of(lengths: Block, item: Block, rows: Block) -> Block:
    if lengths is None:
        return rows
    else:
        return tl.minimum(tl.maximum(tl.load(lengths + item), 0), rows).to(rows.dtype)
