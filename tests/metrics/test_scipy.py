"""SciPy as the reference for its own metrics, and the few inputs on which we differ."""

from decimal import Decimal, localcontext

import numpy as np
import pytest
from scipy.spatial import distance

import nearfar as nf
from nearfar.testing import FITTED_METRICS, METRICS, OPERATORS

PLAIN = ("correlation", "canberra", "braycurtis", "hamming", "jaccard", "rogerstanimoto")
CALLS = {name: METRICS[name].keywords for name in PLAIN} | {
    name: row.keywords_for(7)
    for name, row in FITTED_METRICS.items()
    if name not in ("weighted_cosine_similarity", "weighted_p0")
}


def sparse_rows(count, seed):
    random = np.random.default_rng(seed)
    return random.random((count, 7)) * (random.random((count, 7)) < 0.7) + np.eye(7)[0] * 0.25


@pytest.mark.parametrize("name", CALLS)
def test_cdist_pdist_and_our_reference_agree_with_scipy(name):
    x, y, keywords = sparse_rows(19, 0), sparse_rows(23, 1), CALLS[name]
    expected = distance.cdist(x, y, **keywords)
    np.testing.assert_allclose(nf.cdist(x, y, **keywords), expected, 1e-12, 1e-14)
    np.testing.assert_allclose(nf.pdist(x, **keywords), distance.pdist(x, **keywords), 1e-12, 1e-14)
    np.testing.assert_allclose(OPERATORS["cdist"].expected([x, y], keywords).values.exact, expected, 1e-12, 1e-14)


@pytest.mark.parametrize("metric", ["seuclidean", "mahalanobis"])
def test_variances_are_estimated_from_the_rows_as_scipy_does(float64_backend, metric):
    x, y = sparse_rows(19, 0) * np.logspace(-6, 6, 7), sparse_rows(23, 1) * np.logspace(-6, 6, 7)
    first, second = (float64_backend.array(one, "float64") for one in (x, y))
    for found, expected in (
        (float64_backend.call(OPERATORS["cdist"], first, second, metric=metric), distance.cdist(x, y, metric)),
        (float64_backend.call(OPERATORS["cdist"], first, first, metric=metric), distance.cdist(x, x, metric)),
        (
            float64_backend.call(OPERATORS["cdist"], first, metric=metric),
            distance.squareform(distance.pdist(x, metric)),
        ),
        (float64_backend.call(OPERATORS["pdist"], first, metric=metric), distance.pdist(x, metric)),
    ):
        np.testing.assert_allclose(found.tolist(), expected, 1e-11)


@pytest.mark.parametrize("metric", ["hamming", "jaccard"])
@pytest.mark.parametrize("dtype", ["bool", "int64"])
def test_truth_values_and_labels(metric, dtype):
    x = np.random.default_rng(0).integers(0, 3, (21, 37)).astype(dtype)
    np.testing.assert_allclose(nf.pdist(x, metric), distance.pdist(x, metric), 1e-7)


@pytest.mark.parametrize(
    ("metric", "x", "y", "expected"),
    [
        ("correlation", [0.1, 0.1, 0.1], [1, 2, 4], 1),  # SciPy has NaN for these three
        ("correlation", [0, 0, 0], [0, 0, 0], 1),
        ("braycurtis", [0, 0, 0], [0, 0, 0], 0),
        ("braycurtis", [1, 2, 0], [-1, -2, 0], np.inf),
        ("braycurtis", [1.5e308, 1.5e308], [1.5e308, -0.5e308], 0.5),
        ("canberra", [0, 0, 1], [0, 2, 3], 1.5),
        ("canberra", [1.5e308, 1.5e308], [0.5e308, -1e308], 1.5),
        ("hamming", [np.nan, np.inf, 0, 1], [np.nan, np.inf, -0.0, 1], 0.25),
        ("jaccard", [0, 0, 0], [0, 0, 0], 0),
        ("jaccard", [2, 3, 0], [5, 0, 0], 0.5),
        ("jensenshannon", [1, 0], [0, 7], np.sqrt(np.log(2))),
        ("jensenshannon", [0, 0], [1, 1], np.inf),
        ("jensenshannon", [2, -1], [1, 1], np.inf),
    ],
)
def test_edges(float64_backend, metric, x, y, expected):
    first, second = (float64_backend.array([one], "float64") for one in (x, y))
    for name in ("paired", "cdist"):
        assert float64_backend.call(OPERATORS[name], first, second, metric=metric).item() == pytest.approx(
            expected, 1e-14, 0
        )


