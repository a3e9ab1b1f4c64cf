"""Neighbours, from tiles of the all-pairs pattern. There is no screen: every pair gets the direct formula.

A candidate is a *key*, which is least for the nearest, and a *rank* that breaks ties. NaN and a row
that is no neighbour both get an infinite key, and a rank in a later class than any number's.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from nearfar.engines import refusals
from nearfar.engines.job import Array, Job, Shape
from nearfar.engines.portable import all_pairs
from nearfar.engines.portable.arrays import arrays_for
from nearfar.engines.search import Search, TooManyMatches

# A rank is the index plus its class times a stride, which is above every index.
_NAN, _MISSING, _CLASSES = 1, 2, 3
# ONNX export takes no remainder by a symbolic size, and an untiled search could not hold more rows than this.
_UNTILED_STRIDE = 2**32
# A tile copies its rows, which may take this many times a temporary's elements.
_COPIED_TILES = 4
# Queries that share a tile's copy of the corpus, if there are so many.
_LEAST_HEIGHT = 32


class _Span(NamedTuple):
    start: int
    length: int


def _spans(total: int, step: int | None) -> list[_Span]:
    """At least one, so that an empty search still makes arrays of the right kind."""
    if step is None:
        return [_Span(0, total)]
    return [_Span(start, min(step, total - start)) for start in range(0, max(total, 1), step)]


def all_pairs_job(search: Search, x_shape: Shape, y_shape: Shape) -> Job:
    types = search.query_type, search.corpus_type, search.working_type
    return Job("all_pairs", search.metric, search.params, x_shape, y_shape, *types, (*x_shape[:2], y_shape[1]))


class _Tiles:
    """One search, cut into *strips* of queries, each of which meets the corpus a tile at a time."""

    def __init__(self, search: Search, sides: tuple[Array, Array], lengths: tuple[Array, Array], k: int, tiled: bool):
        self.search, self.sides, self.lengths, self.tiled = search, sides, lengths, tiled
        self.arrays = arrays_for(sides[0].__class__)
        self.sign = -1.0 if search.metric.is_similarity else 1.0
        (self.batch, self.n, d), self.m = sides[0].shape, sides[1].shape[1]
        self.stride = self.m + 1 if tiled else _UNTILED_STRIDE
        self.items = self.height = self.width = None
        if tiled:
            pairs = self.arrays.tile_size(sides[0])
            rows = max(_COPIED_TILES * pairs // max(d, 1), 1)
            # Merging costs as much as k more columns, so a tile has at least that many.
            self.width = max(min(self.m, rows, max(pairs // min(max(self.n, 1), _LEAST_HEIGHT), k)), 1)
            self.height = max(min(self.n, rows, pairs // (self.width + k)), 1)
            fitting = min(pairs // (self.height * (self.width + k)), rows // max(self.height, self.width))
            self.items = max(fitting, 1) if self.height >= self.n else 1

    def strips(self) -> list[tuple[_Span, _Span]]:
        """Batch items and their queries, in C order."""
        return [(items, rows) for items in _spans(self.batch, self.items) for rows in _spans(self.n, self.height)]

    def _part(self, side: int, items: _Span, rows: _Span) -> tuple[Array, Array, Array]:
        """Some rows of the queries or the corpus, their indices, and which of them are not padding."""
        arrays, whole, lengths = self.arrays, self.sides[side], self.lengths[side]
        indices = arrays.arange(whole, rows.length)[None] + rows.start
        is_real = indices >= 0 if lengths is None else indices < arrays.narrow(lengths, 0, *items)[:, None]
        return arrays.narrow(arrays.narrow(whole, 0, *items), 1, *rows), indices, is_real

    def keys(
        self, items: _Span, rows: _Span, forward: Callable[..., Any] = all_pairs.forward
    ) -> Iterator[tuple[Array, Array, Array]]:
        """For each tile of a strip: the keys, their indices in the corpus, and which pairs count."""
        search = self.search
        x, query_indices, is_query = self._part(0, items, rows)
        for columns in _spans(self.m, self.width):
            y, indices, is_row = self._part(1, items, columns)
            job = all_pairs_job(search, tuple(x.shape), tuple(y.shape))
            counts = is_query[:, :, None] & is_row[:, None]
            if search.excludes_self:
                counts = counts & (query_indices[:, :, None] != indices)
            yield self.signed(forward(job, x, y, False, self.tiled)[0]), indices, counts

    def signed(self, values: Array) -> Array:
        """Keys from values, and values from keys. Every zero comes out positive."""
        return values * self.sign + 0.0

    def least(self, keys: Array, ranks: Array, k: int) -> tuple[Array, Array]:
        """The first k candidates in order. A library's own top-k breaks ties anyhow, and ONNX has no stable sort."""
        arrays, span = self.arrays, _CLASSES * self.stride
        least, their_ranks = arrays.least(keys, k, ranks)
        last, beyond = least[..., -1:], (k + 1) * span
        levels = (least != arrays.concatenate([least[..., :1], least[..., :-1]], -1)).cumsum(-1) * span
        before_last = arrays.where(least < last, levels + their_ranks, beyond)
        tied = arrays.where(keys == last, ranks, beyond)
        places = arrays.concatenate([before_last, arrays.least(tied, k, tied)[0] + levels[..., -1:]], -1)
        return least, arrays.least(places, k, places)[0] % span

    def nearest(self, items: _Span, rows: _Span, k: int) -> tuple[Array, Array]:
        arrays, stride, shape = self.arrays, self.stride, (items.length, rows.length, k)
        keys: Array = None
        ranks: Array = None
        for new_keys, indices, counts in self.keys(items, rows):
            if keys is None:
                keys, ranks = arrays.full(new_keys, shape, math.inf), arrays.full(indices, shape, _MISSING * stride)
            is_number = new_keys == new_keys
            new_ranks = arrays.where(is_number, indices, indices + _NAN * stride)
            new_ranks = arrays.where(counts, new_ranks, _MISSING * stride)
            new_keys = arrays.where(is_number & counts, new_keys, math.inf)
            keys, ranks = arrays.concatenate([keys, new_keys], -1), arrays.concatenate([ranks, new_ranks], -1)
            keys, ranks = self.least(keys, ranks, k)
        is_found = ranks < _MISSING * stride
        values = arrays.where(is_found & (ranks >= _NAN * stride), math.nan, self.signed(keys))
        return values, arrays.where(is_found, ranks % stride, -1)

    def joined(self, parts: list[tuple[Array, ...]]) -> list[Array]:
        return [self.arrays.concatenate(list(column), 0) for column in zip(*parts, strict=True)]


