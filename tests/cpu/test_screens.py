"""Each way of searching, forced on data that the planner would not give it, against no screen at all."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nearfar.engines.cpu import host, search, threads
from nearfar.engines.cpu.search import corpora, plans, scan, tree
from nearfar.engines.search import Search
from nearfar.metrics.catalogue import PLAIN

# A huge saving keeps a screen from giving up, and none makes it give up halfway.
METHODS = {
    "tree": plans.Method(tree.walk_tree, corpora.boxed, 1),
    "singly": plans.Method(scan.scan_few, None, 1, 1e6),
    "byte rows": plans.Method(scan.scan_few_bytes, corpora.quantised, 1, 1e6),
    "byte tiles": plans.Method(scan.scan_many_bytes, corpora.quantised, 1, 1e6),
    "byte tiles that give up": plans.Method(scan.scan_many_bytes, corpora.quantised, 1, 0),
}
CASES = [
    ("tree", "euclidean", "float32"),
    ("tree", "chebyshev", "float32"),
    ("tree", "euclidean", "float64"),
    *(("singly", metric, "float32") for metric in ("euclidean", "cosine", "dot")),
    *(("byte tiles", metric, "float32") for metric in ("euclidean", "cosine", "dot")),
    ("byte tiles", "euclidean", "float64"),
    ("byte tiles that give up", "euclidean", "float32"),
    ("byte rows", "euclidean", "float32"),
]


def sparse(random, shape):
    return random.standard_normal(shape) * (random.random(shape) < 0.05)


def spoiled(random, shape):
    rows = random.standard_normal(shape)
    rows[random.random(shape[:-1]) < 0.1] = 0
    for value in (np.nan, np.inf, -np.inf, 1e30):
        rows[random.random(shape) < 0.02 / shape[-1]] = value
    return rows


DRAWS = [
    lambda random, shape: random.standard_normal(shape),
    lambda random, shape: random.standard_cauchy(shape),
    lambda random, shape: random.integers(-1, 2, shape),  # ties
    lambda random, shape: 1e4 + random.standard_normal(shape),
    lambda random, shape: random.standard_normal(shape) * 10 ** random.uniform(-25, 25, (*shape[:-1], 1)),
    # Rows along one line: sums of bytes reach their limit, and every residual points the same way.
    lambda random, shape: (
        random.choice([-1, 1], (*shape[:-1], 1)) * (1 + 0.01 * random.random((*shape[:-1], 1)) + np.zeros(shape))
    ),
    lambda random, shape: random.standard_normal((*shape[:-1], 1)) * np.linspace(1, 1.02, shape[-1]),
    sparse,
    spoiled,
]


@pytest.mark.parametrize(
    ("method", "metric", "dtype"), [case for case in CASES if host.MULTIPLIES_BYTES or "byte" not in case[0]]
)
@given(data=st.data())
def test_a_screen_never_drops_a_true_neighbour(method, metric, dtype, data):
    random, draw = np.random.default_rng(data.draw(st.integers(0, 2**32))), data.draw(st.sampled_from(DRAWS))
    d = data.draw(st.integers(1, 8) if method == "tree" else st.sampled_from([1, 5, 16, 63, 129, 300, 2100]))
    batches, n, m = (data.draw(st.integers(1, most)) for most in (2, 40, 700))
    k, scale = data.draw(st.sampled_from([1, 3, 20, 200])), data.draw(st.sampled_from([1, 1, 1e-22, 1e19]))
    with np.errstate(over="ignore"):
        queries, corpus = ((scale * draw(random, (batches, rows, d))).astype(dtype) for rows in (n, m))
    measure, is_self, team_size = PLAIN[metric], data.draw(st.booleans()), data.draw(st.sampled_from([1, 5]))
    job = Search(measure.metric, measure.params, dtype, dtype, dtype, excludes_self=is_self)
    arrays = corpus[:, :n] if is_self else queries, corpus, None, random.integers(m // 2, m + 1, batches)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plans, "choose", lambda *_: plans.Method(scan.scan_many, None, 1))
        expected = search.knn(replace(job, screens=False), *arrays, k)
        patch.setattr(plans, "choose", lambda *_: METHODS[method])
        patch.setattr(threads, "team_size", lambda _: team_size)
        found = search.knn(job, *arrays, k)
    np.testing.assert_array_equal(found[1], expected[1])
    assert found[0].tobytes() == expected[0].tobytes()


def test_radius_tries_again_when_its_first_room_is_too_small(monkeypatch):
    measure, rows = PLAIN["euclidean"], np.arange(300, dtype=np.float32).reshape(1, -1, 1)
    monkeypatch.setattr(search, "_FIRST_CAPACITY", 100)
    job = Search(measure.metric, measure.params, "float32", "float32", "float32", excludes_self=True)
    values, indices, offsets = search.radius(job, rows, rows, None, None, 1.0, 10**6)
    assert offsets.tolist() == [0, *range(1, 598, 2), 598]
    assert indices.tolist() == [j for i in range(300) for j in (i - 1, i + 1) if 0 <= j < 300]
    assert (values == 1).all()


@pytest.mark.skipif(not host.MULTIPLIES_BYTES, reason="no byte screen")
@pytest.mark.parametrize("k", [1, 5, 70])
def test_a_wrong_guess_is_found_out(monkeypatch, k):
    """Rounding doubles the first rows' products, and hides most of the later rows', which are larger."""
    random, query = np.random.default_rng(k), np.float32(np.arange(1024) > 0)
    corpus = np.float32(
        np.concatenate([random.uniform(0.51, 0.52, 80), random.uniform(0.47, 0.48, 80)])[:, None] * query
    )
    corpus[:, 0], corpus[80:, 1] = 127, 100  # the first makes each row's scale 1
    job = Search(PLAIN["dot"].metric, PLAIN["dot"].params, "float32", "float32", "float32")
    monkeypatch.setattr(plans, "choose", lambda *_: METHODS["byte tiles"])
    indices = search.knn(job, np.tile(query, (1, 3, 1)), corpus[None], None, None, k)[1]
    assert indices.tolist() == [[np.argsort(-corpus[:, 2], kind="stable")[80:][:k].tolist()] * 3]


@pytest.mark.parametrize("m", [1, 6, 7, 96, 97, 103, 1536, 1537, 5000])
def test_the_passes_meet_every_row_once_and_keep_ties_in_order(monkeypatch, m):
    """Far to near, in runs of equal rows that span several passes."""
    distances = np.float32((m - 1 - np.arange(m)) // 200)
    job = Search(PLAIN["euclidean"].metric, PLAIN["euclidean"].params, "float32", "float32", "float32")
    for method in (plans.Method(scan.scan_many, None, 1), METHODS["singly"]):
        monkeypatch.setattr(plans, "choose", lambda *_, method=method: method)
        for k in (1, 3, m):
            indices = search.knn(job, np.zeros((1, 2, 1), np.float32), distances[None, :, None], None, None, k)[1]
            assert indices[0, 1, :m].tolist() == np.argsort(distances, kind="stable")[:k].tolist()


def test_many_queries_may_work_out_every_pair(monkeypatch):
    queries, corpus = spoiled(np.random.default_rng(0), (2, 300, 19)), np.random.default_rng(1).random((2, 3, 19))
    job = Search(PLAIN["euclidean"].metric, PLAIN["euclidean"].params, "float32", "float32", "float32")
    found = []
    for method in (plans.Method(scan.scan_many, None, 1), plans.Method(scan.scan_few, None, 1, screens=False)):
        monkeypatch.setattr(plans, "choose", lambda *_, method=method: method)
        found.append(search.knn(job, np.float32(queries), np.float32(corpus), np.array([300, 130]), None, 2))
    assert [one.tobytes() for one in found[0]] == [one.tobytes() for one in found[1]]
