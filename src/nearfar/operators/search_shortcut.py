"""Sends a small search of dense arrays straight to the CPU engine, as the general route costs more than the kernel."""

import math
from typing import Any, NamedTuple

from nearfar.engines.choice import chosen
from nearfar.engines.cpu.search import Launch, by_address
from nearfar.engines.job import Array, Shape
from nearfar.engines.screens import screens
from nearfar.engines.search import TooManyMatches
from nearfar.frameworks.caching import is_compiling, remembered
from nearfar.frameworks.dispatch import Framework, framework_of
from nearfar.frameworks.replay import REPLAYERS, Replayer
from nearfar.metrics.catalogue import Measure
from nearfar.operators.search_calls import Matches, Neighbours, too_many_matches
from nearfar.operators.search_plans import plan_search

# On either side. More take long enough to hide the general route, and may need streaming.
_MOST_COORDINATES = 1 << 20


class Shortcut(NamedTuple):
    replayer: Replayer
    queries: Array
    corpus: Array
    launch: Launch
    shape: Shape  # of the results, less their last axis

    def knn(self, k: int) -> Neighbours:
        return Neighbours(*self.replayer.on_bare(self.launch.knn, self.queries, self.corpus, k, self.shape))

    def radius(self, limits: tuple[float, int]) -> Matches:
        try:
            return Matches(*self.replayer.on_bare(self.launch.radius, self.queries, self.corpus, *limits))
        except TooManyMatches as error:
            raise too_many_matches(error.count, limits) from None


@remembered
def _launch(framework: Framework, measure: Measure, shapes: Any, dtypes: Any, on: bool) -> tuple[Launch, Shape] | None:
    plan = plan_search(framework, measure, shapes, dtypes, "float64", on)
    if not plan.is_direct or max(math.prod(plan.queries), math.prod(plan.corpus)) > _MOST_COORDINATES:
        return None
    return by_address(plan.search, plan.queries, plan.corpus), (*plan.batch, plan.n)


def shortcut(measure: Measure, queries: Any, corpus: Any) -> Shortcut | None:
    """For a search without lengths, of rows that need no preparation."""
    if is_compiling() or chosen.name not in (None, "cpu"):
        return None
    replayer, rows = REPLAYERS.get(type(queries)), queries if corpus is None else corpus
    if replayer is None or REPLAYERS.get(type(rows)) is not replayer or not replayer.are_bare(queries, rows):
        return None
    shape, dtype = (None, None) if corpus is None else (corpus.shape, corpus.dtype)
    planned = _launch(framework_of(queries), measure, (queries.shape, shape), (queries.dtype, dtype), screens.are_on)
    return None if planned is None else Shortcut(replayer, queries, rows, *planned)
