"""Checks a search's arguments, and arranges its batch axes as the engines want them.

The corpus keeps its own batch, so it is never repeated. A batch axis that only the queries have is
*folded* into their rows.
"""

import math
import numbers
from dataclasses import dataclass
from typing import Any

from nearfar.engines.job import Array, Shape
from nearfar.engines.search import Search
from nearfar.frameworks.dispatch import Framework, remembered
from nearfar.metrics.catalogue import Measure, nearest_float
from nearfar.operators.plans import aligned, broadcast, check_sets
from nearfar.operators.result_types import resolve_types

# Any larger count is as good as unlimited, and would not fit an engine's integers.
_MOST_MATCHES = 2**62
# One query's results would take 12 TiB.
_MOST_NEIGHBOURS = 2**40


@dataclass(frozen=True, slots=True)
class SearchPlan:
    search: Search
    batch: Shape  # of the result
    n: int
    order: tuple[int, ...]  # the batch axes: first the corpus's own, then the folded ones
    folded: int  # batch items that share one corpus
    query_batch: Shape  # `batch`, or with 1 on the corpus's own axes if all its items share the queries
    queries: Shape  # as the engine takes them, but for a batch of 1 if they are shared
    corpus: Shape
    is_direct: bool  # whether reshaping alone arranges the queries and the results

    def arranged(self, framework: Framework, values: Array, shape: Shape) -> Array:
        """An array with the queries' batch axes and two more, in the engine's order and reshaped."""
        if not self.is_direct:
            rank = len(self.batch)
            whole = framework.xp.broadcast_to(values, (*self.query_batch, *values.shape[-2:]))
            values = framework.permute(whole, (*self.order, rank, rank + 1))
        return values.reshape(shape)

    def restored(self, framework: Framework, found: Array, k: int) -> Array:
        """k entries for each query, from the engine's order to (*batch, n, k)."""
        if self.is_direct:
            return found.reshape((*self.batch, self.n, k))
        rank, split = len(self.batch), found.reshape((*(self.batch[axis] for axis in self.order), self.n, k))
        back = (*(self.order.index(axis) for axis in range(rank)), rank, rank + 1)
        return framework.contiguous(framework.permute(split, back))


@remembered
def plan_search(
    framework: Framework,
    measure: Measure,
    shapes: tuple[Shape, Shape | None],
    dtypes: tuple[Any, Any],
    widest: str,
    screens: bool,
    names: tuple[str, str] = ("queries", "corpus"),
) -> SearchPlan:
    """Without a corpus's shape, the queries are searched for each other."""
    types = resolve_types(framework, *dtypes, None, widest, names)
    check_sets(*shapes, names)
    queries, corpus = tuple(shapes[0]), tuple(shapes[0] if shapes[1] is None else shapes[1])
    query_batch, corpus_batch = aligned(queries[:-2], corpus[:-2])
    batch = broadcast(query_batch, corpus_batch, (queries, corpus), names)
    own = [axis for axis in range(len(batch)) if corpus_batch[axis] != 1]
    order = (*own, *(axis for axis in range(len(batch)) if axis not in own))
    is_shared = all(query_batch[axis] == 1 for axis in own)
    moving = [axis for axis in order if batch[axis] != 1]
    is_direct = moving == sorted(moving) and (is_shared or query_batch == batch)
    count, folded = math.prod(corpus_batch), math.prod([batch[axis] for axis in order[len(own) :]])
    n, d = queries[-2:]
    search = Search(
        measure.metric, measure.params, types.x, types.y or types.x, types.working, shapes[1] is None, screens
    )
    sides = (1 if is_shared else count, folded * n, d), (count, *corpus[-2:])
    return SearchPlan(search, batch, n, order, folded, query_batch if is_shared else batch, *sides, is_direct)


def _whole_number(value: Any, name: str, least: int) -> Any:
    number = value if isinstance(value, int) else _scalar(value)
    # An exported graph's sizes are symbolic.
    if isinstance(number, bool) or not (isinstance(number, int) or type(number).__name__ == "SymInt"):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if number < least:
        raise ValueError(f"{name} must be at least {least}, got {number}")
    return number


def _scalar(value: Any) -> Any:
    """A library's scalar or 0-d array as Python's number."""
    return value.tolist() if getattr(value, "shape", None) == () else value  # `item` would drop a mask


def neighbour_count(k: Any, name: str = "k") -> int:
    count: int = _whole_number(k, name, 1)
    if count > _MOST_NEIGHBOURS:
        raise ValueError(f"{name} must be at most {_MOST_NEIGHBOURS:,}, as each query gets that many; got {count}")
    return count


def radius_limits(r: Any, max_matches: Any) -> tuple[float, int]:
    number = r if isinstance(r, (int, float)) else _scalar(r)
    if not isinstance(number, numbers.Real):
        raise TypeError(f"r must be one real number, got {r!r}")
    if number != number:
        raise ValueError("r must be a real number or an infinity, got nan")
    return nearest_float(number), min(_whole_number(max_matches, "max_matches", 0), _MOST_MATCHES)


def check_lengths_shape(shape: Shape, rows: Shape, name: str) -> None:
    batch = tuple(rows[:-2])
    if len(shape) > len(batch) or any(a != b and a != 1 for a, b in zip(*aligned(tuple(shape), batch), strict=True)):
        raise ValueError(f"{name} must have one length for each batch item, so shape {batch}; got {tuple(shape)}")


def check_second_lengths(corpus: Any, corpus_lengths: Any) -> None:
    if corpus is None and corpus_lengths is not None:
        raise ValueError("corpus_lengths needs a corpus; without one, query_lengths serves both sides")


def check_distance(measure: Measure) -> None:
    if measure.metric.is_similarity:
        raise ValueError(f"metric must be a distance for chamfer, got the similarity {measure.metric.name!r}")
