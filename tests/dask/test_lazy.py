"""Dask arrays give lazy results that equal those of one machine."""

import subprocess
import sys
import threading
import tracemalloc

import dask
import dask.array as da
import numpy as np
import pytest
import torch
from dask.callbacks import Callback

import nearfar as nf
from nearfar.engines.cpu import threads
from nearfar.testing.search_calls import assert_same_bits
from nearfar.testing.search_data import drawn


@pytest.fixture(autouse=True)
def in_this_thread():
    with dask.config.set(scheduler="synchronous"):
        yield


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def computed(lazy):
    """Every block must be what the metadata promises."""
    assert isinstance(lazy, da.Array)
    assert type(lazy._meta) is np.ndarray
    assert lazy._meta.ndim == lazy.ndim
    lazy = lazy.persist()
    blocks = dict(lazy.dask)
    for place in np.ndindex(lazy.numblocks):
        block = blocks[(lazy.name, *place)]
        assert block.shape == tuple(sizes[at] for sizes, at in zip(lazy.chunks, place, strict=True))
        assert block.dtype == lazy.dtype
    return np.asarray(lazy.compute())


def assert_close(lazy, expected):
    np.testing.assert_allclose(computed(lazy), expected, rtol=2e-6, atol=0, strict=True)


@pytest.mark.parametrize(
    ("first", "second", "keywords"),
    [
        ((9, 6), (9, 6), {}),
        ((9, 6), (6,), {"keepdims": True}),
        ((5, 1, 6), (1, 7, 6), {}),
        ((1, 6), (3, 6), {"dtype": np.float16}),
        ((6, 9), (6, 9), {"axis": 0}),
        ((3, 5, 6), (5, 6), {"axis": [1, 2]}),
        ((9, 6), (9, 6), {"axis": None}),
        ((0, 6), (6,), {}),
        ((5, 0), (5, 0), {}),
    ],
    ids=str,
)
def test_paired(first, second, keywords):
    x, y = normal(*first), 1 + normal(*second)
    expected = nf.paired(x, y, **keywords)
    for sides in [(da.from_array(x, 4), da.from_array(y, 3)), (x, da.from_array(y, 4)), (da.from_array(x, 2), y)]:
        assert_close(nf.paired(*sides, **keywords), expected)


def test_metrics_and_their_parameters_reach_the_blocks():
    x, y = normal(9, 6), normal(6)
    assert_close(nf.cosine_similarity(da.from_array(x, 4), y), nf.cosine_similarity(x, y))
    assert_close(nf.paired(da.from_array(x, 4), y, p=1), nf.paired(x, y, "cityblock"))


@pytest.mark.parametrize(
    ("metric", "name", "value"),
    [(None, "w", [1, 0, 2]), ("seuclidean", "V", [1, 3, 2]), ("mahalanobis", "VI", np.eye(3) + 1)],
)
def test_array_parameters(metric, name, value):
    x, keywords = normal(9, 3), {"metric": metric, name: np.array(value)}
    lazy = da.from_array(x, (4, 2))
    calls = [nf.cdist, lambda x, **given: nf.paired(x, x[0], **given), lambda x, **given: nf.knn(x, k=2, **given)[0]]
    with nf.engine("portable"):
        for call in calls:
            assert_close(call(lazy, **keywords), call(x, **keywords))
            assert call(lazy, **keywords).name != call(lazy, **keywords | {name: 2 * keywords[name]}).name
            with pytest.raises(ValueError, match=f"{name} must have shape"):
                call(lazy, **keywords | {name: keywords[name][1:]})
            with pytest.raises(TypeError, match=f"{name} must be in memory"):
                call(lazy, **keywords | {name: da.from_array(keywords[name])})
            if metric:
                with pytest.raises(TypeError, match=f"needs {name} for Dask arrays"):
                    call(lazy, metric=metric)


