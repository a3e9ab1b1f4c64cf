"""The contract for the metrics that take an array or only some rows, in every pattern."""

import numpy as np
import pytest

import nearfar as nf
from nearfar.testing import FITTED_METRICS, OPERATORS, Backend, about, available_backends, to_float64
from nearfar.testing.data import clustered, far, tied
from nearfar.testing.dtypes import rounded
from nearfar.testing.records import normal, sample
from nearfar.testing.search_calls import check_search

pytestmark = pytest.mark.usefixtures("poisoned")

PAIRED, CDIST, PDIST = (OPERATORS[name] for name in ("paired", "cdist", "pdist"))
# These two stand on arithmetic that differs with the type. The others' float64 is checked against SciPy.
WITH_REMAINDERS = ("jensenshannon", "mahalanobis")
EVERY_METRIC = pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, "float32") for name in FITTED_METRICS] + [(name, "float64") for name in WITH_REMAINDERS],
)


@pytest.fixture(params=[one for one in available_backends() if one.framework == "torch"], ids=str)
def backend(request, dtype):
    if not request.param.takes(PAIRED, dtype):
        pytest.skip("the device has no float64")
    return request.param


def rows(count, width, seed=0):
    return np.random.default_rng(seed).standard_normal((count, width))


def check(backend, name, dtype, x, y, **options):
    """Of two sets of one shape."""
    row = FITTED_METRICS[name]
    x, y, keywords = row.domain(x), row.domain(y), row.keywords_for(x.shape[-1])
    for operator, arrays in ((PAIRED, (x, y)), (CDIST, (x, y)), (PDIST, (np.concatenate([x, y], -2),))):
        with about(f"{operator.name} of shape {x.shape}"):
            backend.check(operator, *arrays, dtype=dtype, **keywords, **options)


@EVERY_METRIC
def test_values_and_gradients(backend, name, dtype):
    for shape, draw in (
        ((35, 3), normal),
        ((2, 7, 19), far),
        ((17, 70), clustered),
        ((3, 2100 if name != "mahalanobis" else 130), normal),
        ((21, 5), tied),
        ((0, 4), normal),
        ((3, 0), normal),
    ):
        with about(draw.__name__):
            check(backend, name, dtype, *sample(shape, shape, draw=draw).arrays())


@EVERY_METRIC
def test_rows_a_few_roundings_apart(backend, name, dtype):
    for width in (3, 40):
        x = rounded(rows(13, width) * 100 + 30, dtype)
        steps = np.random.default_rng(0).integers(-2, 3, x.shape) * (rows(13, width, seed=1) > 0)
        check(backend, name, dtype, x, x + steps * np.spacing(x.astype(dtype)))


@EVERY_METRIC
def test_rows_of_extreme_size(backend, name, dtype):
    largest = {"float32": 1e24, "float64": 1e280}[dtype] ** (0.5 if "sqeuclidean" in name else 1)
    x, y = rows(13, 11), rows(13, 11, seed=1)
    for row, size in enumerate((largest, 1 / largest)):
        x[[row, row + 4]] *= size
        y[[row, row + 8]] *= size
    check(backend, name, dtype, x, y)


@EVERY_METRIC
def test_nan_and_infinity_spoil_only_their_own_pairs(backend, name, dtype):
    row, x, y = FITTED_METRICS[name], rows(13, 11), rows(13, 11, seed=1)
    x[1, 1], x[8, 0], y[3, -1], y[10, 2], x[5] = np.nan, np.inf, np.nan, np.inf, 0
    check(backend, name, dtype, x, y)
    upstream = 1.0 * np.outer(np.isfinite(x).all(1), np.isfinite(y).all(1))
    backend.check(CDIST, row.domain(x), row.domain(y), dtype=dtype, upstream=upstream, **row.keywords_for(11))


@EVERY_METRIC
def test_a_row_is_at_distance_zero_from_itself_among_any_others(backend, name, dtype):
    row = FITTED_METRICS[name]
    x, keywords = row.domain(rows(40, 70) + 10), row.keywords_for(70)
    whole, few = backend.array(x, dtype), backend.array(np.asfortranarray(x[[31, 2]]), dtype)
    out = to_float64(backend.call(CDIST, whole, few, **keywords))
    assert out[31, 0] == out[2, 1] == (name == "weighted_cosine_similarity")
    square = to_float64(backend.call(CDIST, whole, **keywords))
    np.testing.assert_array_equal(square, square.T)


@pytest.mark.parametrize("dtype", ["float32"])
@pytest.mark.parametrize("name", [*WITH_REMAINDERS, "seuclidean", "weighted_correlation", "weighted_braycurtis"])
def test_searches(backend, name, dtype):
    row = FITTED_METRICS[name]
    queries, corpus = (row.domain(one) for one in sample((9, 19), (70, 19), draw=clustered).arrays())
    keywords = row.keywords_for(19)
    many = check_search(backend, queries, corpus, k=7, gradients=True, **keywords)
    one = check_search(backend, queries[:1], corpus, k=7, **keywords)
    np.testing.assert_array_equal(one.values, many.values[:1])
    check_search(backend, corpus, r=float(np.median(many.values)), **keywords)


@pytest.mark.parametrize("name", FITTED_METRICS)
def test_chamfer_and_logsumexp_follow_from_all_pairs(name):
    row = FITTED_METRICS[name]
    x, y, keywords = row.domain(rows(9, 5)), row.domain(rows(7, 5, seed=1)), row.keywords_for(5)
    pairs = CDIST.expected([x, y], keywords).values.exact
    with nf.engine("portable"):
        np.testing.assert_allclose(nf.logsumexp(x, y, scale=-2, **keywords), np.logaddexp.reduce(-2 * pairs, 1), 1e-11)
        if name != "weighted_cosine_similarity":
            np.testing.assert_allclose(nf.chamfer(x, y, **keywords), pairs.min(0).mean() + pairs.min(1).mean(), 1e-11)


@pytest.mark.parametrize(
    ("shapes", "axes"),
    [
        (((6, 4), (6, 4)), {"axis": 0}),
        (((2, 5, 3), (2, 1, 3)), {"axis": (0, 2), "keepdims": True}),
        (((6,), (6,)), {}),
        (((3, 1, 6), (4, 6)), {}),
    ],
)
@pytest.mark.parametrize("name", ["seuclidean", "mahalanobis"])
def test_an_array_follows_the_reduced_axes(name, shapes, axes):
    keywords = FITTED_METRICS[name].keywords_for(6)
    Backend("torch", "cpu").check(PAIRED, *sample(*shapes).arrays(), **axes, **keywords)
