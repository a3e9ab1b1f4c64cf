"""Batches that broadcast, and batches of unequal size whose padding affects nothing."""

import numpy as np
import pytest
import torch

import nearfar as nf
from nearfar.testing import OPERATORS, to_float64
from nearfar.testing.search_calls import assert_same_bits, check_search, search

pytestmark = pytest.mark.usefixtures("poisoned")

CHAMFER = OPERATORS["chamfer"]
BATCHES = [((), (3,)), ((3,), ()), ((1,), (3,)), ((2, 3), (3,)), ((2, 3), (2, 1)), ((2, 1), (3,)), ((2, 1, 2), (3, 2))]
BATCHES += [((0,), ()), ((), (0,)), ((2, 0), (2, 1))]


def padded(random, batch, rows, fill=np.nan):
    values, lengths = random.standard_normal((*batch, rows, 3)), random.integers(rows + 1, size=batch)
    values[np.arange(rows) >= lengths[..., None]] = fill
    return values, lengths


@pytest.mark.parametrize(("first", "second"), BATCHES, ids=str)
@pytest.mark.parametrize("limit", [{"k": 4}, {"r": 2}], ids=["knn", "radius"])
def test_broadcasts(backend, first, second, limit):
    random = np.random.default_rng(0)
    check_search(backend, random.random((*first, 7, 3)), 3 * random.random((*second, 9, 3)), gradients=True, **limit)
    (queries, query_lengths), (corpus, corpus_lengths) = padded(random, first, 7), padded(random, second, 9)
    lengths = {"query_lengths": query_lengths, "corpus_lengths": corpus_lengths}
    check_search(backend, queries, corpus, gradients=True, **lengths, **limit)
    check_search(backend, queries, gradients=True, query_lengths=query_lengths, **limit)


@pytest.mark.parametrize(("first", "second"), BATCHES, ids=str)
def test_chamfer_averages_over_true_lengths(backend, first, second):
    random = np.random.default_rng(1)
    (x, x_lengths), (y, y_lengths) = padded(random, first, 7), padded(random, second, 9)
    out = backend.check(CHAMFER, x, y, x_lengths=x_lengths, y_lengths=y_lengths)
    np.testing.assert_array_equal(np.isnan(out), (x_lengths == 0) | (y_lengths == 0))


@pytest.mark.parametrize(("n", "m", "d"), [(40, 60, 11), (400, 1500, 3), (100, 3000, 32)])
@pytest.mark.parametrize("fill", [np.nan, 0.0, 1e30])
def test_each_item_is_as_if_alone(backend, n, m, d, fill):
    if backend.engine == "portable":
        n //= 8
    random, ends = np.random.default_rng(2), [(n, m // 2), (n // 2, m), (0, m), (n, 2)]
    queries, corpus = random.standard_normal((4, n, d)), random.standard_normal((4, m, d))
    for item, (query_end, corpus_end) in enumerate(ends):
        queries[item, query_end:] = corpus[item, corpus_end:] = fill
    queries, corpus, lengths = backend.array(queries), backend.array(corpus), np.array(ends).T
    values, indices = search(backend, queries, corpus, k=3, query_lengths=lengths[0], corpus_lengths=lengths[1])
    for item, (query_end, corpus_end) in enumerate(ends):
        alone = search(backend, queries[item, :query_end], corpus[item, :corpus_end], k=3)
        assert_same_bits((values[item, :query_end], indices[item, :query_end]), alone)
        assert (indices[item, query_end:] == -1).all()
        assert (values[item, query_end:] == np.inf).all()


def test_padded_queries_do_not_count_as_matches(backend):
    queries, corpus = backend.array(np.zeros((3, 6, 2))), backend.array(np.zeros((5, 2)))
    found = search(backend, queries, corpus, r=0, query_lengths=[1, 0, 2], max_matches=15)
    assert found.offsets.tolist() == [0] + [5] * 12 + [10] + [15] * 5


def test_lengths_as_users_have_them(backend):
    rows = backend.array(np.random.default_rng(3).random((2, 6, 3)))
    expected = search(backend, rows, k=4, query_lengths=[4, 4])
    spread = backend.array([[4, 9], [4, 9]], "int32")[:, 0]
    for lengths in (4, (4,), np.array([4, 4], np.uint8), np.array([4, 4], ">i8"), torch.tensor([4, 4]), spread):
        assert_same_bits(search(backend, rows, k=4, query_lengths=lengths), expected)


@pytest.mark.parametrize("convert", [list, np.array, torch.tensor])
@pytest.mark.parametrize(
    ("lengths", "error", "message"),
    [
        ([3, 7], ValueError, "y_lengths must lie between 0 and the 6 rows that there are, got 7"),
        ([-1, 2], ValueError, "y_lengths must lie between 0 and the 6 rows that there are, got -1"),
        ([1.0, 2.0], TypeError, "y_lengths must hold integers, got dtype float"),
        ([True, False], TypeError, "y_lengths must hold integers, got dtype bool"),
        ([[1], [2]], ValueError, r"y_lengths must have one length for each batch item, so shape \(2,\); got \(2, 1\)"),
    ],
)
def test_bad_lengths_are_named(backend, convert, lengths, error, message):
    with pytest.raises(error, match=message):
        nf.chamfer(backend.array(np.ones((2, 9, 3))), backend.array(np.ones((2, 6, 3))), y_lengths=convert(lengths))


def test_chamfer_of_a_point_and_two(backend):
    assert backend.call(CHAMFER, backend.array([[0, 0]]), backend.array([[3, 4], [6, 8]])) == 87.5


@pytest.mark.parametrize("lengths", [None, 600])
@pytest.mark.parametrize("distance", [1e37, 1e-37])
def test_chamfer_keeps_its_mean_in_range(backend, distance, lengths):
    x, y = np.zeros((600, 9)), np.eye(1, 9).repeat(6, 0) * distance
    out = backend.call(CHAMFER, backend.array(x), backend.array(y), metric="euclidean", x_lengths=lengths)
    assert to_float64(out) == pytest.approx(2 * distance, rel=1e-5, abs=0)


def test_chamfer_spreads_nan_only_within_its_item(backend):
    x, y = np.random.default_rng(4).random((2, 2, 7, 3))
    x[0, 3, 1] = np.nan
    assert np.isnan(backend.check(CHAMFER, x, y)).tolist() == [True, False]


def test_a_list_of_lengths_ignores_the_default_device():
    rows = torch.tensor([[[0.0], [1.0], [5.0]]])
    with torch.device("meta"):
        indices = nf.knn(rows, k=1, query_lengths=[2]).indices
    assert indices.tolist() == [[[1], [0], [-1]]]


@pytest.mark.parametrize(("first", "second"), BATCHES, ids=str)
@pytest.mark.parametrize("limit", [{"k": 4}, {"r": 1}], ids=["knn", "radius"])
def test_dense_and_strided_arrays_give_the_same_bits(backend, first, second, limit):
    """Small dense ones go by their addresses."""
    random = np.random.default_rng(0)
    strided = [backend.array(random.random((*batch, rows, 6)))[..., :3] for batch, rows in ((first, 7), (second, 9))]
    dense = [backend.array(to_float64(one)) for one in strided]
    for count in (1, 2):
        assert_same_bits(search(backend, *dense[:count], **limit), search(backend, *strided[:count], **limit))