@pytest.mark.parametrize("p", [2, 1, 0, 0.5, 3.5, -2, np.inf, -np.inf])
def test_norms_of_split_vectors(p):
    x = normal(11, 5, 7)
    x[0, 0, 0] = 0
    x[1, 1, 1], x[2, 2, 2] = np.inf, np.nan
    with nf.engine("portable"):
        for axis, keepdims in [(-1, False), ((0, 2), True), (1, False), ((), False)]:
            lazy = nf.vector_norm(da.from_array(x, ((6, 0, 5), 5, 3)), p, axis, keepdims=keepdims)
            assert_close(lazy, nf.vector_norm(x, p, axis, keepdims=keepdims))
        assert_close(nf.vector_norm(da.from_array(x[3:], 3), p), nf.vector_norm(x[3:], p))


@pytest.mark.parametrize(
    ("value", "p", "expected"),
    [
        (np.float32(1e37), 2, np.float32(1e38)),
        (np.float32(1e-37), 2, np.float32(1e-36)),
        (np.float32(1e38), 2, np.float32(np.inf)),
        (np.float64(1e307), 2, np.float64(1e308)),
        (np.float64(1e-307), 2, np.float64(1e-306)),
        (np.int8(-128), 2, np.float32(1280)),
        (np.complex64(3 + 4j), 2, np.float32(50)),
        (np.complex128(1.2e308 + 1.6e308j), -2, np.float64(2e307)),
    ],
    ids=str,
)
def test_a_split_norm_keeps_its_range(value, p, expected):
    with nf.engine("portable"):
        found = computed(nf.vector_norm(da.from_array(np.full(100, value), ((1, 1, 48, 50),)), p))
    np.testing.assert_allclose(found, expected, rtol=1e-13 if expected.dtype == np.float64 else 2e-7, strict=True)


class Sizes(Callback):
    """Lists the size of every task's result."""

    def __init__(self):
        self.sizes = []

    def _posttask(self, key, result, *_):
        self.sizes.append(np.size(result))


def test_a_norm_over_all_axes_gathers_nothing():
    x = normal(40, 50)
    with Sizes() as seen:
        assert_close(nf.vector_norm(da.from_array(x, (4, 10))), nf.vector_norm(x))
    assert max(seen.sizes) <= 40


@pytest.mark.parametrize(("first", "second"), [((), ()), ((3,), ()), ((2, 1), (3,))], ids=str)
def test_cdist(first, second):
    x, y = normal(*first, 9, 6), normal(*second, 7, 6)
    for sides in [(da.from_array(x, 4), da.from_array(y, 2)), (x, da.from_array(y, 4)), (da.from_array(x, 4), y)]:
        assert_close(nf.cdist(*sides), nf.cdist(x, y))


@pytest.mark.parametrize("batch", [(), (3,)], ids=str)
def test_cdist_of_one_set_is_exactly_symmetric(batch):
    x = normal(*batch, 150, 128)
    lazy = da.from_array(x, (*(2 for _ in batch), (70, 30, 50), 100))
    for found in map(computed, (nf.cdist(lazy), nf.cdist(lazy, lazy))):
        np.testing.assert_array_equal(found, found.mT)
        np.testing.assert_allclose(found, nf.cdist(x), rtol=2e-5, atol=0)


def test_blocks_of_a_result_keep_to_dasks_chunk_size():
    x = da.zeros((1_000_000, 16), chunks=(250_000, 4), dtype=np.float32)
    limit = dask.utils.parse_bytes(dask.config.get("array.chunk-size"))
    for lazy in (nf.cdist(x), nf.cdist(x, x[:9000]), nf.paired(x[:, None], x), nf.knn(x, k=1000).indices):
        assert np.prod(lazy.chunksize) * lazy.dtype.itemsize <= limit


