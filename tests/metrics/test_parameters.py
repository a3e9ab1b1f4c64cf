"""The arrays that metrics take: their forms, their refusals, their gradients, and transforms around them."""

import pickle

import numpy as np
import pytest
import torch

import nearfar as nf
from nearfar.testing import FITTED_METRICS

X, Y = (np.random.default_rng(seed).random((count, 3)) + 0.1 for seed, count in enumerate((5, 4)))


def leaves(*arrays):
    return [torch.tensor(one, requires_grad=True) for one in arrays]


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"metric": "yule"}, ValueError, "one of braycurtis, canberra.*mahalanobis.*got 'yule'"),
        ({"metric": "jensenshannon", "w": [1, 1, 1]}, TypeError, "takes no parameters, got the parameter w"),
        ({"metric": "seuclidean", "VI": np.eye(3)}, TypeError, "takes only V, got the parameter VI"),
        ({"w": [1, 2]}, ValueError, r"w must have shape \(3,\) for 3 features, got \(2,\)"),
        ({"w": 2.0}, ValueError, r"w must have shape \(3,\) for 3 features, got \(\)"),
        ({"w": [1, -2, 1]}, ValueError, r"w must be at least 0 and finite in float64, got -2.0 at \[1\]"),
        ({"w": [1, 1, np.nan]}, ValueError, r"w must be at least 0 and finite in float64, got nan at \[2\]"),
        ({"w": [1, 1j, 1]}, TypeError, "w must hold real numbers"),
        ({"w": torch.ones(3)}, TypeError, "w must be a list, a NumPy array or.*got an array of PyTorch"),
        ({"metric": "seuclidean", "V": [1, 0, 1]}, ValueError, r"V must be above 0, got 0.0 at \[1\]"),
        ({"metric": "mahalanobis", "VI": np.ones(3)}, ValueError, r"VI must have shape \(3, 3\)"),
        ({"metric": "mahalanobis", "VI": np.diag([1, -1, 1])}, ValueError, "VI must be positive semi-definite"),
        (
            {"metric": "mahalanobis", "VI": np.diag([1, np.inf, 1])},
            ValueError,
            r"VI must be finite, got inf at \[1, 1\]",
        ),
    ],
)
def test_refusals(keywords, error, message):
    for call in (
        lambda: nf.cdist(X, Y, **keywords),
        lambda: nf.paired(X, X, **keywords),
        lambda: nf.Index(X, **keywords),
    ):
        with pytest.raises(error, match=message):
            call()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nf.knn(X, Y, "seuclidean", k=1), TypeError, "needs V, which only cdist and pdist estimate"),
        (lambda: nf.pdist(X[None], "mahalanobis"), TypeError, "needs VI.*no batch axes"),
        (lambda: nf.pdist(X[:1], "seuclidean"), ValueError, "V cannot be estimated from 1 rows"),
        (lambda: nf.pdist(X * [1, 0, 1] + 0.1, "seuclidean"), ValueError, r"V, as estimated.*got 0.0 at \[1\]"),
        (lambda: nf.pdist(X[:3], "mahalanobis"), ValueError, "3 rows of 3 have a singular covariance"),
        (lambda: nf.pdist(X[:, [0, 1, 1]], "mahalanobis"), ValueError, "singular covariance"),
        (lambda: nf.pdist(X * [1, np.nan, 1], "mahalanobis"), ValueError, "rows that hold NaN"),
        (lambda: nf.pdist(*leaves(X), "mahalanobis"), TypeError, "neither traced nor differentiated"),
        (lambda: nf.pdist(torch.tensor(X), "mahalanobis", VI=leaves(np.eye(3))[0]), TypeError, "nor differentiated"),
        (lambda: nf.pdist(torch.tensor(X), w=-torch.ones(3)), ValueError, "w must be at least 0 and finite in float64"),
        (lambda: nf.cdist(X, Y[:, :2], w=[1, 1, 1]), ValueError, r"number of features.*\(5, 3\) and \(4, 2\)"),
    ],
)
def test_calls_that_cannot_be_served(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_any_form_of_weights_gives_the_same_result():
    expected = nf.cdist(X, Y, w=np.array([2.0, 0.0, 1.0]))
    for w in ([2, 0, 1], (2.0, 0, True), np.array([1, 0, 2], ">i2")[::-1]):
        np.testing.assert_array_equal(nf.cdist(X, Y, w=w), expected)
        np.testing.assert_allclose(nf.cdist(torch.tensor(X), torch.tensor(Y), w=w), expected, 1e-15)
    np.testing.assert_array_equal(nf.cdist(X, Y, w=None), nf.cdist(X, Y))
    assert nf.cdist(X.astype("float16"), w=np.ones(3)).dtype == np.float32


def test_a_negative_weight_that_cannot_be_read_gives_nan():
    for name in ("cityblock", "chebyshev", "euclidean", "cosine", "hamming"):
        assert nf.pdist(torch.tensor(X), name, w=leaves([1.0, -1.0, 1.0])[0]).isnan().all()


def test_a_weight_beyond_the_working_type_is_refused_or_gives_nan():
    with pytest.raises(ValueError, match=r"finite in float32, got 1e\+40"):
        nf.pdist(X.astype("float32"), "cityblock", w=[1e40, 1, 1])
    assert nf.pdist(torch.tensor(X), "chebyshev", w=leaves([np.inf, 1, 1])[0]).isnan().all()


@pytest.mark.parametrize("metric", ["euclidean", "cityblock", "cosine", "correlation", "canberra", "braycurtis"])
def test_padding_spoils_no_gradient_of_the_weights(metric):
    gradients = []
    for corpus in (Y[:2], np.vstack([Y[:2], [[np.nan, 0, 0], [1, np.inf, 1]]])):
        (w,) = leaves([2.0, 0.5, 1.0])
        with nf.engine("portable"):
            nf.knn(torch.tensor(X), torch.tensor(corpus), metric, k=2, w=w, corpus_lengths=2).values.sum().backward()
        gradients.append(w.grad)
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("name", ["weighted_cosine", "mahalanobis"])
def test_an_index_made_in_inference_mode_is_differentiable_later(name):
    keywords, (queries,) = FITTED_METRICS[name].keywords_for(3), leaves(Y)
    with nf.engine("portable"):
        with torch.inference_mode():
            index = nf.Index(torch.tensor(X), **keywords)
        searches = index.knn(queries, k=2), nf.knn(queries, torch.tensor(X), k=2, **keywords)
    torch.testing.assert_close(*(torch.autograd.grad(found.values.sum(), queries) for found in searches))


def test_an_index_owns_its_parameter_and_serves_wider_queries():
    corpus, w = X.astype("float32"), np.array([2.0, 0.5, 1.0])
    index, expected = nf.Index(corpus, w=w), [nf.knn(one, corpus, w=w, k=2) for one in (Y.astype("float32"), Y)]
    w[:] = 1
    for one in (index, pickle.loads(pickle.dumps(index))):
        np.testing.assert_equal([one.knn(Y.astype("float32"), k=2), one.knn(Y, k=2)], expected)


@pytest.mark.parametrize("name", FITTED_METRICS)
def test_derivatives_of_two_orders_in_both_modes(name):
    """By the array too, where it has one."""
    row = FITTED_METRICS[name]
    keywords = row.keywords_for(3)
    arrays = [keywords.pop(row.array)] if row.array in ("w", "V") else []

    def function(x, y, *array):
        return nf.cdist(x, y, **keywords, **dict(zip([row.array], array, strict=False)))

    inputs = leaves(X, Y, *arrays)
    with nf.engine("portable"):
        assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, fast_mode=True)
        assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


