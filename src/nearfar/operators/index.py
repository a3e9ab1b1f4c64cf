"""A corpus that is prepared once and searched many times."""

from functools import partial
from typing import Any

from nearfar.engines.job import Shape
from nearfar.frameworks.dispatch import framework_of
from nearfar.frameworks.frames import check_labels, labels_of
from nearfar.frameworks.searching import Preparations
from nearfar.operators.measures import named_measure
from nearfar.operators.search import MAX_MATCHES, adopt_sides
from nearfar.operators.search_calls import Matches, Neighbours, SearchCall
from nearfar.operators.search_plans import neighbour_count, plan_search, radius_limits


class Index:
    """A copy of `corpus` (..., m, d), prepared for repeated searches by one metric.

    Results have the same bits as those of `knn` and `radius`, and are differentiable in the queries.
    """

    def __init__(self, corpus: Any, metric: str | None = None, **params: Any) -> None:
        self._metric, self._params, self._measure = metric, params, named_measure(metric, params)
        framework = framework_of(corpus)
        given, corpus = corpus, framework.adopt(corpus, "corpus")
        self._labels = None if given is corpus else labels_of(given, corpus)
        sides = (corpus.shape, corpus.shape), (corpus.dtype, corpus.dtype)
        plan = plan_search(framework, self._measure, *sides, framework.widest_float(corpus), True, ("corpus",) * 2)
        self._corpus, self._kept = framework.owned(corpus), Preparations()
        framework.prepare(plan.search, self._corpus.reshape(plan.corpus), self._kept)

    @property
    def shape(self) -> Shape:
        """The corpus's."""
        return tuple(self._corpus.shape)

    def __repr__(self) -> str:
        return f"<Index of {self._corpus.dtype} rows of shape {self.shape}, by {self._measure.metric.name}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy prepares its corpus again, as what an engine has prepared suits only this machine."""
        return partial(Index, **self._params), (self._corpus, self._metric), {"_labels": self._labels}

    def _call(self, given: Any) -> SearchCall:
        framework, queries, corpus = adopt_sides(given, self._corpus, ("queries", "corpus"))
        if self._labels is not None:
            check_labels(labels_of(given, queries), self._labels, ("queries", "corpus"))
        return SearchCall(framework, self._measure, queries, corpus)

    def knn(self, queries: Any, *, k: int) -> Neighbours:
        """`nearfar.knn` of the queries (..., n, d) in this corpus."""
        return self._call(queries).knn(neighbour_count(k), self._kept)

    def radius(self, queries: Any, *, r: float, max_matches: int = MAX_MATCHES) -> Matches:
        """`nearfar.radius` of the queries (..., n, d) in this corpus."""
        return self._call(queries).radius(radius_limits(r, max_matches), self._kept)
