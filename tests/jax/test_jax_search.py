"""Searches on JAX arrays find what they find on NumPy's."""

import gc
import pickle
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import grad, jit, vmap

import nearfar as nf
from nearfar.engines.cpu import search as cpu_search


def lattice(*shape, seed=0):
    """Many ties, and sums that every engine gets exactly."""
    return np.random.default_rng(seed).integers(-2, 3, shape).astype("float32")


def assert_same(found, wanted):
    for one, other in zip(found, wanted, strict=True):
        assert isinstance(one, jax.Array)
        np.testing.assert_array_equal(one, other)


@pytest.mark.parametrize(("metric", "k"), [("sqeuclidean", 12), ("dot", 1)])
def test_ties_nan_infinity_and_padding(backend, small_tiles, metric, k):
    x, y = lattice(2, 7, 3), lattice(2, 11, 3, seed=1)
    y[0, 1, 0], y[0, 2, 0], x[1, 0, 0] = np.nan, np.inf, np.nan
    found = jit(lambda x, y, a, b: nf.knn(x, y, metric, k=k, query_lengths=a, corpus_lengths=b))
    lengths = np.array([7, 4]), np.array([11, 5])
    assert_same(found(x, y, *lengths), found.__wrapped__(x, y, *lengths))


def test_a_set_against_itself_and_an_empty_one(backend):
    x = lattice(9, 2)
    assert_same(nf.knn(jnp.asarray(x), metric="sqeuclidean", k=3), nf.knn(x, metric="sqeuclidean", k=3))
    assert_same(nf.knn(jnp.asarray(x), x[:0], k=2), nf.knn(x, x[:0], k=2))


@pytest.mark.parametrize("axes", [(0, None, 0, None), (None, None, 0, None), (None, 0, None, 0), (0, None, None, 0)])
def test_vmap_with_lengths(axes):
    def search(x, y, a, b):
        return nf.knn(x, y, "sqeuclidean", k=2, query_lengths=a, corpus_lengths=b)

    given = lattice(3, 5, 2), lattice(3, 6, 2, seed=1), np.array([5, 2, 0]), np.array([6, 1, 3])
    arrays = [one[0] if axis is None else one for one, axis in zip(given, axes, strict=True)]
    each = [search(*(one[0 if axis is None else i] for one, axis in zip(given, axes, strict=True))) for i in range(3)]
    assert_same(jit(vmap(search, axes))(*arrays), map(np.stack, zip(*each, strict=True)))


def test_padding_gets_no_gradient_and_spoils_none():
    x, y = np.float32([[0, 0], [np.nan, 0]]), np.float32([[3, 4], [6, 8], [np.nan, np.inf]])
    value, found = jit(jax.value_and_grad(lambda x, y: nf.chamfer(x, y, x_lengths=1, y_lengths=2), (0, 1)))(x, y)
    assert value == 87.5
    assert_same(found, ([[-15, -20], [0, 0]], [[9, 12], [6, 8], [0, 0]]))


def test_a_row_that_many_queries_share_has_an_accurate_gradient(backend):
    x = np.full((300_000, 1), 0.1, "float32")
    found = jit(grad(lambda y, x: nf.knn(x, y, "sqeuclidean", k=1).values.sum()))(np.float32([[0], [9]]), x)
    np.testing.assert_allclose(found, [[-60_000], [0]], rtol=1e-6)


def test_radius_with_batches_and_its_derivatives(backend):
    x, y = lattice(5, 2), lattice(2, 6, 2, seed=1)
    wanted = nf.radius(x, y, "sqeuclidean", r=4, corpus_lengths=[6, 4])

    def total(x):
        found = nf.radius(x, y, "sqeuclidean", r=4, corpus_lengths=[6, 4])
        assert_same(found[1:], wanted[1:])
        return found.values.sum()

    gaps = x[:, None] - np.concatenate([y[0], y[1, :4]])
    counts = (gaps**2).sum(-1, keepdims=True) <= 4
    value, found = jax.value_and_grad(total)(jnp.asarray(x))
    assert value == wanted.values.sum()
    np.testing.assert_array_equal(found, (2 * gaps * counts).sum(1))
    with pytest.raises(ValueError, match="more than max_matches"):
        nf.radius(jnp.asarray(x), y, "sqeuclidean", r=4, max_matches=1)


@pytest.mark.parametrize("transform", [jit, vmap])
def test_radius_is_refused_under_tracing(transform):
    with pytest.raises(ValueError, match="radius cannot run under jit, vmap"):
        transform(lambda x: nf.radius(x, r=1))(jnp.asarray(lattice(2, 3, 2)))


def test_an_index_prepares_once_and_is_not_kept_alive(monkeypatch):
    x, y = lattice(3, 2), lattice(3000, 2, seed=1)
    index, wanted = nf.Index(jnp.asarray(y), "sqeuclidean"), nf.knn(x, y, "sqeuclidean", k=2)
    copy, given, knn = pickle.loads(pickle.dumps(index)), [], cpu_search.knn
    monkeypatch.setattr(cpu_search, "knn", lambda *arguments: given.append(arguments[6]) or knn(*arguments))
    assert_same(index.knn(x, k=2), wanted)
    assert_same(jit(vmap(lambda row, index=index: index.knn(row[None], k=2)))(x), (one[:, None] for one in wanted))
    assert given[0] is given[1] is not None
    assert_same(copy.radius(x, r=0), nf.radius(x, y, "sqeuclidean", r=0))
    kept = weakref.ref(index._kept)
    del index
    gc.collect()
    assert kept() is None


def test_an_index_built_inside_jit_follows_its_corpus():
    search = jit(lambda x, y: nf.Index(y, "sqeuclidean").knn(x, k=2))
    for seed in (1, 2):
        x, y = lattice(3, 2), lattice(3000, 2, seed=seed)
        assert_same(search(x, y), nf.knn(x, y, "sqeuclidean", k=2))


def test_an_index_of_numpy_rows_serves_one_trace_after_another():
    x, index = lattice(3, 2), nf.Index(lattice(8, 2, seed=1), "cityblock", w=[1, 2])
    for k in (1, 2):
        assert_same(jit(lambda x, k=k: index.knn(x, k=k))(x), index.knn(x, k=k))


def test_progress_changes_nothing():
    x = lattice(9, 2)
    search = lambda x: nf.knn(x, metric="sqeuclidean", k=3, progress=True)  # noqa: E731
    for found in (search(jnp.asarray(x)), jit(search)(x)):
        assert_same(found, search(x))