@pytest.mark.parametrize("kind", ["normal", "tied", "duplicated", "not_finite"])
@pytest.mark.parametrize(("metric", "engine"), [("euclidean", "cpu"), ("dot", "portable")])
def test_knn_finds_the_same_neighbours(kind, metric, engine):
    queries, corpus = (one.astype(np.float32) for one in drawn(kind, 9, 40, 3))
    with nf.engine(engine):
        for k in (1, 6, 45):
            expected = nf.knn(queries, corpus, metric, k=k)
            for sides in [(queries, da.from_array(corpus, (3, 2))), (da.from_array(queries, 5), corpus)]:
                assert_same_bits([computed(one) for one in nf.knn(*sides, metric, k=k)], expected)
            (found,) = dask.compute(nf.knn(da.from_array(corpus, 11), metric=metric, k=k))
            assert_same_bits([found.values, found.indices], nf.knn(corpus, metric=metric, k=k))


@pytest.mark.parametrize(("first", "second"), [((), ()), ((3,), ()), ((), (3,)), ((2, 1), (3,)), ((0,), ())], ids=str)
def test_knn_in_batches_with_lengths(first, second):
    queries, corpus, random = normal(*first, 5, 3), normal(*second, 9, 3), np.random.default_rng(0)
    own = {"query_lengths": random.integers(2, 6, first)}
    both = own | {"corpus_lengths": random.integers(10, size=second)}
    for arrays, lengths in [((queries, corpus), both), ((queries,), own), ((queries, corpus[..., :0, :]), own)]:
        lazy = nf.knn(*(da.from_array(one, 2) for one in arrays), k=3, **lengths)
        assert_same_bits([computed(one) for one in lazy], nf.knn(*arrays, k=3, **lengths))


def test_knn_merges_in_a_tree():
    lazy = nf.knn(normal(2, 3), da.from_array(normal(200, 3), (2, 3)), k=2).indices
    assert max(map(len, dask.core.get_deps(dict(lazy.dask))[0].values())) <= 8


CALLS = {
    "paired": lambda x, **keywords: nf.paired(x, np.ones(6, np.float32), **keywords),
    "vector_norm": nf.vector_norm,
    "cdist": nf.cdist,
    "knn": lambda x, **keywords: nf.knn(x, k=2, **keywords).values,
}


def unreadable(shape=(8, 6), dtype=np.float32):
    def refuse(block):
        raise AssertionError("computed")

    return da.zeros(shape, chunks=4).map_blocks(refuse, meta=np.empty((0,) * len(shape), dtype))


@pytest.mark.parametrize("name", CALLS)
def test_errors_come_at_once_and_nothing_is_computed(name):
    call, x = CALLS[name], unreadable()
    assert call(x).dtype == np.float32
    assert call(unreadable(dtype=np.int64)).dtype == np.float64
    with pytest.raises(TypeError, match="must hold real numbers"):
        call(unreadable(dtype=object))
    with pytest.raises(TypeError, match="p must be a real number"):
        call(x, p="2")
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        call(x[x[:, 0] > 0])
    with pytest.raises(TypeError, match="masked"):
        call(da.ma.masked_array(da.zeros((8, 6))))
    with nf.engine("gpu"), pytest.raises(ValueError, match="gpu engine needs CUDA"):
        call(x)


def test_refusals():
    x = unreadable()
    with pytest.raises(ValueError, match=r"same number of features, got shapes \(8, 6\) and \(2, 5\)"):
        nf.cdist(x, np.ones((2, 5)))
    with pytest.raises(TypeError, match="y must be a Dask or NumPy array beside a Dask array, got Tensor"):
        nf.paired(x, torch.ones(6))
    with pytest.raises(TypeError, match="pass metric='cosine'"):
        nf.cdist(x, "cosine")
    with pytest.raises(ValueError, match="k must be at least 1"):
        nf.knn(x, k=0)
    with pytest.raises(ValueError, match="between 0 and the 8 rows"):
        nf.knn(x, k=1, query_lengths=9)
    with pytest.raises(ValueError, match="progress must be False for Dask arrays"):
        nf.knn(x, k=1, progress=True)


