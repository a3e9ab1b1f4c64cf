"""Paths of the CPU engine that only many blocks, or particular numbers of threads, reach."""

import numpy as np
import pytest

import nearfar as nf
from nearfar.engines.cpu import logsumexp, logsumexp_plans, threads
from nearfar.testing import Backend, to_float64
from nearfar.testing.data import clustered
from nearfar.testing.dtypes import rounded
from nearfar.testing.logsumexp import LOGSUMEXP_OF_FOUR as OPERATOR
from nearfar.testing.records import sample

pytestmark = pytest.mark.usefixtures("poisoned")

BACKEND = Backend("torch", "cpu")
EUCLIDEAN = {"metric": "euclidean"}


def arrays_for(batch, n, m, d, **options):
    x, y = sample((*batch, n, d), (*batch, m, d), **options).arrays("float32")
    bias = sample((*batch, m)).arrays("float32")[0]
    bias[..., m // 3 : m // 2] = -np.inf
    return [x, y, np.array(-1.5), bias]


@pytest.mark.parametrize(
    ("batch", "n", "m", "d"),
    [
        ((), 413, 259, 27),
        ((), 301, 1111, 2),
        ((), 5, 4111, 17),
        ((), 4111, 5, 3),
        ((3,), 109, 203, 9),
        ((), 13, 40, 2100),
    ],
)
def test_any_number_of_threads(monkeypatch, batch, n, m, d):
    arrays = arrays_for(batch, n, m, d)
    expected = OPERATOR.expected(arrays, EUCLIDEAN)
    for team_size in (1, 3, 16):
        monkeypatch.setattr(threads, "team_size", lambda cycles, size=team_size: size)
        BACKEND.check_inputs(OPERATOR, list(map(BACKEND.array, arrays)), EUCLIDEAN, expected)


@pytest.mark.parametrize(("n", "m"), [(1, 300_000), (300_000, 1)])
def test_thin_work_is_shared_and_its_gradient_summed_in_copies(monkeypatch, n, m):
    teams, run = [], threads.run
    monkeypatch.setattr(threads, "team_size", lambda cycles: 4)
    monkeypatch.setattr(threads, "run", lambda *call: teams.append((call[1], call[3][0])) or run(*call))
    BACKEND.check(OPERATOR, *arrays_for((), n, m, 2), **EUCLIDEAN)
    assert all(size == 4 and tasks >= 16 for size, tasks in teams[:3])


def test_rows_that_backward_cuts_into_pieces():
    BACKEND.check(OPERATOR, *arrays_for((), 13, 40, 2100), metric="sqeuclidean")


def test_backward_finds_the_same_exponents_with_other_threads(monkeypatch):
    """On tight clusters the product fails in some blocks and not in others, and the two ways round differently."""
    x, y, _, bias = arrays_for((), 500, 700, 40, draw=clustered)
    x[:200], y[:300] = (rounded(array, "float32") for array in sample((200, 40), (300, 40)).arrays())
    leaf = BACKEND.array(bias).requires_grad_()
    monkeypatch.setattr(threads, "team_size", lambda cycles: 1)
    out = nf.logsumexp(BACKEND.array(x), BACKEND.array(y), "euclidean", scale=-1e9, bias=leaf)
    monkeypatch.setattr(threads, "team_size", lambda cycles: 5)
    out.sum().backward()
    assert to_float64(leaf.grad).sum() == pytest.approx(500, rel=1e-6)


def test_every_shape_of_grid_keeps_its_turns(monkeypatch):
    monkeypatch.setattr(logsumexp_plans, "block_shape", lambda job, sizes: (2, 3))
    monkeypatch.setattr(threads, "team_size", lambda cycles: 2)
    for rows, columns in [(1, 5), (5, 1), (4, 4), (7, 3), (3, 7), (6, 3), (11, 4)]:
        x, y, scale, bias = arrays_for((2,), 2 * rows - 1, 3 * columns - 1, 13)
        BACKEND.check(OPERATOR, x, y, scale, bias, **EUCLIDEAN)
    logsumexp._launch.cache_clear()
