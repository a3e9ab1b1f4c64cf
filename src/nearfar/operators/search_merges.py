"""Merges what searches of consecutive blocks of a corpus have found into what one search would find.

Blocks come in the corpus's order and each is sorted, so a stable sort leaves ties to the lowest index.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from nearfar.engines.job import Array
from nearfar.frameworks.dispatch import framework_of
from nearfar.operators.search_calls import Matches, Neighbours, owners_of


class Block(NamedTuple):
    """Some queries and some corpus rows, numbered as in the whole search."""

    queries: range
    rows: range
    excludes_self: bool
    items: int = 1  # of a batch

    @property
    def own_count(self) -> int:
        """The queries of one batch item that meet their own row here, and must not find it."""
        shared = range(max(self.queries.start, self.rows.start), min(self.queries.stop, self.rows.stop))
        return len(shared) if self.excludes_self else 0


class LooseMatches(NamedTuple):
    """Each match with its query. Offsets for every block would take room for queries that have no match."""

    values: Array
    indices: Array
    owners: Array


def lengths_within(lengths: Array, rows: range) -> Array:
    """How many of these rows each batch item has."""
    return (lengths - rows.start).clip(0, len(rows))


def _range_like(xp: Any, like: Array, *ends: int) -> Array:
    return xp.arange(*ends, device=framework_of(like).device(like))


@dataclass(frozen=True)
class Merger:
    xp: Any
    is_similarity: bool

    def _keys(self, values: Array, is_number: Array) -> Array:
        """Least for the nearest. The rest get one NaN, as some sorts tell NaNs apart by their bits."""
        return self.xp.where(is_number, -values if self.is_similarity else values, math.nan)

    def nearest(self, values: Array, indices: Array, k: int) -> Neighbours:
        """The first k of each row of candidates, among which index -1 may stand anywhere."""
        xp, (*batch, width) = self.xp, indices.shape
        starts = _range_like(xp, indices, math.prod(batch))[:, None] * width
        values, indices = values.reshape(-1), indices.reshape(-1)
        is_missing = indices < 0
        # Moving the missing ones to the end first leaves them after NaN, with which they share a key.
        order = is_missing.reshape((-1, width)).argsort(stable=True) + starts
        keys = self._keys(values, (values == values) & ~is_missing)[order]
        order = order.reshape(-1)[keys.argsort(stable=True)[:, :k] + starts].reshape((*batch, k))
        worst = -math.inf if self.is_similarity else math.inf
        return Neighbours(xp.where(is_missing[order], worst, values[order]), indices[order])

    def neighbours(self, parts: Sequence[Neighbours], k: int) -> Neighbours:
        values, indices = (self.xp.concatenate(column, axis=-1) for column in zip(*parts, strict=True))
        return self.nearest(values, indices, k)

    def matches(self, parts: Sequence[LooseMatches], query_count: int) -> Matches:
        xp, (values, indices, owners) = self.xp, parts[0]
        if len(parts) > 1:
            values, indices, owners = map(xp.concatenate, zip(*parts, strict=True))
            order = self._keys(values, values == values).argsort(stable=True)
            order = order[owners[order].argsort(stable=True)]
            values, indices, owners = values[order], indices[order], owners[order]
        return Matches(values, indices, xp.searchsorted(owners, _range_like(xp, owners, query_count + 1)))

    def block_neighbours(self, block: Block, search: Callable[[int], Neighbours], k: int) -> Neighbours:
        """From `search(k)`, an ordinary search of the block's rows."""
        xp = self.xp
        values, indices = search(k + bool(block.own_count))
        if block.rows.start:
            indices = xp.where(indices < 0, -1, indices + block.rows.start)
        if not block.own_count:
            return Neighbours(values, indices)
        own = _range_like(xp, indices, block.queries.start, block.queries.stop)[:, None]
        return self.nearest(values, xp.where(indices == own, -1, indices), k)

    def block_matches(self, block: Block, found: Matches) -> LooseMatches:
        """From an ordinary search of the block's rows."""
        loose = LooseMatches(found.values, found.indices + block.rows.start, owners_of(self.xp, found))
        if not block.own_count:
            return loose
        is_other = loose.indices != loose.owners % len(block.queries) + block.queries.start
        return LooseMatches(*(column[is_other] for column in loose))
