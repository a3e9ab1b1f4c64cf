"""Paths that the plans choose only for particular sizes, data or numbers of threads."""

import tracemalloc

import numpy as np
import pytest

import nearfar as nf
from nearfar.engines.cpu import all_pairs, all_pairs_plans, threads, turns
from nearfar.testing import OPERATORS, Backend

BACKEND = Backend("torch", "cpu")


@pytest.fixture(autouse=True)
def fresh_plans(poisoned):
    all_pairs._launch.cache_clear()
    yield
    all_pairs._launch.cache_clear()


@pytest.mark.parametrize("team_size", [1, 3, 16])
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_any_number_of_threads(monkeypatch, team_size, metric):
    monkeypatch.setattr(threads, "team_size", lambda cycles: team_size)
    random = np.random.default_rng(team_size)
    for batch, n, m, d in [((), 413, 259, 27), ((), 5, 2111, 40), ((), 2111, 5, 3), ((7,), 53, 47, 30)]:
        x, y = random.standard_normal((*batch, n, d)), random.standard_normal((*batch, m, d))
        BACKEND.check(OPERATORS["cdist"], x, y, metric=metric)
        BACKEND.check(OPERATORS["cdist"], x[..., :413, :], metric=metric)
        BACKEND.check(OPERATORS["pdist"], x[..., :413, :], metric=metric)


def test_gradients_with_many_turns_are_summed_in_copies(monkeypatch):
    monkeypatch.setattr(turns, "LONGEST_TURNS", 2)
    x, y = np.random.default_rng(0).standard_normal((2, 1300, 5))
    BACKEND.check(OPERATORS["cdist"], x, y[:500])
    BACKEND.check(OPERATORS["pdist"], x)


@pytest.mark.parametrize("blocks", range(1, 7))
def test_a_triangle_of_any_size_keeps_its_turns(monkeypatch, blocks):
    monkeypatch.setattr(all_pairs_plans, "_COLUMN_BYTES", 0)  # the smallest blocks
    BACKEND.check(OPERATORS["pdist"], np.random.default_rng(0).standard_normal((2, 24 * blocks - 1, 5)))


def test_rows_too_long_to_pack(monkeypatch):
    monkeypatch.setattr(all_pairs_plans, "_SCRATCH_BYTES", 1000)
    x, y = np.random.default_rng(0).standard_normal((2, 40, 70))
    BACKEND.check(OPERATORS["cdist"], x, y)
    BACKEND.check(OPERATORS["cdist"], x, metric="cosine")


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "cosine"])
def test_a_product_that_fails_only_in_later_rows(metric):
    random = np.random.default_rng(0)
    x, y = random.standard_normal((2, 500, 40))
    x[300:], y[100:] = (50 + 1e-3 * random.standard_normal((count, 40)) for count in (200, 400))
    x[450], y[3], y[200] = 0, 0, x[400]
    assert BACKEND.check(OPERATORS["cdist"], x, y, metric=metric)[400, 200] == 0


@pytest.mark.parametrize("close_rows", [20, 300], ids=["listed", "too many to list"])
def test_close_pairs_in_a_backward_product(close_rows):
    random = np.random.default_rng(0)
    x, y = 100 + random.standard_normal((2, 450, 33))
    y[:close_rows] = x[0] + 1e-3 * random.standard_normal((close_rows, 33))
    x[:close_rows], y[-1] = y[:close_rows] + 1e-4, x[-1]
    # Only the close pairs have a gradient, so their errors cannot hide among the others' terms.
    upstream = np.zeros((450, 411))
    upstream[:close_rows, :close_rows] = 1
    BACKEND.check(OPERATORS["cdist"], x, y[:411], upstream=upstream)
    BACKEND.check(OPERATORS["cdist"], x, y)
    BACKEND.check(OPERATORS["pdist"], y)


@pytest.mark.parametrize(("n", "m", "d"), [(3, 4, 5003), (100, 97, 4200)])
def test_backward_cuts_long_rows_into_pieces(n, m, d):
    random = np.random.default_rng(0)
    BACKEND.check(OPERATORS["cdist"], random.standard_normal((n, d)), random.standard_normal((m, d)))
    BACKEND.check(OPERATORS["pdist"], random.standard_normal((2, min(n, 7), d)))


def test_expanded_inputs_are_not_spelt_out():
    x, y = (np.broadcast_to(np.ones(shape, np.float32), (256, 300, 300)) for shape in [(256, 300, 1), (256, 1, 300)])
    nf.paired(x[:, :2, :2], y[:, :2, :2], axis=0)
    tracemalloc.start()
    out = nf.paired(x, y, axis=0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert not out.any()
    assert peak < x.nbytes / 20
