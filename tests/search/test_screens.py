"""Turning the screens off changes no bit, nor does an `Index`. Sizes reach each way that an engine has to search."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nearfar.engines.cpu import host
from nearfar.engines.cpu.search import plans
from nearfar.testing import Backend, about, available_backends
from nearfar.testing.dtypes import rounded
from nearfar.testing.neighbours import Truth
from nearfar.testing.search_calls import check_screens, to_numpy
from nearfar.testing.search_data import KINDS, drawn

# PyTorch reaches the same CPU kernels as NumPy.
TUNED = [one for one in available_backends() if str(one) == "numpy-cpu" or one.engine == "gpu"]
each_tuned_engine = pytest.mark.parametrize("tuned", TUNED, ids=str)

BOXES, BYTES, FEW = (700, 2500, 3), (150, 9000, 40), (3, 5000, 72)
SEARCHES = {
    "boxes-euclidean": (BOXES, "euclidean", "float32"),
    "boxes-cityblock-float64": (BOXES, "cityblock", "float64"),
    "bytes-euclidean": (BYTES, "euclidean", "float32"),
    "bytes-cosine": (BYTES, "cosine", "float32"),
    "bytes-dot": (BYTES, "dot", "float32"),
    "few-euclidean": (FEW, "euclidean", "float32"),
    "few-cosine": (FEW, "cosine", "float32"),
}
CHECKED_QUERIES = 2  # against float64, which is slow; the rest are compared with the direct formula


@each_tuned_engine
@pytest.mark.usefixtures("poisoned")
@pytest.mark.parametrize("name", SEARCHES)
def test_every_kind_of_data(tuned, name):
    sizes, metric, dtype = SEARCHES[name]
    for kind in KINDS:
        queries, corpus = (rounded(one, dtype) for one in drawn(kind, *sizes))
        inputs, truth = (
            [tuned.array(one, dtype) for one in (queries, corpus)],
            Truth(queries[:CHECKED_QUERIES], corpus, metric),
        )
        for k in (1, 10, 100):
            with about(f"{kind} data, k = {k}"):
                values, indices = map(to_numpy, check_screens(tuned, *inputs, metric=metric, k=k))
                truth.check_knn(values[:CHECKED_QUERIES].astype(float), indices[:CHECKED_QUERIES], k, dtype)
        if metric == "euclidean":
            with about(f"{kind} data, radius"):
                r = values[2, 9] if np.isfinite(values[2, 9]) else 1.0
                matches = check_screens(tuned, *inputs, r=r)
                counts = np.minimum(np.diff(to_numpy(matches.offsets)), 100)
                assert (counts == (values <= r).sum(1)).all()


@pytest.mark.parametrize("name", [name for name in SEARCHES if "boxes" in name or host.MULTIPLIES_BYTES])
def test_the_sizes_reach_the_screens_and_the_switch_avoids_them(name, monkeypatch):
    methods, choose, (sizes, metric, dtype) = [], plans.choose, SEARCHES[name]
    monkeypatch.setattr(plans, "choose", lambda *arguments: methods.append(choose(*arguments)) or methods[-1])
    check_screens(Backend("numpy", "cpu"), *(one.astype(dtype) for one in drawn("normal", *sizes)), metric=metric, k=10)
    # A few queries repay a prepared corpus only on an `Index`, which comes last.
    assert [method.prepare is not None for method in methods] == [sizes != FEW, False, True]


@each_tuned_engine
@pytest.mark.parametrize("d", [2, 24])
def test_a_set_against_itself(tuned, d):
    for kind in KINDS:
        with about(kind):
            rows = tuned.array(drawn(kind, 2, 5000, d)[1]).reshape(2, 2500, d)
            indices = to_numpy(check_screens(tuned, rows, k=2, query_lengths=[2500, 611]).indices)
            assert (indices != np.arange(2500)[:, None]).all()


@st.composite
def searches(draw):
    """Data in which a screen's rounding matters: any scale and offset, uneven coordinates, and near misses."""
    (n, m, longest), metric, _ = SEARCHES[draw(st.sampled_from([name for name in SEARCHES if "float64" not in name]))]
    d = draw(st.integers(1, 8) if longest == 3 else st.integers(16, 80))
    n, m, seed = draw(st.integers(n // 2 + 1, n)), draw(st.integers(m - 99, m)), draw(st.integers(0, 2**32))
    queries, corpus = drawn(draw(st.sampled_from(list(KINDS))), n, m, d, seed)
    random = np.random.default_rng(seed)
    close = random.choice(m, draw(st.integers(0, 300)), replace=False)
    noise = 10.0 ** draw(st.integers(-8, -1)) * random.standard_normal((len(close), d))
    corpus[close] = queries[random.integers(min(n, 8), size=len(close))] + noise
    scales = 2.0 ** (draw(st.integers(-70, 60)) + draw(st.sampled_from([0, 1, 6])) * random.standard_normal(d))
    offset = draw(st.sampled_from([0, 0, 10, 1e4]))
    return [(one + offset) * scales for one in (queries, corpus)], metric, draw(st.sampled_from([1, 2, 5, 10]))


@each_tuned_engine
@given(searches())
def test_a_screen_never_drops_a_true_neighbour(tuned, search):
    arrays, metric, k = search
    with np.errstate(over="ignore"):
        inputs = [tuned.array(one) for one in arrays]
    r = float(check_screens(tuned, *inputs, metric=metric, k=k).values[0, -1])
    if metric == "euclidean" and r == r:
        assert check_screens(tuned, *inputs, r=r).offsets[1] >= k
