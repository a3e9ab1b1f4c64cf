"""An `Index` owns its corpus, prepares it once, and gives what `knn` and `radius` give."""

import copy
import importlib
import pickle

import numpy as np
import pytest
import torch

import nearfar as nf
from nearfar.testing.search_calls import assert_same_bits
from nearfar.testing.search_data import drawn


@pytest.fixture
def arrays(backend):
    with nf.engine(backend.engine):
        yield [backend.array(one) for one in drawn("normal", 6, 50, 11)]


def test_later_writes_change_nothing(arrays):
    queries, corpus = arrays
    index, expected = nf.Index(corpus), (*nf.knn(queries, corpus, k=3), *nf.radius(queries, corpus, r=4))
    corpus[:] = np.nan
    assert_same_bits((*index.knn(queries, k=3), *index.radius(queries, r=4)), expected)


def test_copies_keep_the_metric(arrays):
    queries, corpus = arrays
    index = nf.Index(corpus, p=2.5)
    assert index.shape == (50, 11)
    assert "(50, 11)" in repr(index)
    for other in (index, copy.deepcopy(index), pickle.loads(pickle.dumps(index))):
        assert_same_bits(other.knn(queries, k=3), nf.knn(queries, corpus, p=2.5, k=3))


@pytest.fixture
def handed(backend, monkeypatch):
    """What the engine prepares, in order, and what its `knn` is handed."""
    module, made, given = importlib.import_module(f"nearfar.engines.{backend.engine}.search"), [], []
    knn = module.knn
    monkeypatch.setattr(module, "prepare", lambda search, corpus: made.append(search.working_type) or len(made))
    monkeypatch.setattr(module, "knn", lambda *arguments: given.append(arguments[6]) or knn(*arguments[:6]))
    return made, given


def test_it_prepares_once(backend, arrays, handed):
    queries, corpus = arrays
    index = nf.Index(corpus)
    assert handed == (["float32"], [])
    index.knn(queries, k=1)
    index.knn(queries.reshape(2, 3, 11), k=2)
    nf.knn(queries[::2], corpus, k=1)  # dense ones would go by address
    assert handed == (["float32"], [1, 1, None])
    if backend.has_gradients:
        handed[1].clear()
        torch.func.vmap(torch.func.grad(lambda row: index.knn(row[None], k=1).values.sum()))(queries)
        torch.compile(lambda rows: index.knn(rows, k=1), fullgraph=True, backend="eager")(queries)
        assert handed == (["float32"], [1, 1])


def test_wider_queries_get_a_preparation_of_their_own(monkeypatch):
    queries, corpus = drawn("normal", 6, 50, 11)
    corpus, made = corpus.astype(np.float32), []
    monkeypatch.setattr("nearfar.engines.portable.search.prepare", lambda search, _: made.append(search.working_type))
    index = nf.Index(corpus)
    with nf.engine("portable"):
        for rows in (queries, queries.astype(np.float32), queries.tolist()):
            assert_same_bits(index.knn(rows, k=2), nf.knn(rows, corpus, k=2))
    assert made == ["float64", "float32"]


def test_only_the_queries_get_gradients(torch_backend):
    queries, corpus = (torch_backend.array(one).requires_grad_() for one in drawn("normal", 6, 50, 11))
    with nf.engine(torch_backend.engine):
        with torch.inference_mode():
            index = nf.Index(corpus)
        (index.knn(queries, k=3).values.sum() + index.radius(queries, r=4).values.sum()).backward()
        direct = nf.knn(queries, corpus, k=3).values.sum() + nf.radius(queries, corpus, r=4).values.sum()
    assert corpus.grad is None
    assert_same_bits([queries.grad], torch.autograd.grad(direct, queries))


def test_refusals():
    with pytest.raises(ValueError, match=r"corpus must have shape \(..., rows, features\), got \(3,\)"):
        nf.Index(np.ones(3))
    with pytest.raises(TypeError, match="corpus must hold real numbers"):
        nf.Index(np.ones((2, 3), complex))
    index = nf.Index(torch.ones(2, 3))
    with pytest.raises(TypeError, match="queries and corpus must be arrays of one framework"):
        index.knn(np.ones((1, 3)), k=1)
    with pytest.raises(ValueError, match="queries and corpus must be on one device, got meta and cpu"):
        index.knn(torch.ones(1, 3, device="meta"), k=1)
    with pytest.raises(ValueError, match=r"same number of features, got shapes \(1, 4\) and \(2, 3\)"):
        index.radius(torch.ones(1, 4), r=1)
    with pytest.raises(ValueError, match="more than max_matches=11"):
        index.radius(torch.ones(6, 3), r=1, max_matches=11)