@pytest.mark.parametrize("metric", ["euclidean", "braycurtis"])
@pytest.mark.parametrize("operator", [nf.cdist, nf.paired])
def test_the_cpu_engine_differentiates_by_the_weights(operator, metric):
    gradients = []
    for engine in ("cpu", "portable"):
        w = torch.tensor([2.0, 0.5, 1.0], requires_grad=True)
        with nf.engine(engine):
            operator(torch.tensor(X[:4]).float(), torch.tensor(Y).float(), metric, w=w).sum().backward()
        gradients.append(w.grad)
    torch.testing.assert_close(*gradients)


def test_an_estimated_variance_is_differentiated_too():
    with nf.engine("portable"):
        assert torch.autograd.gradcheck(lambda x: nf.pdist(x, "seuclidean"), leaves(X))


@pytest.mark.parametrize("name", ["jensenshannon", "mahalanobis", "weighted_euclidean", "weighted_correlation"])
def test_vmap_and_compile(name):
    keywords = FITTED_METRICS[name].keywords_for(3)
    x, y = torch.tensor(np.stack([X, X * X])), torch.tensor(Y)

    def function(rows):
        return nf.cdist(rows, y, **keywords)

    expected = function(x)
    torch.testing.assert_close(torch.vmap(function)(x), expected, rtol=1e-13, atol=1e-15)
    compiled = torch.compile(function, backend="aot_eager", fullgraph=name != "mahalanobis")
    torch.testing.assert_close(compiled(x), expected, rtol=1e-13, atol=1e-15)


def test_vmap_over_the_weights():
    x, weights = torch.tensor(X), torch.tensor(Y)
    found = torch.vmap(lambda w: nf.pdist(x, w=w))(weights)
    torch.testing.assert_close(found, torch.stack([nf.pdist(x, w=w) for w in weights]))
