"""Inputs large enough for every cache block and thread split.

SciPy checks every value. The reference, whose cost is n * m * d, checks the gradients of some rows.
"""

import numpy as np
import pytest
from scipy.spatial import distance
from sklearn.datasets import load_digits

from nearfar.testing import OPERATORS, cases, to_float64
from nearfar.testing.contract import ExpectedGradient, ExpectedValues
from nearfar.testing.data import clustered, far
from nearfar.testing.dtypes import rounded
from nearfar.testing.records import normal, sample
from nearfar.testing.reference import upstream_for

pytestmark = pytest.mark.usefixtures("poisoned")

CDIST, PDIST = OPERATORS["cdist"], OPERATORS["pdist"]
VARIANTS = ("euclidean", "cityblock", "cosine")


def duplicated(random, shapes):
    pool = random.standard_normal((shapes[0][0], shapes[0][1]))
    return [pool[random.integers(len(pool), size=shape[0])] for shape in shapes]


def digits(random, shapes):
    return [random.permutation(load_digits().data)[: shape[0]] for shape in shapes]


TWO_SETS = (
    sample((521, 130), (603, 130)),
    sample((140, 2100), (133, 2100)),
    sample((1100, 3), (1301, 3)),
    sample((3, 70), (9001, 70)),
    sample((9001, 70), (3, 70)),
    sample((270, 130), (301, 130), draw=far),
    sample((270, 130), (301, 130), draw=clustered),
    sample((270, 130), (301, 130), draw=duplicated),
    sample((270, 64), (301, 64), draw=digits),
)
ONE_SET = (sample((521, 130)), sample((1100, 3)), sample((270, 130), draw=clustered), sample((140, 2100)))


def expected_values(exact, metric):
    return ExpectedValues(exact, np.ones_like(exact) if metric == "cosine" else exact)


def some_rows(array):
    return np.unique(np.linspace(0, len(array) - 1, 7).astype(int))


def gradient_of_rows(x, y, upstream, keywords) -> ExpectedGradient:
    """Each of these metrics is symmetric, so this serves either side."""
    return CDIST.expected([x[some_rows(x)], y], keywords, upstream[some_rows(x)]).gradients[0]


def run(case, operator, arrays, upstream):
    inputs = [case.backend.array(array, case.dtype) for array in arrays]
    if not case.backend.has_gradients:
        return to_float64(case.backend.call(operator, *inputs, **case.keywords)), ()
    out, gradients = case.backend.differentiate(operator, inputs, case.keywords, upstream)
    assert all(gradient.isfinite().all() for gradient in gradients)
    return to_float64(out), [to_float64(gradient) for gradient in gradients]


def all_pairs_cases(operators):
    """A tuned engine has blocks for each kind of metric and each lane count. The portable one has one tiling."""
    every = cases(operators, ["float32"], VARIANTS, True) + cases(operators, ["float64"], (), True)
    return [c for c in every if c.backend.engine != "portable" or (c.variant, c.dtype) == ("euclidean", "float32")]


@pytest.mark.parametrize("case", all_pairs_cases([CDIST]), ids=str)
@pytest.mark.parametrize("data", TWO_SETS, ids=lambda data: f"{data.draw.__name__}{data.shapes}")
def test_two_sets(case, data):
    x, y = data.arrays(case.dtype)
    upstream = upstream_for((len(x), len(y)))
    out, gradients = run(case, CDIST, (x, y), upstream)
    expected_values(distance.cdist(x, y, case.variant), case.variant).check(out, case.dtype)
    for gradient, sides in zip(gradients, ((x, y, upstream), (y, x, upstream.T)), strict=True):
        gradient_of_rows(*sides, case.keywords).check(gradient[some_rows(gradient)], case.dtype)


@pytest.mark.parametrize("case", all_pairs_cases([CDIST, PDIST]), ids=str)
@pytest.mark.parametrize("data", ONE_SET, ids=lambda data: f"{data.draw.__name__}{data.shapes}")
def test_one_set(case, data):
    (x,) = data.arrays(case.dtype)
    exact = distance.pdist(x, case.variant)
    upstream = upstream_for(exact.shape)
    both_ways = distance.squareform(upstream)
    if case.operator is CDIST:
        # Unequal shares above and below the diagonal, which sum exactly and so do not cancel.
        exact, upstream = distance.squareform(exact), 0.25 * np.triu(both_ways) + 0.75 * np.tril(both_ways)
    out, (gradient,) = run(case, case.operator, (x,), upstream)
    expected_values(exact, case.variant).check(out, case.dtype)
    gradient_of_rows(x, x, both_ways, case.keywords).check(gradient[some_rows(x)], case.dtype)


@pytest.mark.parametrize("case", cases([CDIST], ["float32"], ["cosine"], needs_gradients=True), ids=str)
def test_many_small_batch_items(case):
    case.check(*sample((64, 50, 4), (64, 20, 4)).arrays())
    case.check(*sample((70_000, 2, 2), (70_000, 3, 2)).arrays())  # more than a GPU grid's second axis holds


MATCHED = (
    ((100_003, 3), -1),
    ((1201, 257), -1),
    ((400_009,), 0),
    ((2, 200_003), -1),
    ((100_003, 3), 0),
    ((3, 70, 41, 37), 1),
)


@pytest.mark.parametrize(
    "case",
    cases([OPERATORS["paired"], OPERATORS["vector_norm"]], ["float32"], ["cosine", "chebyshev"], needs_gradients=True),
    ids=str,
)
@pytest.mark.parametrize(("shape", "axis"), MATCHED, ids=str)
def test_matched_vectors(case, shape, axis):
    arrays = normal(np.random.default_rng(0), [shape] * len(case.operator.layouts[0].shapes))
    case.check(*arrays, axis=axis)


@pytest.mark.parametrize("case", cases([OPERATORS["paired"]], ["float32"], ["dot"], needs_gradients=True), ids=str)
def test_the_gradient_of_a_shared_row_sums_a_million_equal_terms(case):
    x = np.tile(rounded([0.1, 0.7], "float32"), (1 << 20, 1))
    case.check(x, [[1.0, -1.0]], upstream=np.ones(len(x)))


@pytest.mark.parametrize("case", cases([CDIST], ["float32"], ["dot"], needs_gradients=True), ids=str)
def test_the_gradient_of_a_row_sums_many_equal_pairs(case):
    x, y = np.tile([0.1, 0.7], (1 << 18, 1)), [[1.0, -1.0], [0.3, 0.2]]
    case.check(x, y, upstream=np.ones((len(x), 2)))
    case.check(y, x, upstream=np.ones((2, len(x))))