@pytest.mark.parametrize(
    "call",
    [
        nf.pdist,
        nf.Index,
        lambda x: nf.cdist([x[0], x[1]]),
        lambda x: nf.radius(x, r=1),
        lambda x: nf.chamfer(x, x),
        lambda x: nf.logsumexp(x, x, "dot", scale=1),
        lambda x: nf.Index(np.ones((2, 6), np.float32)).knn(x, k=1),
        lambda x: nf.knn(x[None], k=1, query_lengths=x[0, :1].astype(int)),
    ],
)
def test_what_cannot_be_lazy_refuses(call):
    with pytest.raises(TypeError, match=r"Dask.*compute"):
        call(unreadable())


@pytest.mark.parametrize("name", CALLS)
def test_keys_follow_the_data_the_arguments_and_the_engine(name):
    call, x = CALLS[name], da.from_array(normal(8, 6), 4)
    with nf.engine("portable"):
        portable = call(x)
    assert set(call(x).dask) == set(call(da.from_array(normal(8, 6), 4)).dask)
    assert len({lazy.name for lazy in (call(x), call(x + 1), call(x, p=1), call(x, p=3), portable)}) == 5


@pytest.mark.parametrize("name", CALLS)
def test_tasks_run_on_the_engine_of_their_call(name, monkeypatch):
    with nf.engine("portable"):
        lazy = CALLS[name](da.from_array(normal(8, 6), 4))
    monkeypatch.setattr("nearfar.frameworks.numpy._CPU_PATTERNS", {})
    assert np.isfinite(lazy.compute(scheduler="threads")).all()


def test_a_task_keeps_to_its_own_thread(monkeypatch):
    teams, run, x = [], threads.run, normal(2000, 3)
    monkeypatch.setattr(threads, "run", lambda *given: teams.append((threading.get_ident(), given[1])) or run(*given))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    nf.knn(da.from_array(x, 1000), k=3).indices.compute(scheduler="threads")
    assert {size for _, size in teams} == {1}
    nf.knn(x[:1000], k=3)
    assert teams[-1] == (threading.get_ident(), 2)


def test_a_numpy_side_is_copied_unless_it_is_a_file(tmp_path):
    x, y = normal(8, 6), normal(5, 6)
    np.save(tmp_path / "y.npy", y)
    on_file, expected = np.load(tmp_path / "y.npy", mmap_mode="r"), nf.cdist(x, y)
    copied, viewed = nf.cdist(da.from_array(x, 4), y), nf.cdist(da.from_array(x, 4), on_file)
    y[:] = 0
    assert_close(copied, expected)
    assert_close(viewed, expected)
    assert any(isinstance(one, np.ndarray) and np.shares_memory(one, on_file) for one in dict(viewed.dask).values())


def test_a_task_reads_its_blocks_where_they_lie(monkeypatch):
    x, seen = normal(8, 6), []
    lazy = da.from_array(x, (4, 6)).persist()
    monkeypatch.setattr(
        "nearfar.operators.dask.tasks.knn", lambda *sets, **rest: seen.append(sets[1]) or nf.knn(*sets, **rest)
    )
    nf.knn(x, lazy, k=1).indices.compute()
    assert {id(block) for block in seen} == {id(block) for block in dict(lazy.dask).values()}


def test_importing_nearfar_imports_neither_dask_nor_tqdm():
    code = "import sys, nearfar; assert not {'dask', 'distributed', 'tqdm'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_part_of_a_file_is_not_read_to_make_a_graph(tmp_path):
    corpus = np.memmap(tmp_path / "rows", np.float32, "w+", shape=(40_000, 64))[:, :50]
    tracemalloc.start()
    nf.knn(da.zeros((2, 50), dtype=np.float32), corpus, k=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < corpus.nbytes / 2
