"""One search, from the caller's arrays to the engine's and back."""

from typing import Any, NamedTuple

from nearfar.engines.job import Array
from nearfar.engines.screens import screens
from nearfar.engines.search import TooManyMatches
from nearfar.frameworks.dispatch import Framework, framework_of
from nearfar.frameworks.searching import Preparations
from nearfar.metrics.catalogue import Measure
from nearfar.operators.result_types import resolve_types
from nearfar.operators.search_plans import check_lengths_shape, plan_search


class Neighbours(NamedTuple):
    """Each of shape (..., n, k), nearest first. A missing neighbour is index -1 with the worst value."""

    values: Array
    indices: Array


class Matches(NamedTuple):
    """Query i's matches, nearest first, lie from `offsets[i]` to `offsets[i + 1]` in the other two."""

    values: Array
    indices: Array
    offsets: Array


def owners_of(xp: Any, found: Matches) -> Array:
    """The query of each match."""
    entries = framework_of(found.indices).arrays.arange(found.indices, len(found.indices))
    return xp.searchsorted(found.offsets, entries, side="right") - 1


def too_many_matches(count: int, limits: tuple[float, int]) -> ValueError:
    return ValueError(
        f"radius found at least {count:,} matches for r={limits[0]}, more than max_matches="
        f"{limits[1]:,}: narrow r, search fewer queries at a time, or raise max_matches"
    )


def adopt_lengths(framework: Framework, lengths: Any, name: str, rows: Array) -> Array | None:
    """With the batch shape of `rows`, on its device."""
    if lengths is None:
        return None
    lengths = framework.adopt_lengths(lengths, name, rows)
    check_lengths_shape(lengths.shape, rows.shape, name)
    return framework.xp.broadcast_to(lengths, rows.shape[:-2])


def for_reuse(framework: Framework, rows: Array, other: Array, names: tuple[str, str]) -> Array:
    """Rows whose gradient has several parts, in the working type, so that only its sum is rounded."""
    if not framework.may_have_gradient(rows):
        return rows
    types = resolve_types(framework, rows.dtype, other.dtype, None, framework.widest_float(rows), names)
    return framework.astype(rows, types.working)


class SearchCall:
    def __init__(
        self,
        framework: Framework,
        measure: Measure,
        queries: Array,
        corpus: Array | None,
        query_lengths: Array | None = None,
        corpus_lengths: Array | None = None,
    ) -> None:
        if corpus is None or queries.shape[:-2] != corpus.shape[:-2] != ():
            queries = for_reuse(framework, queries, queries if corpus is None else corpus, ("queries", "corpus"))
        shapes = queries.shape, None if corpus is None else corpus.shape
        dtypes = queries.dtype, None if corpus is None else corpus.dtype
        plan = plan_search(framework, measure, shapes, dtypes, framework.widest_float(queries), screens.are_on)
        self.framework, self.plan = framework, plan
        self.queries = plan.arranged(framework, queries, plan.queries)
        self.corpus = self.queries if corpus is None else framework.reshaped(corpus, plan.corpus)
        # For each query, in the engine's order, the row of the engine's results that is its own.
        self.places: Array = None
        if query_lengths is not None:
            query_lengths = self._query_lengths(query_lengths)
        if corpus_lengths is not None:
            corpus_lengths = framework.contiguous(corpus_lengths.reshape(plan.corpus[:1]))
        self.lengths = query_lengths, query_lengths if corpus is None else corpus_lengths

    def _arange(self, count: int) -> Array:
        return self.framework.arrays.arange(self.queries, count)

    def _query_lengths(self, lengths: Array) -> Array:
        """One for each corpus. Where items are folded together, all their padding first moves to the end."""
        framework, plan = self.framework, self.plan
        (count, rows, d), corpora = plan.queries, plan.corpus[0]
        lengths = plan.arranged(framework, lengths[..., None, None], (count, plan.folded, 1))
        if plan.folded != 1:
            is_real = (self._arange(plan.n) < lengths).reshape((count, rows))
            so_far, lengths = is_real.cumsum(-1), is_real.sum(-1)[:, None]
            places = framework.xp.where(is_real, so_far - 1, lengths + self._arange(rows) - so_far)
            sources = (places.argsort() + self._arange(count)[:, None] * rows).reshape(-1)
            self.queries = framework.take(self.queries.reshape((count * rows, d)), sources).reshape(plan.queries)
            self.places = (places + self._arange(corpora)[:, None] * rows).reshape(-1)
        return framework.contiguous(framework.xp.broadcast_to(lengths.reshape((count,)), (corpora,)))

    def knn(self, k: int, kept: Preparations | None = None) -> Neighbours:
        values, indices = self.framework.knn(self.plan.search, self.queries, self.corpus, self.lengths, k, kept)
        return self.neighbours(values, indices, k)

    def neighbours(self, values: Array, indices: Array, k: int) -> Neighbours:
        """The engine's results in the caller's order."""
        framework, plan = self.framework, self.plan
        if self.places is not None:
            values, indices = (framework.take(one.reshape((-1, k)), self.places) for one in (values, indices))
        return Neighbours(plan.restored(framework, values, k), plan.restored(framework, indices, k))

    def radius(self, limits: tuple[float, int], kept: Preparations | None = None, counted: int = 0) -> Matches:
        """`counted` matches, of other blocks of the same search, count towards the limit."""
        left = limits[0], limits[1] - counted
        try:
            found = self.framework.radius(self.plan.search, self.queries, self.corpus, self.lengths, left, kept)
        except TooManyMatches as error:
            raise too_many_matches(error.count + counted, limits) from None
        return self.matches(Matches(*found))

    def matches(self, found: Matches) -> Matches:
        """The engine's results in the caller's order."""
        framework, plan = self.framework, self.plan
        if plan.is_direct and self.places is None:
            return found
        places = self._arange(len(found.offsets) - 1) if self.places is None else self.places
        return self._reordered(found, plan.restored(framework, places, 1).reshape(-1))

    def _reordered(self, found: Matches, rows: Array) -> Matches:
        xp = self.framework.xp
        starts, ends = found.offsets[rows], found.offsets[rows + 1]
        moved = found._replace(offsets=xp.concatenate([found.offsets[:1], (ends - starts).cumsum(0)]))
        if self.plan.is_direct:  # only padding has moved, and it has no matches
            return moved
        sources = self._arange(len(found.indices)) + (starts - moved.offsets[:-1])[owners_of(xp, moved)]
        return Matches(found.values[sources], found.indices[sources], moved.offsets)


def _nearest(framework: Framework, measure: Measure, k: int, kept: Preparations | None, *arrays: Array) -> Neighbours:
    return SearchCall(framework, measure, *arrays).knn(k, kept)


class WholeSearch:
    """A `SearchCall` whose `knn` is one program, since an eager reshape in JAX would copy the corpus."""

    def __init__(self, framework: Framework, measure: Measure, *arrays: Array) -> None:
        self.framework, self.measure, self.arrays = framework, measure, arrays

    def knn(self, k: int, kept: Preparations | None = None) -> Neighbours:
        found: Neighbours = self.framework.as_one(_nearest, self.framework, self.measure, k, kept)(*self.arrays)
        return found

    def radius(self, limits: tuple[float, int], kept: Preparations | None = None, counted: int = 0) -> Matches:
        return self.call().radius(limits, kept, counted)

    def prepare(self, kept: Preparations) -> None:
        call = self.call()
        self.framework.prepare(call.plan.search, call.corpus, kept)

    def call(self) -> SearchCall:
        return SearchCall(self.framework, self.measure, *self.arrays)
