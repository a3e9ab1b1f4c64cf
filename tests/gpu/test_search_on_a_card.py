"""What only a card can show of a search: its real routes at size, graphs, layouts and memory."""

from functools import partial

import pytest
import torch

import nearfar as nf
from nearfar.engines.gpu import programs
from nearfar.engines.screens import without_screens

from .test_on_a_card import assert_same_bits, normal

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
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    values, indices = nf.knn(x, y, k=k)
    assert (
        torch.cuda.max_memory_allocated() - before <= x.nbytes + y.nbytes + 2 * (values.nbytes + indices.nbytes) + 2**30
    )
    rows = slice(7, None, n // 50)
    exact = torch.cdist(x[rows].double(), y.double())
    for found in (values[rows].double(), exact.gather(1, indices[rows])):
        torch.testing.assert_close(found, exact.topk(k, largest=False).values, rtol=1e-5, atol=0)


def test_new_sizes_compile_nothing():
    nf.knn(normal(2001, 72), normal(30_001, 72), k=10)
    compiled = programs._compiled.cache_info().currsize
    for n, m, d, k in ((2048, 32_768, 80, 9), (1900, 28_004, 88, 11)):
        nf.knn(normal(n, d), normal(m, d), k=k)
    assert programs._compiled.cache_info().currsize == compiled