def prepare(search: Search, corpus: Array) -> None:
    return None


def knn(
    search: Search,
    queries: Array,
    corpus: Array,
    query_lengths: Array | None,
    corpus_lengths: Array | None,
    k: int,
    prepared: None = None,
    tiled: bool = True,
) -> tuple[Array, Array]:
    if tiled and refusals.is_on_host(queries):
        refusals.check_neighbours(search, math.prod(queries.shape[:2]), k, copies=2)  # in strips, and joined
    tiles = _Tiles(search, (queries, corpus), (query_lengths, corpus_lengths), k, tiled)
    parts = [
        tuple(one.reshape((items.length * rows.length, k)) for one in tiles.nearest(items, rows, k))
        for items, rows in tiles.strips()
    ]
    values, indices = (one.reshape((tiles.batch, tiles.n, k)) for one in tiles.joined(parts))
    return values, indices


def radius(
    search: Search,
    queries: Array,
    corpus: Array,
    query_lengths: Array | None,
    corpus_lengths: Array | None,
    r: float,
    max_matches: int,
    prepared: None = None,
    forward: Callable[..., Any] = all_pairs.forward,
) -> tuple[Array, Array, Array]:
    """`forward` computes each tile, and may do so on another device than the one that picks the matches."""
    tiles = _Tiles(search, (queries, corpus), (query_lengths, corpus_lengths), 0, True)
    arrays, total, parts = tiles.arrays, 0, []
    with np.errstate(over="ignore"):
        limit = tiles.sign * float(np.dtype(search.working_type).type(r))
    for items, rows in tiles.strips():
        owners = arrays.arange(queries, items.length * rows.length).reshape((items.length, rows.length, 1))
        found, sizes = [], arrays.full(owners, (items.length, rows.length), 0)
        for keys, indices, counts in tiles.keys(items, rows, forward):
            matches = (keys <= limit) & counts
            found.append(tuple(arrays.broadcast(one, keys.shape)[matches] for one in (keys, indices, owners)))
            sizes, total = sizes + matches.sum(-1), total + len(found[-1][0])
            if total > max_matches:
                raise TooManyMatches(total)
            if refusals.is_on_host(queries):
                refusals.check_matches(search, total)
        keys, indices, owners = tiles.joined(found)
        order = keys.argsort(stable=True)
        order = order[owners[order].argsort(stable=True)]
        parts.append((tiles.signed(keys[order]), indices[order], sizes.reshape(-1)))
    values, indices, sizes = tiles.joined(parts)
    return values, indices, arrays.concatenate([arrays.full(sizes, (1,), 0), sizes.cumsum(0)], 0)
