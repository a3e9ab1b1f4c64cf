"""Inputs that other libraries get wrong, with their right answers. Small ones are repeated among many rows."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import nearfar as nf
from nearfar.testing import OPERATORS, to_float64
from nearfar.testing.data import clustered
from nearfar.testing.records import sample

pytestmark = pytest.mark.usefixtures("poisoned")

PAIRED, COSINE, NORM, CDIST, PDIST = (
    OPERATORS[name] for name in ("paired", "cosine_similarity", "vector_norm", "cdist", "pdist")
)
AT = 137  # where a hard row goes among the ordinary ones


def among_rows(row, seed, width=None):
    """400 ordinary rows and this one, padded with zeros to the width."""
    rows = np.random.default_rng(seed).uniform(1, 9, (400, width or len(row)))
    rows[AT] = np.pad(np.array(row, float), (0, rows.shape[1] - len(row)))
    return rows


def every_way(backend, x, y, dtype="float32", **keywords):
    """One pair's value from each operator: alone, among many rows, and among many wide ones."""

    def call(operator, *arrays):
        return to_float64(backend.call(operator, *(backend.array(array, dtype) for array in arrays), **keywords))

    values = [call(PAIRED, x, y), call(CDIST, [x], [y])[0, 0], call(CDIST, [x, y])[0, 1], call(PDIST, [x, y])[0]]
    for width in (len(x), max(len(x), 64)):
        xs, ys = among_rows(x, 0, width), among_rows(y, 1, width)
        values += [call(PAIRED, xs, ys)[AT], call(CDIST, xs[:150], ys)[AT, AT]]
        values += [call(PDIST, np.vstack([ys[AT], xs[:150]]))[AT]]
    return np.array(values)


def gradients(backend, operator, *arrays, **keywords):
    """Of the sum of the result."""
    inputs = [backend.array(array) for array in arrays]
    return [to_float64(gradient) for gradient in backend.differentiate(operator, inputs, keywords)[1]]


@pytest.fixture(params=["highest", "high", "medium"])  # the last two allow TF32 and bfloat16 products
def matmul_precision(request):
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(request.param)
    yield
    torch.set_float32_matmul_precision(before)


@pytest.mark.usefixtures("matmul_precision")
def test_a_copy_far_from_the_origin_has_a_zero_diagonal(backend):
    x = np.random.default_rng(0).normal(10, 1, (64, 128))
    assert_array_equal(backend.check(CDIST, x, x).diagonal(), np.zeros(64))
    for metric in ("dot", "cosine"):
        backend.check(CDIST, x, x, metric=metric)


def test_one_column_of_large_neighbours(backend):
    steps = np.arange(30.0)
    x = (1_000_000 + 3 * steps)[:, None]
    for arrays in ((x,), (x, x)):
        assert_allclose(backend.check(CDIST, *arrays), 3 * abs(steps - steps[:, None]), rtol=1e-5)


def test_float64_neighbours_whose_squares_cancel(float64_backend):
    assert_allclose(every_way(float64_backend, [3e8], [3e8 + 1], "float64"), 1, rtol=1e-12)


def test_a_gap_of_a_few_bits(backend):
    assert_allclose(every_way(backend, [1, 1, 1, 1], [1, 1, 1, 1 + 2**-12]), 2**-12, rtol=1e-5)


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "cosine"])
def test_gradients_within_tight_clusters(backend, metric):
    x, y = sample((90, 64), (100, 64), draw=clustered).arrays()
    # Only close pairs count, so that no far pair's term hides their error.
    is_close = CDIST.expected([x, y], {}).values.exact < 1
    assert is_close.any()
    backend.check(CDIST, x, y, metric=metric, upstream=1.0 * is_close)


def test_small_terms_after_large_ones(backend):
    x = np.concatenate([np.full(64, 4096.0), np.ones(1 << 20)])
    for operator, arrays in ((NORM, [x]), (PAIRED, [x, 0 * x]), (CDIST, [[x], [0 * x]]), (PDIST, [[x, 0 * x]])):
        out = backend.call(operator, *(backend.array(array) for array in arrays))
        assert_allclose(to_float64(out), 32783.996, rtol=1e-5)


def test_fifty_million_equal_terms(backend):
    x = backend.array(np.full(50_000_000, 0.1, np.float32))
    assert_allclose(to_float64(backend.call(NORM, x)), 707.1068, rtol=1e-5)
    assert_allclose(to_float64(backend.call(NORM, x[:8_000_000].reshape(-1, 2), axis=0)), 200, rtol=1e-5)


@pytest.mark.parametrize("size", [1e25, 1e-25])
def test_a_norm_whose_square_is_out_of_range(backend, size):
    row = [3 * size, 4 * size]
    assert_allclose(backend.check(NORM, row), 5 * size, rtol=1e-5)
    assert_allclose(backend.check(NORM, among_rows(row, 0), axis=1)[AT], 5 * size, rtol=1e-5)
    assert_allclose(every_way(backend, row, [0, 0]), 5 * size, rtol=1e-5)
    if backend.has_gradients:
        assert_allclose(gradients(backend, NORM, row)[0], [0.6, 0.8], atol=1e-4)
        assert_allclose(gradients(backend, CDIST, among_rows(row, 0), [[0, 0]])[0][AT], [0.6, 0.8], atol=1e-4)


def test_the_cosine_of_huge_vectors(backend):
    assert_allclose(every_way(backend, [3e30, 4e30], [4e30, 3e30], metric="cosine_similarity"), 0.96, atol=1e-5)


