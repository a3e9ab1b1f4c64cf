"""What an engine is asked to search for, and the functions with which it does so.

Each engine ranks by one direct formula, whose order of summation depends only on d. Neighbours are
ordered by that formula's value, nearest first, then by index; -0 ties with 0, and NaN comes after
every number. Any other path is a *screen*: it drops only rows that provably rank too low, so
turning the screens off changes no bit.
"""

from dataclasses import dataclass
from typing import Any, Protocol

from nearfar.engines.job import Array
from nearfar.metrics.definition import Metric, Params


@dataclass(frozen=True, slots=True)
class Search:
    """A checked search without its arrays.

    Queries are (batch, n, d) and the corpus is (batch, m, d), with any strides and any real type;
    any size may be 0. Lengths are None, or contiguous int64 arrays of shape (batch,) on the same
    device, which an engine clamps to the rows that exist. Rows past a length are never looked at.
    """

    metric: Metric
    params: Params
    query_type: str
    corpus_type: str
    working_type: str
    excludes_self: bool = False  # whether row i of the corpus is no neighbour of query i
    screens: bool = True


class TooManyMatches(Exception):
    """`radius` has found `count` matches, which is more than it may return, and has stopped."""

    def __init__(self, count: int) -> None:
        self.count = count


class Searcher(Protocol):
    """The module `engines.<engine>.search`. What it returns is fresh and C-contiguous."""

    def prepare(self, search: Search, corpus: Array) -> Any:
        """Whatever speeds up later searches of this corpus, whole, with this metric and working type."""

    def knn(
        self,
        search: Search,
        queries: Array,
        corpus: Array,
        query_lengths: Array | None,
        corpus_lengths: Array | None,
        k: int,
        prepared: Any = None,
    ) -> tuple[Array, Array]:
        """Values of the working type and int64 indices, each (batch, n, k), for k >= 1.

        A missing neighbour, and each of a padded query's, is index -1 with the worst value.
        """

    def radius(
        self,
        search: Search,
        queries: Array,
        corpus: Array,
        query_lengths: Array | None,
        corpus_lengths: Array | None,
        r: float,
        max_matches: int,
        prepared: Any = None,
    ) -> tuple[Array, Array, Array]:
        """Values, int64 indices and batch * n + 1 int64 offsets of the rows at least as near as `r`.

        `r` is not NaN, and is first rounded to the working type. Raises `TooManyMatches`.
        """
