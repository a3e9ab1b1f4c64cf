"""A corpus that is prepared once and searched many times."""

from functools import partial
from typing import Any

from nearfar.engines import refusals
from nearfar.engines.job import Array, Shape
from nearfar.frameworks.dispatch import Framework, framework_of, led_by
from nearfar.frameworks.frames import check_labels, labels_of
from nearfar.frameworks.searching import Preparations
from nearfar.metrics.preparation import Preparer
from nearfar.operators.measures import named_measure
from nearfar.operators.prepared_rows import preparer
from nearfar.operators.search import MAX_MATCHES, adopt_sides
from nearfar.operators.search_calls import Matches, Neighbours, WholeSearch
from nearfar.operators.search_plans import SearchPlan, neighbour_count, plan_search, radius_limits


def _owned_parameter(name: str, value: Any) -> Any:
    framework = framework_of(value)
    return value if name == "p" or value is None else framework.owned(framework.adopt(value, name))


class Index:
    """A copy of `corpus` (..., m, d), prepared for repeated searches by one metric.

    Results have the same bits as those of `knn` and `radius`, and are differentiable in the queries.
    """

    def __init__(self, corpus: Any, metric: str | None = None, **params: Any) -> None:
        self._metric, self._measure = metric, named_measure(metric, params, corpus)
        self._params = {name: _owned_parameter(name, value) for name, value in params.items()}
        given, corpus = corpus, led_by(corpus, "corpus", *params.values())
        framework = framework_of(corpus)
        corpus = framework.adopt(corpus, "corpus")
        self._labels = None if given is corpus else labels_of(given, corpus)
        plan = self._plan(framework, corpus, corpus, ("corpus",) * 2)
        if framework.is_concrete(corpus) and refusals.is_on_host(corpus):
            refusals.check_index(corpus)
        self._corpus, self._kept = framework.owned(corpus), Preparations()
        self._prepared: dict[tuple[str, str], tuple[Preparer, Array]] = {}
        rows = self._corpus
        if self._measure.preparation:
            rows = self._prepared_in(framework, rows, plan.search.working_type)[1]
        plan = self._plan(framework, rows, rows, ("corpus",) * 2)
        framework.prepare(plan.search, rows.reshape(plan.corpus), self._kept)

    def _plan(self, framework: Framework, queries: Array, corpus: Array, names: tuple[str, str]) -> SearchPlan:
        sides = (queries.shape, corpus.shape), (queries.dtype, corpus.dtype)
        return plan_search(framework, self._measure, *sides, framework.widest_float(corpus), True, names)

    def _prepared_in(self, framework: Framework, corpus: Array, working_type: str) -> tuple[Preparer, Array]:
        """The metric's own preparation, and the corpus after it. Queries may widen the working type."""
        key = framework.NAME, working_type
        if key in self._prepared:
            return self._prepared[key]
        with framework.lasting():
            prepare = preparer(framework, self._measure, self._params, corpus, working_type)
        rows = framework.owned(prepare(corpus))
        if not self._prepared or framework.is_concrete(rows):  # what a later trace makes must not outlive it
            self._prepared[key] = prepare, rows
        return prepare, rows

    @property
    def shape(self) -> Shape:
        """The corpus's."""
        return tuple(self._corpus.shape)

    def __repr__(self) -> str:
        name = self._metric if self._measure.preparation and self._metric else self._measure.metric.name
        return f"<Index of {self._corpus.dtype} rows of shape {self.shape}, by {name}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy prepares its corpus again, as what an engine has prepared suits only this machine."""
        return partial(Index, **self._params), (self._corpus, self._metric), {"_labels": self._labels}

    def _call(self, given: Any) -> WholeSearch:
        framework, queries, corpus = adopt_sides(given, self._corpus, ("queries", "corpus"))
        if self._labels is not None:
            check_labels(labels_of(given, queries), self._labels, ("queries", "corpus"))
        if self._measure.preparation:
            plan = self._plan(framework, queries, corpus, ("queries", "corpus"))
            prepare, corpus = self._prepared_in(framework, corpus, plan.search.working_type)
            queries = prepare(queries)
        return WholeSearch(framework, self._measure, queries, corpus)

    def knn(self, queries: Any, *, k: int) -> Neighbours:
        """`nearfar.knn` of the queries (..., n, d) in this corpus."""
        return self._call(queries).knn(neighbour_count(k), self._kept)

    def radius(self, queries: Any, *, r: float, max_matches: int = MAX_MATCHES) -> Matches:
        """`nearfar.radius` of the queries (..., n, d) in this corpus."""
        return self._call(queries).radius(radius_limits(r, max_matches), self._kept)
