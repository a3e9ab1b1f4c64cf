"""The records of the searches.

A reference picks its neighbours in float64, so samples hold no near ties; `neighbours.Truth` checks
data that does. They also have six queries or more, which keeps them on one CPU kernel for each metric.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from nearfar.testing.contract import Expected, ExpectedValues
from nearfar.testing.dtypes import Floats
from nearfar.testing.metrics import METRICS
from nearfar.testing.native import Arrays
from nearfar.testing.neighbours import Truth
from nearfar.testing.records import Operator, Refusal, Sample, sample
from nearfar.testing.reference import upstream_for


def expected_neighbours(truth: Truth, indices: Floats, upstream: Floats | None = None) -> Expected:
    """Of the values that belong to these indices of `knn`."""
    upstream = upstream_for(indices.shape) if upstream is None else upstream
    is_found = indices >= 0
    found = truth.expected(np.flatnonzero(is_found) // indices.shape[-1], indices[is_found], upstream[is_found])
    exact, error_scale = np.full(indices.shape, truth.sign * np.inf), np.zeros(indices.shape)
    exact[is_found], error_scale[is_found] = found.values.exact, found.values.error_scale
    return Expected(ExpectedValues(exact, error_scale), upstream, found.gradients)


def _first(truth: Truth, k: int) -> Floats:
    ranking = np.pad(truth.ranking()[:, :k], ((0, 0), (0, max(k - truth.counts.shape[1], 0))))
    return np.where(np.arange(k) < truth.counts.sum(-1, keepdims=True), ranking, -1).reshape(*truth.shape, k)


def _knn(arrays: Any, upstream: Any, k: int, **keywords: Any) -> Expected:
    truth = Truth(*arrays, **keywords)
    return expected_neighbours(truth, _first(truth, k), upstream)


def _radius(arrays: Any, upstream: Any, r: float, **keywords: Any) -> Expected:
    truth = Truth(*arrays, **keywords)
    ranking, matches = truth.ranking(), truth.counts & (truth.sign * truth.pairs.exact <= truth.sign * r)
    rows, places = np.nonzero(np.take_along_axis(matches, ranking, -1))
    return truth.expected(rows, ranking[rows, places], upstream)


@np.errstate(all="ignore")
def _one_way(truth: Truth, upstream: Floats) -> Expected:
    indices = _first(truth, 1)
    is_found = indices >= 0
    weights = is_found / is_found.sum(-2, keepdims=True)
    nearest = expected_neighbours(truth, indices, weights * upstream[..., None, None])
    means = (
        (np.where(is_found, one, 0.0) * weights).sum((-2, -1)) + (0.0 if indices.shape[-2] else np.nan)
        for one in (nearest.values.exact, nearest.values.error_scale)
    )
    return replace(nearest, values=ExpectedValues(*means))


def _chamfer(
    arrays: Arrays,
    upstream: Any,
    metric: str = "sqeuclidean",
    p: Any = None,
    x_lengths: Any = None,
    y_lengths: Any = None,
    **params: Any,
) -> Expected:
    x, y = arrays
    upstream = upstream_for(np.broadcast_shapes(x.shape[:-2], y.shape[:-2])) if upstream is None else upstream
    there = _one_way(Truth(x, y, metric, p, x_lengths, y_lengths, **params), upstream)
    back = _one_way(Truth(y, x, metric, p, y_lengths, x_lengths, **params), upstream)

    def added(first: Any, second: Any) -> Any:
        exact, error_scale = np.asarray(first.exact + second.exact), np.asarray(first.error_scale + second.error_scale)
        return replace(first, exact=exact, error_scale=error_scale)

    return Expected(
        added(there.values, back.values), upstream, tuple(map(added, there.gradients, back.gradients[::-1]))
    )


def _two_sets(first: str, second: str) -> tuple[Sample, ...]:
    """Given the names of their lengths."""

    def padded(x: Any, y: Any, x_lengths: Any, y_lengths: Any) -> Sample:
        return Sample((x, y), {first: x_lengths, second: y_lengths})

    return (
        sample((6, 3), (7, 3)),
        sample((67, 3), (131, 3)),
        sample((9, 19), (35, 19)),
        sample((6, 2100), (7, 2100)),
        sample((21, 10), (18, 10), transposed=True),
        sample((2, 3, 7, 5), (2, 3, 6, 5)),
        sample((2, 1, 7, 5), (3, 6, 5)),
        sample((7, 5), (3, 6, 5)),
        sample((0, 5), (6, 5)),
        sample((6, 5), (0, 5)),
        sample((6, 0), (7, 0)),
        sample((0, 6, 2), (0, 7, 2)),
        padded((4, 7, 3), (4, 9, 3), [7, 0, 3, 2], [2, 9, 9, 0]),
        padded((2, 3, 7, 3), (3, 9, 3), [[7, 0, 3], [1, 5, 6]], [9, 4, 1]),
    )


_SEARCH_LAYOUTS = (
    *_two_sets("query_lengths", "corpus_lengths"),
    sample((7, 3)),
    sample((3, 37, 5), query_lengths=[37, 1, 20]),
)


def _refusals(first: str, second: str, lengths: str, **needed: Any) -> tuple[Refusal, ...]:
    def call(*shapes: Any, **keywords: Any) -> Sample:
        return sample(*(shapes or ((2, 6, 4), (2, 7, 4))), **needed | keywords)

    return (
        Refusal(call(), TypeError, f"{first} must hold real numbers.*complex64", ("complex64", "float32")),
        Refusal(call(), TypeError, f"{second} must hold real numbers.*complex64", ("float32", "complex64")),
        Refusal(call(metric="euclid"), ValueError, "metric must be one of.*got 'euclid'"),
        Refusal(call(metric="cosine", p=2), TypeError, "'cosine' takes only w, got the parameter p"),
        Refusal(call((4,), (2, 4)), ValueError, rf"{first} must have shape \(..., rows, features\), got \(4,\)"),
        Refusal(call((2, 4), ()), ValueError, rf"{second} must have shape \(..., rows, features\), got \(\)"),
        Refusal(call((3, 4), (2, 5)), ValueError, rf"{first} and {second}.*features.*\(3, 4\) and \(2, 5\)"),
        Refusal(call((2, 3, 4), (3, 3, 4)), ValueError, rf"{first} and {second}.*broadcast.*\(2, 3, 4\)"),
        Refusal(call(**{lengths: [1, 2, 3]}), ValueError, rf"{lengths} must have one length.*\(2,\); got \(3,\)"),
    )


def _search_refusals(**needed: Any) -> tuple[Refusal, ...]:
    alone = Refusal(sample((6, 4), corpus_lengths=3, **needed), ValueError, "corpus_lengths needs a corpus")
    return *_refusals("queries", "corpus", "query_lengths", **needed), alone


# These differ from other rows only in how they take a power, which a search leaves to the metric.
_CHEAP_POWERS = ("p0.5", "p1.5", "p3", "p4")

SEARCHES = (
    Operator(
        "knn",
        _knn,
        _SEARCH_LAYOUTS,
        (
            *_search_refusals(k=1),
            Refusal(sample((6, 4), k=0), ValueError, "k must be at least 1, got 0"),
            Refusal(sample((6, 4), k=2.0), TypeError, "k must be an integer, got 2.0"),
            Refusal(sample((6, 4), k=np.array([1, 2])), TypeError, r"k must be an integer, got array\(\[1, 2"),
            Refusal(sample((6, 4), k=np.array(1.5)), TypeError, r"k must be an integer, got array\(1.5"),
            Refusal(sample((6, 4), k=2**70), ValueError, "k must be at most"),
            Refusal(sample((6, 4), k=True), TypeError, "k must be an integer, got True"),
        ),
        {name: {**row.keywords, "k": 3} for name, row in METRICS.items() if name not in _CHEAP_POWERS},
    ),
    Operator(
        "radius",
        _radius,
        _SEARCH_LAYOUTS,
        (
            *_search_refusals(r=1),
            Refusal(sample((6, 4), r=math.nan), ValueError, "r must be a real number or an infinity, got nan"),
            Refusal(sample((6, 4), r="1"), TypeError, "r must be one real number, got '1'"),
            Refusal(sample((6, 4), r=[1] * 6), TypeError, r"r must be one real number, got \[1,"),
            Refusal(sample((6, 4), r=1, max_matches=-1), ValueError, "max_matches must be at least 0, got -1"),
            Refusal(sample((6, 4), r=1, max_matches=None), TypeError, "max_matches must be an integer, got None"),
        ),
        {"euclidean": {"r": 5.0}, "cosine_similarity": {"metric": "cosine_similarity", "r": 0.2}},
        transforms=("backward", "double backward", "forward mode"),
    ),
    Operator(
        "chamfer",
        _chamfer,
        _two_sets("x_lengths", "y_lengths"),
        (
            *_refusals("x", "y", "x_lengths"),
            Refusal(sample((6, 4), (7, 4), metric="dot"), ValueError, "must be a distance.*similarity 'dot'"),
        ),
        {name: METRICS[name].keywords for name in ("sqeuclidean", "cityblock")},
    ),
)
