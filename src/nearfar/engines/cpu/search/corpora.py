"""A corpus in the forms that the screens read: quantised, or as a tree of boxes."""

from typing import Any, NamedTuple

import numpy as np

from nearfar.engines.cpu import host, threads
from nearfar.engines.cpu.kernel import compiled, encode_plan, scratch_array
from nearfar.engines.cpu.matrices import Sizes
from nearfar.engines.cpu.search import tree
from nearfar.engines.cpu.search.quantised import Factors, Parts, Sharing, quantise_corpus
from nearfar.engines.cpu.shares import ceiling, rounded, scratch_offsets
from nearfar.engines.cpu.tiles import STRIP_ROWS, panel_rows
from nearfar.engines.job import Array
from nearfar.engines.search import Search

# Coordinates that one task quantises.
_TASK_ITEMS = 1 << 16
# Cycles to quantise a row and each of its vectors, and to move a row in one level of splits.
_ROW_CYCLES, _VECTOR_CYCLES, _SPLIT_CYCLES = 100, 8, 20


class Prepared(NamedTuple):
    buffer: Array
    fields: tuple[int, ...]  # `Parts` or `Tree`


def quantising_cycles(search: Search, d: int) -> int:
    return _ROW_CYCLES + ceiling(d, host.lane_count(search.working_type)) * _VECTOR_CYCLES


def building_cycles(m: int) -> int:
    """For one row."""
    return _SPLIT_CYCLES * max(m.bit_length() - 3, 1)


def quantised(search: Search, corpus: Array, sizes: Sizes, lengths: Array) -> Prepared:
    item, rows = host.ITEM_BYTES[search.working_type], sizes.batches * sizes.m
    row_pitch = rounded(sizes.d, max(host.lane_count(search.working_type), 4))
    centre_pitch = rounded(sizes.d * item, host.CACHE_LINE)
    # The screens read a vector, or a strip, past the last row.
    factor_pitch = rounded((rows + 2 * STRIP_ROWS) * item + host.VECTOR_BYTES, host.CACHE_LINE)
    *offsets, size = scratch_offsets(
        sizes.batches * centre_pitch,
        len(Factors._fields) * factor_pitch,
        (rows + STRIP_ROWS) * row_pitch + host.VECTOR_BYTES,
    )
    parts = Parts(row_pitch, offsets[0], centre_pitch, offsets[1], factor_pitch, offsets[2])
    task_rows = ceiling(_TASK_ITEMS, sizes.d)
    sharing = Sharing(task_rows, centre_pitch)
    plan = encode_plan(sizes.batches * ceiling(sizes.m, task_rows), search.params, (*sizes, *parts, *sharing), lengths)
    buffer, team_size = aligned_bytes(size), threads.team_size(rows * quantising_cycles(search, sizes.d))
    kernel = compiled(quantise_corpus, search.metric, search.working_type, search.corpus_type)
    threads.run(
        kernel, team_size, sizes.batches, plan, corpus, buffer, scratch_array(team_size, centre_pitch), *[None] * 4
    )
    return Prepared(buffer, parts)


def aligned_bytes(size: int) -> Array:
    room = np.empty(size + host.CACHE_LINE, np.uint8)
    return room[-room.ctypes.data % host.CACHE_LINE :][:size]


def _leaves(search: Search, corpus: Array, sizes: Sizes, lengths: Array) -> tuple[Array, Array]:
    """(batch, leaf, coordinate, lane), with NaN in spare lanes, and the index of the row in each lane."""
    width = panel_rows(search.working_type)
    count, span = ceiling(sizes.m, width), max(1 << (sizes.m - 1).bit_length(), width)
    team_size = threads.team_size(sizes.batches * sizes.m * building_cycles(sizes.m))
    levels = min(((4 * team_size - 1) // sizes.batches).bit_length(), (span // width).bit_length() - 1)
    tasks = sizes.batches * ((2 << levels) - 1)
    plan = encode_plan(tasks, search.params, (*sizes, *tree.Building(span, levels, count * width)), lengths)
    leaves = np.empty((sizes.batches, count, sizes.d, width), search.working_type)
    rows, order = np.empty((sizes.batches, count, width), np.int32), np.empty((sizes.batches, sizes.m), np.int64)
    kernel = compiled(tree.build_tree, search.working_type, search.corpus_type)
    threads.run(kernel, team_size, tasks, plan, corpus, order, leaves, rows, *[None] * 3)
    return leaves, rows


def _folded(merge: Any, array: Array) -> Array:
    """Over the last axis, a power of two. NumPy's `reduce` is many times slower on one so short."""
    while array.shape[-1] > 1:
        array = merge(array[..., ::2], array[..., 1::2])
    return array[..., 0]


def _in_nodes(children: Array, lanes: int, filler: float) -> Array:
    """(batch, child, ...) -> (batch, node, ..., lane)"""
    batches, count, *rest = children.shape
    padded = np.full((batches, rounded(count, lanes), *rest), filler, children.dtype)
    padded[:, :count] = children
    return np.moveaxis(padded.reshape(batches, -1, lanes, *rest), 2, -1)


def boxed(search: Search, corpus: Array, sizes: Sizes, lengths: Array) -> Prepared:
    """A box ignores NaN, which ranks last, unless it holds nothing else."""
    lanes, (leaves, leaf_rows) = host.lane_count(search.working_type), _leaves(search, corpus, sizes, lengths)
    merges, fillers = (np.fmin, np.fmax, np.minimum), (np.nan, np.nan, tree.NO_ROW)
    level = [leaves, leaves, leaf_rows]
    levels: list[list[Array]] = []
    while not levels or level[0].shape[1] > 1:
        level = [
            _in_nodes(_folded(merge, part), lanes, filler)
            for merge, part, filler in zip(merges, level, fillers, strict=True)
        ]
        levels.insert(0, level)
    low, high, least_rows = (np.concatenate(parts, axis=1) for parts in zip(*levels, strict=True))
    counts = [level[0].shape[1] for level in levels]
    first_children = [
        start + lanes * np.arange(count) for start, count in zip(np.cumsum(counts[:-1]), counts, strict=False)
    ]
    children = np.concatenate([*first_children, -1 - lanes * np.arange(counts[-1])], dtype=np.int64)
    parts = [
        leaves,
        leaf_rows,
        np.stack([low, high], axis=3),
        least_rows,
        np.broadcast_to(children, (sizes.batches, len(children))),
    ]
    *offsets, size = scratch_offsets(*(part[0].nbytes for part in parts))
    buffer = aligned_bytes(sizes.batches * size).reshape(sizes.batches, size)
    for offset, part in zip(offsets, parts, strict=True):
        buffer[:, offset : offset + part[0].nbytes].view(part.dtype)[...] = part.reshape(sizes.batches, -1)
    return Prepared(buffer, tree.Tree(size, *offsets))
