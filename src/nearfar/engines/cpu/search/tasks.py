"""A search kernel's tasks: a block of one batch item's queries against a slice of its corpus."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from nearfar.engines.cpu.formulas import Formulas
from nearfar.engines.cpu.kernel import Call
from nearfar.engines.cpu.matrices import Rows, Sizes
from nearfar.engines.cpu.memory import Pointer
from nearfar.engines.cpu.registers import Operand, Register, least, most, where
from nearfar.metrics.definition import Metric


class Variant(NamedTuple):
    """What a search kernel is compiled for."""

    metric: Metric
    working_type: str
    query_type: str
    corpus_type: str
    is_radius: bool


class Work(NamedTuple):
    """The plan's table holds each batch item's numbers of queries and of corpus rows."""

    k: Operand  # neighbours kept for each query
    result_k: Operand  # and the length of its row in the result
    excludes_self: Operand
    screens: Operand
    task_queries: Operand
    query_blocks: Operand
    slice_rows: Operand
    slices: Operand
    kept_pitch: Operand
    waiting_capacity: Operand
    match_capacity: Operand
    max_matches: Operand
    # In cycles for one query: what a screen saves on 16 rows, and what it may waste before it gives up.
    saving: Operand
    credit: Operand
    lengths_pitch: Operand = 0  # 0 if all batch items share one pair


class Scratch(NamedTuple):
    """Byte offsets into a thread's scratch."""

    bar_keys: Operand
    bar_rows: Operand
    kept_keys: Operand
    kept_rows: Operand
    piled: Operand
    guesses: Operand  # the same five again
    ready: Operand
    thresholds: Operand
    waiting_counts: Operand
    waiting: Operand
    strips: Operand
    panels: Operand
    squares: Operand
    row: Operand
    query_bytes: Operand
    query_factors: Operand
    size: Operand


@dataclass(frozen=True)
class Task:
    """Queries and corpus rows are numbered from the task's first."""

    batch: Register
    slice: Register
    queries: Rows
    first_query: Register
    count: Register  # of the queries that are not padding
    slots: Register  # and of all
    corpus: Rows
    first_row: Register
    rows: Register
    own_row_of_first: Register  # query q must not find this row plus q

    def is_own(self, query: Operand, row: Operand) -> Register:
        own: Register = row == self.own_row_of_first + query
        return own


class Context:
    """What every part of a search kernel needs. Arrays: queries, corpus, prepared, three of results, scratch."""

    def __init__(self, call: Call, given: tuple[Any, ...], *more_fields: type) -> None:
        self.call, self.variant = call, Variant(*given)
        variant = self.variant
        self.formulas = Formulas(variant.metric, variant.working_type, call.params(variant.working_type))
        self.sizes, self.work, self.offsets, *self.more, self._lengths = call.fields(Sizes, Work, Scratch, *more_fields)
        self._scratch = call.own_part(call.arrays[6], self.offsets.size)

    def scratch(self, part: str, type_name: str | None = None) -> Pointer:
        return self._scratch.moved(getattr(self.offsets, part)).holding(type_name or self.variant.working_type)

    def tasks(self) -> Iterator[Task]:
        work, variant, arrays = self.work, self.variant, self.call.arrays
        for number in self.call.tasks():
            first_query, rest = number % work.query_blocks * work.task_queries, number // work.query_blocks
            batch, part = rest // work.slices, rest % work.slices
            first_row = part * work.slice_rows
            queries, corpus = self.sizes.rows(
                arrays[0].holding(variant.query_type, variant.working_type),
                arrays[1].holding(variant.corpus_type, variant.working_type),
                batch,
            )
            lengths = self._lengths + batch * work.lengths_pitch
            count = most(least(lengths[0] - first_query, work.task_queries), 0)
            yield Task(
                batch,
                part,
                queries.starting(first_query),
                first_query,
                count,
                least(self.sizes.n - first_query, work.task_queries),
                corpus.starting(first_row),
                first_row,
                where(count == 0, 0, most(least(lengths[1] - first_row, work.slice_rows), 0)),
                where(work.excludes_self != 0, first_query - first_row, -work.task_queries),
            )