def test_the_cosine_of_a_tiny_vector_has_no_epsilon(float64_backend):
    values = every_way(float64_backend, [3, 4], [3e-10, 4e-10], "float64", metric="cosine_similarity")
    assert_allclose(values, 1, rtol=0, atol=1e-12)


def test_the_cosine_of_a_zero_vector(backend):
    assert_allclose(backend.check(COSINE, [[0, 0], [3, 4]], [4, 3]), [0, 0.96], rtol=1e-5)
    for other in ([4, 3], [0, 0]):
        assert_array_equal(every_way(backend, [0, 0], other, metric="cosine_similarity"), 0)
        assert_array_equal(every_way(backend, [0, 0], other, metric="cosine"), 1)
    assert_array_equal(backend.check(CDIST, among_rows([0, 0], 0), metric="cosine")[AT], 1)


def test_similarity_stays_within_one(backend):
    counting = np.tril(np.tile(np.arange(1.0, 65), (64, 1)))  # row n holds 1, ..., n + 1
    for factor in (1, 3, -1):
        values = [backend.check(COSINE, row[: n + 1], factor * row[: n + 1]) for n, row in enumerate(counting)]
        values += [*backend.check(COSINE, counting, factor * counting)]
        values += [*backend.check(CDIST, counting, factor * counting, metric="cosine_similarity").ravel()]
        assert np.abs(values).max() <= 1
        distances = backend.check(CDIST, counting, factor * counting, metric="cosine")
        assert 0 <= distances.min() <= distances.max() <= 2


def test_float16_sums_that_would_overflow(backend):
    assert_allclose(every_way(backend, [20] * 256, [20] * 256, "float16", metric="cosine_similarity"), 1, atol=1e-5)


def test_bfloat16_angles_that_would_tie(torch_backend):
    farther, nearer = (every_way(torch_backend, [1, 0], [1, 2.0**-e], "bfloat16", metric="cosine") for e in (5, 6))
    assert nearer.max() < farther.min()


def test_uint8_differences_that_would_wrap(backend):
    assert_allclose(every_way(backend, [10, 200], [13, 196], "uint8"), 5, rtol=1e-5)
    assert_array_equal(every_way(backend, [10, 200], [13, 196], "uint8", metric="cityblock"), 7)


def test_the_gradient_among_duplicates(torch_backend):
    x = np.repeat([[0.0, 0.0], [3.0, 4.0]], 15, axis=0)
    assert_allclose(torch_backend.check(CDIST, x).sum(), 2250, rtol=1e-5)
    assert_allclose(gradients(torch_backend, CDIST, x)[0], np.repeat([[-18, -24], [18, 24]], 15, axis=0), rtol=1e-4)


def test_an_equal_coordinate_below_p_one(torch_backend):
    x, y = [1, 4, 2], [0, 0, 2]
    assert_allclose(every_way(torch_backend, x, y, p=0.5), 9, rtol=2e-5)
    found = [
        gradients(torch_backend, PAIRED, x, y, p=0.5)[0],
        gradients(torch_backend, PAIRED, among_rows(x, 0), among_rows(y, 1), p=0.5)[0][AT],
        gradients(torch_backend, CDIST, among_rows(x, 0), [y], p=0.5)[0][AT],
        gradients(torch_backend, PDIST, [x, y], p=0.5)[0][0],
    ]
    assert_allclose(found, [[3, 1.5, 0]] * 4, rtol=1e-4)


def test_tied_gaps_share_the_gradient(torch_backend):
    for operator in (PAIRED, CDIST):
        found, _ = gradients(torch_backend, operator, [[2, -2, 1]], [[0, 0, 0]], metric="chebyshev")
        assert_allclose(found, [[0.5, -0.5, 0]], rtol=1e-4)


def test_pdist_of_no_rows(torch_backend):
    out, (gradient,) = torch_backend.differentiate(PDIST, [torch_backend.array(np.zeros((0, 5)))], {})
    assert (out.shape, gradient.shape) == ((0,), (0, 5))


@pytest.mark.parametrize("p", [0, 1, 2, np.inf])
def test_pdist_with_a_nan(backend, p):
    assert_allclose(backend.check(PDIST, [[np.nan, 1], [0, 1], [0, 2]], p=p), [np.nan, np.nan, 1], rtol=1e-5)
    assert np.isnan(every_way(backend, [np.nan, 1], [0, 1], p=p)).all()


@pytest.mark.huge
@pytest.mark.parametrize("one_set", [True, False])
def test_more_results_than_32_bits_can_index(backend, one_set):
    steps = np.arange(46_341.0)
    out = backend.call(CDIST, *(backend.array(steps[:, None]) for _ in range(1 if one_set else 2)))
    for row in (0, 23_170, 46_339, 46_340):
        assert_allclose(to_float64(out[row]), abs(steps - row), rtol=1e-5)


def test_integers_beyond_every_float_count_as_infinite(backend):
    x = backend.array([[3, 4]] * 6)
    with nf.engine(backend.engine):
        assert (nf.vector_norm(x, 10**400), nf.vector_norm(x, -(10**400))) == (4, 3)
        assert (len(nf.radius(x, r=10**400).values), len(nf.radius(x, r=-(10**400)).values)) == (30, 0)


def test_a_complex_norm_that_fits_though_the_moduli_do_not(backend):
    with nf.engine(backend.engine):
        out = nf.vector_norm(backend.array([3e38 + 3e38j] * 2, "complex64"), -1)
    assert float(out) == pytest.approx(3e38 / 2**0.5, rel=1e-5)
