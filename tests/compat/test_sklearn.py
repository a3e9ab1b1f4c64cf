"""The transformers beside scikit-learn's own."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
import sklearn
from sklearn import neighbors
from sklearn.cluster import DBSCAN
from sklearn.manifold import TSNE, Isomap
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_checks

from nearfar.compat.sklearn import KNeighborsTransformer, RadiusNeighborsTransformer

RANDOM = np.random.default_rng(0)
X, QUERIES = RANDOM.standard_normal((120, 4)), RANDOM.standard_normal((9, 4))
BOTH = pytest.mark.parametrize("kind", [KNeighborsTransformer, RadiusNeighborsTransformer])


def original(ours):
    return getattr(neighbors, type(ours).__name__)(**ours.get_params())


def assert_same_graph(ours, theirs, is_ordered=True):
    assert (type(ours), ours.shape, ours.dtype) == (type(theirs), theirs.shape, theirs.dtype)
    if not is_ordered:
        ours, theirs = ours.sorted_indices(), theirs.sorted_indices()
    np.testing.assert_array_equal(ours.indptr, theirs.indptr)
    np.testing.assert_array_equal(ours.indices, theirs.indices)
    np.testing.assert_allclose(ours.data, theirs.data, rtol=1e-12, atol=1e-15)


@BOTH
def test_scikit_learn_finds_no_fault(kind):
    results = estimator_checks.check_estimator(kind(), on_skip=None)
    assert {result["check_name"] for result in results if result["status"] != "passed"} <= {"check_array_api_input"}
    for name in (
        "dataframe_column_names_consistency",
        "get_feature_names_out_error",
        "transformer_get_feature_names_out",
        "transformer_get_feature_names_out_pandas",
        "param_validation",
        "set_output_transform",
        "set_output_transform_pandas",
        "set_output_transform_polars",
    ):
        getattr(estimator_checks, f"check_{name}")(kind.__name__, kind())


@BOTH
@pytest.mark.filterwarnings("ignore:Parameter p is found in metric_params")
@pytest.mark.parametrize(
    "params",
    [{}, {"mode": "connectivity"}, {"metric": "cosine"}, {"p": 1}, {"metric_params": {"p": 3}}, {"metric": "infinity"}],
    ids=str,
)
def test_graphs_are_scikit_learn_s(kind, params):
    ours = kind(**params)
    theirs = original(ours)
    is_ordered = kind is KNeighborsTransformer or ours.mode == "distance"
    assert_same_graph(ours.fit_transform(X), theirs.fit_transform(X), is_ordered)
    assert_same_graph(ours.transform(QUERIES), theirs.transform(QUERIES), is_ordered)
    np.testing.assert_array_equal(ours.get_feature_names_out(), theirs.get_feature_names_out())


@BOTH
def test_the_configured_sparse_interface_is_followed(kind):
    with sklearn.config_context(sparse_interface="sparray"):
        assert_same_graph(kind().fit_transform(X), original(kind()).fit_transform(X))


@pytest.mark.parametrize("queries", [None, QUERIES], ids=["fitted rows", "other rows"])
def test_the_searches_are_scikit_learn_s(queries):
    ours = KNeighborsTransformer().fit(X)
    for one, other in zip(ours.kneighbors(queries, 3), original(ours).fit(X).kneighbors(queries, 3), strict=True):
        np.testing.assert_allclose(one, other, rtol=1e-12, strict=True)
    ours = RadiusNeighborsTransformer().fit(X)
    for radius in (None, 0.0, np.linspace(0.5, 2, len(X if queries is None else queries))):
        found = (one.radius_neighbors(queries, radius, sort_results=True) for one in (ours, original(ours).fit(X)))
        for rows, their_rows in zip(*found, strict=True):
            assert (rows.dtype, rows.shape) == (their_rows.dtype, their_rows.shape)
            for row, their_row in zip(rows, their_rows, strict=True):
                np.testing.assert_allclose(row, their_row, rtol=1e-12, strict=True)


def test_duplicates_and_the_row_itself_are_explicit_zeros():
    rows = 1e8 + np.array([[0.0, 0], [0, 0], [3, 4]])
    graph = KNeighborsTransformer(n_neighbors=1).fit_transform(rows)
    assert (graph.data.tolist(), graph.indices.tolist()) == ([0, 0, 0, 0, 0, 5], [0, 1, 0, 1, 2, 0])
    graph = RadiusNeighborsTransformer(radius=0).fit_transform(rows)
    assert (graph.data.tolist(), graph.indices.tolist()) == ([0] * 5, [0, 1, 0, 1, 2])


def test_a_radius_is_not_rounded_up_for_float32_rows():
    rows = np.float32([[0], [0.3]])
    ours = RadiusNeighborsTransformer(radius=0.3)
    assert ours.fit_transform(rows).nnz == 2
    assert_same_graph(ours.fit_transform(rows), original(ours).fit_transform(rows))


@pytest.mark.filterwarnings("error::sklearn.exceptions.EfficiencyWarning")
@pytest.mark.parametrize(
    ("transformer", "model"),
    [
        (KNeighborsTransformer(n_neighbors=17), TSNE(perplexity=5, init="random", max_iter=250, random_state=0)),
        (KNeighborsTransformer(n_neighbors=8), Isomap(n_neighbors=8, eigen_solver="dense")),
        (RadiusNeighborsTransformer(radius=2.5), Isomap(n_neighbors=None, radius=2.5, eigen_solver="dense")),
        (RadiusNeighborsTransformer(radius=0.9), DBSCAN(0.9, min_samples=3)),
    ],
    ids=["t-SNE", "Isomap", "Isomap by radius", "DBSCAN"],
)
def test_pipelines_give_the_same_results(transformer, model):
    pipelines = (
        make_pipeline(one, model.set_params(metric="precomputed")) for one in (transformer, original(transformer))
    )
    ours, theirs = (getattr(one, "fit_predict", None) or one.fit_transform for one in pipelines)
    expected = theirs(X)
    assert len(np.unique(expected)) > 2
    np.testing.assert_allclose(ours(X), expected, atol=1e-9)


@BOTH
def test_a_fit_owns_its_rows_and_pickles_them_once(kind):
    rows = X.copy()
    fitted = kind().fit(rows)
    rows[:] = 0
    saved = pickle.dumps(fitted)
    assert len(saved) < 1.5 * X.nbytes
    for one in (fitted, pickle.loads(saved)):
        assert_same_graph(one.transform(QUERIES), kind().fit(X).transform(QUERIES))


@BOTH
def test_frames_are_read_by_their_columns(kind):
    for frame in (pd.DataFrame(X, columns=list("abcd")).astype({"a": "Float64"}), pl.DataFrame(X, list("abcd"))):
        fitted = kind().fit(frame)
        assert list(fitted.feature_names_in_) == list("abcd")
        assert_same_graph(fitted.transform(frame), kind().fit_transform(X))
        with pytest.raises(ValueError, match="same order"):
            fitted.transform(frame[list("bacd")])
    with pytest.raises(ValueError, match="same order"):
        kind().fit(pd.DataFrame(X)).transform(pd.DataFrame(X)[[1, 0, 2, 3]])


@BOTH
@pytest.mark.parametrize(
    ("params", "rows", "error", "message"),
    [
        ({}, np.ma.masked_greater(X, 2), TypeError, "X must be a plain array, got a masked one"),
        ({}, scipy.sparse.csr_array(X), TypeError, "X must be a dense array, got a sparse csr_array"),
        ({}, pd.DataFrame({"a": pd.Categorical([1, 2])}), TypeError, "column 'a' of X must hold real numbers"),
        ({}, pl.DataFrame({"a": [1, None]}), ValueError, "Input X contains NaN"),
        ({"metric": "dot"}, X, ValueError, "metric must be a distance between rows of features, got 'dot'"),
        ({"metric": "precomputed"}, X, ValueError, "metric must be a distance between rows of features"),
        ({"metric": "taxi"}, X, ValueError, "metric must be one of .*cityblock.*got 'taxi'"),
        ({"metric": np.dot}, X, ValueError, "'metric' parameter .* must be an instance of 'str'"),
        ({"metric_params": {"q": 1}}, X, TypeError, "got the parameter q"),
    ],
)
def test_what_cannot_be_fitted_is_named(kind, params, rows, error, message):
    with pytest.raises(error, match=message):
        kind(**params).fit(rows)


def test_more_neighbours_than_rows_are_refused():
    with pytest.raises(ValueError, match="n_neighbors must be at most 5 where the fit had n_samples = 5, got 6"):
        KNeighborsTransformer().fit_transform(X[:5])
    with pytest.raises(ValueError, match="n_neighbors must be at most 4"):
        KNeighborsTransformer().fit(X[:5]).kneighbors()
