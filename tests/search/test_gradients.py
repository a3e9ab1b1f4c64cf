"""Gradients of a search: accurate, repeatable, and only for the pairs that were returned."""

import numpy as np
import pytest
import torch

import nearfar as nf
from nearfar.frameworks.torch.search import gradients, row_sums
from nearfar.testing import OPERATORS, about, to_float64
from nearfar.testing.dtypes import HALVES, INTEGERS, as_values_of
from nearfar.testing.search_calls import assert_same_bits, check_search, search
from nearfar.testing.search_data import KINDS, drawn

pytestmark = pytest.mark.usefixtures("poisoned")


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "chebyshev"])
def test_every_kind_of_data(torch_backend, metric):
    for kind in KINDS:
        with about(kind):
            check_search(torch_backend, *drawn(kind, 9, 20, 11), gradients=True, metric=metric, k=4)


@pytest.mark.parametrize("pairs", [1, 5, 64, 10_000])
@pytest.mark.parametrize("m", [3, 150])
def test_in_chunks_of_any_size(torch_backend, pairs, m, monkeypatch):
    monkeypatch.setattr(gradients, "chunk_pairs", lambda like: pairs)
    monkeypatch.setattr(row_sums, "_BLOCK", 4)
    queries, corpus = drawn("duplicated", 24, 2 * m, 3)
    check_search(torch_backend, queries, corpus.reshape(2, m, 3), gradients=True, k=4, corpus_lengths=[m, 2])
    check_search(torch_backend, queries.reshape(2, 12, 3), gradients=True, k=2)
    check_search(torch_backend, queries, corpus, gradients=True, r=0.7)


@pytest.mark.parametrize("pairs", [None, 1000])
def test_a_row_that_a_million_queries_share(torch_backend, pairs, monkeypatch):
    if pairs:
        monkeypatch.setattr(gradients, "chunk_pairs", lambda like: pairs)
    count = 300_000 if pairs else 1_000_000
    queries, corpus = torch_backend.array(np.full((count, 1), 0.05)), torch_backend.array([[0.0]]).requires_grad_()
    search(torch_backend, queries, corpus, metric="sqeuclidean", k=1).values.sum().backward()
    assert corpus.grad.item() == pytest.approx(-0.1 * count, rel=1e-5)  # adding in turn is 1% off


def test_the_same_bits_every_time(torch_backend):
    inputs = [torch_backend.array(one).requires_grad_() for one in drawn("normal", 20_000, 7, 3)]

    def derivatives():
        loss = search(torch_backend, *inputs, k=2).values.sin().sum()
        first = torch.autograd.grad(loss, inputs, create_graph=True)
        return *first, *torch.autograd.grad(first[0].square().sum(), inputs)

    assert_same_bits(derivatives(), derivatives())


@pytest.mark.parametrize("limit", [{"k": 9}, {"r": np.inf}], ids=["knn", "radius"])
def test_padding_and_missing_neighbours_get_none(torch_backend, limit):
    queries, corpus = np.ones((2, 6, 2)), np.zeros((2, 3, 2))
    queries[:, 4:] = corpus[0, 1:] = corpus[1] = np.nan
    inputs = [torch_backend.array(one).requires_grad_() for one in (queries, corpus)]
    values = search(torch_backend, *inputs, query_lengths=4, corpus_lengths=[1, 0], **limit).values
    values.backward(torch.where(values.isfinite(), 2**0.5, torch.nan))
    np.testing.assert_allclose(to_float64(inputs[0].grad)[..., 0], [[1, 1, 1, 1, 0, 0], [0] * 6], rtol=1e-6)
    np.testing.assert_allclose(to_float64(inputs[1].grad)[..., 0], [[-4, 0, 0], [0] * 3], rtol=1e-6)


@pytest.mark.parametrize("dtype", HALVES)
def test_a_half_precision_gradient_is_rounded_once(torch_backend, dtype):
    x, y = drawn("normal", 30, 40, 2)
    check_search(torch_backend, x, dtype=dtype, gradients=True, k=5)
    torch_backend.check(OPERATORS["chamfer"], x, y, dtype=dtype, metric="euclidean")


def test_a_corpus_of_integers():
    queries, corpus = drawn("normal", 6, 9, 3)
    queries = torch.tensor(queries, requires_grad=True)
    for dtype in INTEGERS:
        exact = torch.tensor(as_values_of(corpus, dtype))
        with about(dtype), nf.engine("portable"):
            found = (nf.knn(queries, rows, k=2).values.sum() for rows in (exact.to(getattr(torch, dtype)), exact))
            assert_same_bits(*(torch.autograd.grad(one, queries) for one in found))


def test_results_may_be_written_to(torch_backend):
    queries, corpus = (torch_backend.array(one).requires_grad_() for one in drawn("normal", 6, 9, 3))
    (expected,) = torch.autograd.grad(2 * search(torch_backend, queries, corpus, k=2).values.sum(), queries)
    values, indices = search(torch_backend, queries, corpus, k=2)
    indices.zero_()
    assert_same_bits(torch.autograd.grad(values.mul_(2).sum(), queries), [expected])