def test_a_row_that_is_constant_where_it_has_weight_is_a_zero_vector():
    assert nf.paired([0.1, 0.1, 0.1, 9], [1, 2, 4, 8], "correlation", w=[0.3, 1.7, 0.9, 0]) == 1


def test_jensenshannon_of_nearly_proportional_rows():
    x = np.random.default_rng(0).random(9)
    y = 3.7 * x
    with localcontext(prec=70):
        p, q = ([Decimal(one) / sum(map(Decimal, row)) for one in row] for row in (x, y))
        exact = sum(
            (a * (2 * a / (a + b)).ln() + b * (2 * b / (a + b)).ln()) / 2 for a, b in zip(p, q, strict=True)
        ).sqrt()
    assert 0 < exact < 1e-16
    assert nf.paired(x, y, "jensenshannon") == pytest.approx(float(exact), 1e-12, 0)


def test_mahalanobis_takes_a_singular_or_unsymmetric_matrix():
    x, mixing = sparse_rows(9, 0), sparse_rows(7, 1)
    for matrix in (mixing[:3].T @ mixing[:3], mixing.T @ mixing + mixing - mixing.T):
        np.testing.assert_allclose(
            nf.pdist(x, "mahalanobis", VI=matrix), distance.pdist(x, "mahalanobis", VI=matrix), 1e-12
        )


@pytest.mark.parametrize("name", ["correlation", "jensenshannon", "mahalanobis"])
def test_rows_that_are_prepared_in_blocks_keep_their_bits(name):
    x = np.tile(sparse_rows(100, 0), (2, 100, 1))
    out = nf.knn(x, x[0, :9], k=9, **CALLS[name]).values.reshape(200, 100, 9)
    np.testing.assert_array_equal(out, np.broadcast_to(out[0], out.shape))
    assert not out[0, :9, 0].any()


def test_weighted_braycurtis_of_subnormal_rows():
    assert nf.paired([5e-324, 0], [0, 0], "braycurtis", w=[0.1, 1]) == 1


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_jensenshannon_of_proportional_rows_is_zero(backend, dtype):
    counts = np.random.default_rng(0).integers(0, 1000, (5, 37))
    x, y = (backend.array(one, dtype) for one in (counts, counts * np.array([[3], [7], [1001], [0.75], [4097]])))
    assert not backend.call(OPERATORS["paired"], x, y, metric="jensenshannon").any()


@pytest.mark.parametrize(
    "keywords", [{"w": [0.01, 0]}, {"metric": "seuclidean", "V": [100, 1e300]}, {"metric": "cityblock", "w": [0.1, 0]}]
)
def test_a_small_weight_brings_back_a_gap_that_overflows(keywords):
    assert nf.paired([1.5e308, 1e308], [-1.5e308, -1e308], **keywords) == pytest.approx(3e307, 1e-14)


@pytest.mark.parametrize("seed", range(5))
def test_mahalanobis_takes_the_pseudo_inverse_for_constant_columns(seed):
    x = np.random.default_rng(seed).standard_normal((40, 10))
    x[:, [3, 6]] = 0, 2.0**40
    inverse = np.linalg.pinv(np.cov(x.T))
    np.testing.assert_allclose(
        nf.pdist(x, "mahalanobis", VI=inverse), distance.pdist(x, "mahalanobis", VI=inverse), 1e-12
    )


def test_a_large_column_that_mahalanobis_ignores_hides_no_other():
    x = np.array([[0.25, 1.7e18], [0.375, 3e30]], np.float32)
    assert nf.pdist(x, "mahalanobis", VI=np.diag([1, 0])) == 0.125
