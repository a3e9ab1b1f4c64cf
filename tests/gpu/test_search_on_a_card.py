"""What only a card can show of a search: its real routes at size, graphs, layouts and memory."""

import re
from functools import partial

import pytest
import torch

import nearfar as nf
from nearfar.engines.gpu import programs
from nearfar.engines.screens import without_screens

from .test_on_a_card import assert_same_bits, normal, with_gradients, with_peak_bytes

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

ROUTES = {
    "resident product": (2001, 30_001, 72, 10),
    "stepping product": (301, 20_001, 1100, 100),
    "stream": (3, 300_001, 72, 10),
    "boxes": (20_001, 30_001, 3, 16),
    "single": (20_001, 501, 3, 1),
}


def clustered(rows, spread):
    return rows + spread * normal(10, rows.shape[1], seed=3)[torch.arange(len(rows)) % 10]


def duplicated(rows):
    rows[::5] = 1
    return rows


def not_finite(rows):
    rows[::101, 0], rows[1::997, -1], rows[2::103] = torch.nan, torch.inf, 0
    return rows


KINDS = {
    "normal": lambda rows: rows,
    "far": lambda rows: rows + 1000,
    "clusters": partial(clustered, spread=100),
    "clusters that defeat the product": partial(clustered, spread=1e4),
    "duplicates": duplicated,
    "not finite": not_finite,
}


def assert_same_neighbours(first, second):
    assert_same_bits(*([one.values.view(torch.int32), *one[1:]] for one in (first, second)))


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "dot"])
@pytest.mark.parametrize("route", ROUTES)
def test_every_route_gives_the_bits_of_the_ranking_formula(route, metric):
    n, m, d, k = ROUTES[route]
    for kind in KINDS.values():
        x, y = kind(normal(n, d, seed=1)), kind(normal(m, d, seed=2))
        found = nf.knn(x, y, metric, k=k)
        with without_screens():  # with another k and another layout, so that no binary is shared
            values, indices = nf.knn(x, y.T.contiguous().T, metric, k=k + 1)
        assert_same_neighbours(found, type(found)(values[:, :k].contiguous(), indices[:, :k]))


@pytest.mark.parametrize("route", ROUTES)
def test_a_graph_captures_a_search_and_its_fallback(route):
    n, m, d, k = ROUTES[route]
    x, y, graph = normal(n, d, seed=1), normal(m, d, seed=2), torch.cuda.CUDAGraph()
    nf.knn(x, y, k=k)
    # Capture refuses any synchronisation, and any launch on another stream.
    with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        captured = nf.knn(x, y, k=k)
    for spread in (1, 1e4):
        x.copy_(clustered(x, spread))
        y.copy_(clustered(y, spread))
        graph.replay()
        assert_same_neighbours(captured, nf.knn(x, y, k=k))


@pytest.mark.parametrize(
    ("n", "m", "d", "k"), [(10_000, 2**20, 128, 10), (300_000, 300_000, 3, 16), (3000, 50_000, 32, 5000)]
)
def test_large_searches_are_exact_in_bounded_memory(n, m, d, k):
    x, y = normal(n, d, seed=1), normal(m, d, seed=2)
    (values, indices), peak = with_peak_bytes(nf.knn, x, y, k=k)
    assert peak <= x.nbytes + y.nbytes + 2 * (values.nbytes + indices.nbytes) + 2**30
    rows = slice(7, None, n // 50)
    exact = torch.cdist(x[rows].double(), y.double())
    for found in (values[rows].double(), exact.gather(1, indices[rows])):
        torch.testing.assert_close(found, exact.topk(k, largest=False).values, rtol=1e-5, atol=0)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("route", ROUTES)
def test_a_radius_holds_the_nearest_rows_that_are_within_it(route, metric):
    n, m, d, k = ROUTES[route]
    for name, kind in KINDS.items():
        x, y = kind(normal(n, d, seed=1))[:2001], kind(normal(m, d, seed=2))
        values, indices = nf.knn(x, y, metric, k=k)
        r = values[:, -1].nanmedian().item()
        found = nf.radius(x, y, metric, r=r)
        with without_screens():
            assert_same_neighbours(found, nf.radius(x, y, metric, r=r))
        is_within = values <= r
        assert torch.equal(found.offsets.diff().clamp_max(k), is_within.sum(1)), name
        places = (found.offsets[:-1, None] + torch.arange(k, device="cuda"))[is_within]
        assert_same_bits((found.values[places], found.indices[places]), (values[is_within], indices[is_within]))


def test_one_query_with_millions_of_matches():
    y = normal(3_000_000, 8)
    values, indices, _ = nf.radius(y[:1], y, "cityblock", r=torch.inf)
    assert torch.equal(indices.sort().values, torch.arange(len(y), device="cuda"))
    assert ((values.diff() > 0) | ((values.diff() == 0) & (indices.diff() > 0))).all()


def test_a_refusal_counts_a_small_part_of_the_matches():
    with pytest.raises(ValueError, match="at least") as refusal:
        nf.radius(normal(100_000, 32), r=torch.inf, max_matches=10**6)
    assert int(re.search(r"at least ([\d,]+)", str(refusal.value))[1].replace(",", "")) < 10**9


@pytest.mark.huge
@pytest.mark.parametrize("dtype", [torch.float32, torch.half], ids=["copied", "read in place"])
def test_boxes_of_fifty_million_rows_fit_the_memory(dtype):
    x, y = normal(2000, 3, seed=1, dtype=dtype), normal(50_000_000, 3, seed=2, dtype=dtype)
    found, extra = with_peak_bytes(nf.knn, x, y, k=4)
    assert extra <= y.nbytes + 2**30
    with without_screens():
        assert_same_neighbours(type(found)(*(one[:8] for one in found)), nf.knn(x[:8], y, k=4))


@pytest.mark.parametrize("metric", ["sqeuclidean", "cosine"])
@pytest.mark.parametrize(("n", "m", "d", "k"), [(1_000_000, 3, 3, 1), (20_001, 30_001, 72, 10), (900_000, 501, 3, 7)])
def test_gradients_are_accurate_and_repeat(n, m, d, k, metric):
    x, y, upstream = normal(n, d, seed=1), normal(m, d, seed=2), normal(n, k).abs()
    indices = nf.knn(x, y, metric, k=k).indices
    search = partial(with_gradients, lambda x, y: nf.knn(x, y, metric, k=k).values, x, y, upstream=upstream)
    assert_same_bits(search(), search())

    def gathered(x, y):
        return nf.paired(x[:, None], y[indices], metric)

    exact = with_gradients(gathered, x.double(), y.double(), upstream=upstream.double())
    for found, wanted in zip(search()[1:], exact[1:], strict=True):
        assert (found - wanted).norm() <= 1e-4 * wanted.norm()


def test_new_sizes_compile_nothing():
    nf.knn(normal(2001, 72), normal(30_001, 72), k=10)
    compiled = programs._compiled.cache_info().currsize
    for n, m, d, k in ((2048, 32_768, 80, 9), (1900, 28_004, 88, 11)):
        nf.knn(normal(n, d), normal(m, d), k=k)
    assert programs._compiled.cache_info().currsize == compiled
