"""Puts each query's matches in order, by a merge sort in which every match has a thread.

A pass doubles the length of the ordered runs. A match's new place is its place in its own run, plus
the number of matches in the run beside it that precede it, which bisection finds. So the work is
shared evenly however unequal the queries are, and it needs only one more copy of the matches.
"""

from functools import lru_cache

import torch
import triton.language as tl

from nearfar.engines.gpu import programs
from nearfar.engines.gpu.language import Block, jit
from nearfar.engines.gpu.programs import Program
from nearfar.engines.gpu.search import keys
from nearfar.engines.gpu.search.keys import Order, order_of
from nearfar.engines.job import Array
from nearfar.engines.search import Search

_THREADS = tl.constexpr(128)
# Programs for each processor, which take turns at the matches, as a program is planned before they are counted.
_WAVE = 16


@jit
def merge_runs(
    offsets: Block,
    owners: Block,
    values: Block,
    indices: Block,
    merged_values: Block,
    merged_indices: Block,
    count: Block,
    level: Block,
    ORDER: tl.constexpr,
) -> None:
    """Runs of 2 ** `level` matches are in order already."""
    total, run = tl.load(count), tl.full((), 1, tl.int64) << level
    for tile in range(tl.program_id(0), tl.cdiv(total, _THREADS).to(tl.int32), tl.num_programs(0)):
        place = tl.cast(tile, tl.int64) * _THREADS + tl.arange(0, _THREADS)
        exists = place < total
        query = tl.load(owners + place, exists, 0)
        start, stop = tl.load(offsets + query, exists, 0), tl.load(offsets + query + 1, exists, 0)
        value, index = tl.load(values + place, exists, 0.0), tl.load(indices + place, exists, 0)
        key, own_run = keys.to_key(value, ORDER), (place - start) & -run
        beside = start + (own_run ^ run)
        length = tl.minimum(stop - beside, run)
        before = tl.zeros_like(place)
        for turn in range(level + 1):
            tried = before + (run >> turn)
            is_inside = exists & (tried <= length)
            other = keys.to_key(tl.load(values + beside + tried - 1, is_inside, 0.0), ORDER)
            other_index = tl.load(indices + beside + tried - 1, is_inside & (other == key), 0)
            before = tl.where(is_inside & keys.precedes(other, other_index, key, index), tried, before)
        place += before - (own_run & run)
        tl.store(merged_values + place, value, exists)
        tl.store(merged_indices + place, index, exists)


@lru_cache(maxsize=1024)
def merging_program(order: Order, working_type: str, ordinal: int, passes: int) -> Program:
    """The matches go back and forth between those that it is given and a spare copy."""
    program = Program(programs.card(ordinal), is_tiny=False)
    offsets, owners, count = (program.given("int64", False) for _ in range(3))
    copies = [(program.given(working_type, False), program.given("int64", False)) for _ in range(2)]
    for level in range(passes):
        buffers = offsets, owners, *copies[level % 2], *copies[1 - level % 2], count
        program.launch(merge_runs, _WAVE * program.card.processors, buffers, level, order)
    return program


def in_order(search: Search, values: Array, indices: Array, offsets: Array, longest: int) -> tuple[Array, Array]:
    """No query has more than `longest` matches."""
    passes = max(longest - 1, 0).bit_length()
    if not passes:
        return values, indices
    owners = torch.repeat_interleave(offsets.diff(), output_size=len(values))
    spare = torch.empty_like(values), torch.empty_like(indices)
    program = merging_program(order_of(search.metric), search.working_type, values.get_device(), passes)
    program(offsets, owners, offsets[-1:], values, indices, *spare)
    return spare if passes % 2 else (values, indices)
