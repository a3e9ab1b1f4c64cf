"""A search in blocks, for a memory-mapped file or a progress bar, has the bits of one search."""

import re
import tracemalloc

import numpy as np
import pytest
import torch

import nearfar as nf
from nearfar.operators import search_blocks
from nearfar.testing.search_calls import assert_same_bits
from nearfar.testing.search_data import drawn

LIMITS = pytest.mark.parametrize("limit", [{"k": 5}, {"r": 1.5}], ids=["knn", "radius"])
BATCHES = [((), (3,)), ((3,), ()), ((3,), (3,)), ((2, 3), (2, 1)), ((2, 1), (3,)), ((0,), ()), ((), (0,))]


def search(*arrays, **keywords):
    return (nf.knn if "k" in keywords else nf.radius)(*arrays, **keywords)


@pytest.fixture
def mapped(tmp_path):
    def saved(array):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.npy"
        np.save(path, array)
        return np.load(path, mmap_mode="r")

    return saved


@pytest.fixture
def blocks(monkeypatch):
    """Makes blocks tiny, and lists the shapes of each one's queries and corpus."""
    shapes, call = [], search_blocks.WholeSearch
    monkeypatch.setattr(search_blocks, "BLOCK_BYTES", 3000)
    monkeypatch.setattr(search_blocks, "STEP_TERMS", 1)
    monkeypatch.setattr(search_blocks, "_MOST_STEPS", 12)
    monkeypatch.setattr(search_blocks, "_AMPLE_QUERIES", 4)
    monkeypatch.setattr(
        search_blocks, "WholeSearch", lambda *given: shapes.append((given[2].shape, given[3].shape)) or call(*given)
    )
    return shapes


@pytest.mark.parametrize("kind", ["normal", "tied", "duplicated", "all_equal", "improving", "not_finite"])
@pytest.mark.parametrize(("metric", "engine"), [("euclidean", "cpu"), ("dot", "portable")])
@LIMITS
def test_files_give_the_same_bits(mapped, blocks, kind, metric, engine, limit):
    queries, corpus = (one.astype(np.float32) for one in drawn(kind, 13, 80, 3))
    for arrays in ((queries, corpus), (corpus,)):
        blocks.clear()
        with nf.engine(engine):
            found = search(*map(mapped, arrays), metric=metric, **limit)
            assert_same_bits(found, search(*arrays, metric=metric, **limit))
        assert len(blocks) > 1


@pytest.mark.parametrize(
    "keywords", [{"metric": "correlation"}, {"w": [1, 0, 2]}, {"metric": "mahalanobis", "VI": np.eye(3) + 0.5}], ids=str
)
def test_rows_are_prepared_block_by_block(mapped, blocks, monkeypatch, keywords):
    rows = drawn("duplicated", 2, 40, 3)[1].astype(">f4").reshape(2, 20, 3)
    with nf.engine("portable"):
        found = nf.knn(mapped(rows), k=2, **keywords)
        assert len(blocks) > 2
        monkeypatch.undo()
        assert_same_bits(found, nf.knn(rows, k=2, **keywords))


@pytest.mark.parametrize("make", [np.array, torch.tensor])
def test_rows_in_memory_are_prepared_in_blocks_too(blocks, monkeypatch, make):
    rows = make(drawn("normal", 2, 20, 3)[1])
    with nf.engine("portable"):
        found = nf.knn(rows, metric="correlation", k=2)
        assert len(blocks) > 1
        monkeypatch.undo()
        assert_same_bits(found, nf.knn(rows, metric="correlation", k=2))


def test_weights_keep_their_gradient(blocks):
    rows, w = torch.from_numpy(drawn("normal", 2, 9, 3)[1]).clone(), torch.ones(3, requires_grad=True)
    with nf.engine("portable"):
        found, expected = (torch.autograd.grad(nf.knn(rows, k=2, w=w, progress=on).values.sum(), w) for on in (1, 0))
    assert_same_bits(found, expected)
    assert blocks


def test_nan_comes_before_a_missing_neighbour(blocks):
    corpus = np.float32([[np.nan], [2], [np.inf], [np.nan], [1], [np.nan], [1]])
    values, indices = nf.knn(np.float32([[0]]), corpus, k=9, progress=True)
    assert len(blocks) == 7
    assert indices.tolist() == [[4, 6, 1, 2, 0, 3, 5, -1, -1]]
    np.testing.assert_array_equal(values, [[1, 1, 2, np.inf, np.nan, np.nan, np.nan, np.inf, np.inf]])


def padded(random, batch, rows):
    values, lengths = random.standard_normal((*batch, rows, 3)), random.integers(rows + 1, size=batch)
    values[np.arange(rows) >= lengths[..., None]] = np.nan
    return values, lengths


def with_gradients(backend, arrays, **keywords):
    leaves = [backend.array(one) for one in arrays]
    with nf.engine(backend.engine):
        if not backend.has_gradients:
            return search(*leaves, **keywords)
        plain, found = search(*leaves, **keywords), search(*(one.requires_grad_() for one in leaves), **keywords)
        weights = backend.array(np.random.default_rng(0).random(found.values.shape))
        return *plain, *found, *torch.autograd.grad(found.values, leaves, weights)


@pytest.mark.parametrize(("first", "second"), BATCHES, ids=str)
@LIMITS
def test_progress_changes_no_bit_of_a_batch_or_its_gradients(backend, blocks, first, second, limit):
    random = np.random.default_rng(0)
    (queries, query_lengths), (corpus, corpus_lengths) = padded(random, first, 7), padded(random, second, 9)
    for arrays, lengths in [
        ((queries, corpus), {}),
        ((queries, corpus), {"query_lengths": query_lengths, "corpus_lengths": corpus_lengths}),
        ((queries,), {"query_lengths": query_lengths}),
    ]:
        expected = with_gradients(backend, arrays, **lengths, **limit)
        assert_same_bits(with_gradients(backend, arrays, progress=True, **lengths, **limit), expected)


@LIMITS
def test_the_bar_counts_every_pair(backend, blocks, capsys, limit):
    queries, corpus = (backend.array(one) for one in drawn("normal", 20, 30, 3))
    search(queries, corpus, **limit)
    assert capsys.readouterr().err == ""
    search(queries, corpus, progress=True, **limit)
    assert re.search(r"100%.* 600/600 ", capsys.readouterr().err)
    assert len(blocks) >= 12


def test_the_steps_of_a_bar_share_one_preparation(blocks, monkeypatch):
    made, (queries, corpus) = [], drawn("normal", 60, 20, 3)
    monkeypatch.setattr("nearfar.engines.portable.search.prepare", lambda _, rows: made.append(rows.shape))
    with nf.engine("portable"):
        nf.knn(queries, corpus, k=1, progress=True)
    assert len(blocks) > 10
    assert made == [(1, 20, 3)]


def test_transforms_search_at_once(blocks):
    queries, corpus = (torch.from_numpy(one).float() for one in drawn("normal", 4, 150, 3))

    def nearest(rows):
        return nf.knn(rows, corpus, k=2, progress=True).values

    expected = nf.knn(queries, corpus, k=2).values
    assert_same_bits([torch.vmap(nearest)(queries[:, None])[:, 0]], [expected])
    assert_same_bits([torch.compile(nearest, fullgraph=True, backend="eager")(queries)], [expected])
    assert not blocks


@pytest.mark.parametrize("is_self", [False, True])
def test_max_matches_counts_over_all_blocks(mapped, blocks, is_self):
    rows = mapped(np.zeros((100, 3), np.float32))
    arrays, count = ((rows,), 9900) if is_self else ((rows, rows), 10_000)
    assert len(nf.radius(*arrays, r=0, max_matches=count).indices) == count
    with pytest.raises(ValueError, match=f"at least {count:,} matches for r=0.0, more than max_matches={count - 1:,}"):
        nf.radius(*arrays, r=0, max_matches=count - 1)
    whole = len(blocks) // 2
    blocks.clear()
    with pytest.raises(ValueError, match="more than max_matches=10:"):
        nf.radius(*arrays, r=0, max_matches=10)
    assert len(blocks) < whole


def test_tensors_on_a_file_are_streamed(tmp_path, blocks):
    queries, corpus = (torch.from_numpy(one).float() for one in drawn("normal", 4, 150, 3))
    expected = nf.knn(queries, corpus, k=3)
    assert not blocks
    torch.save(corpus.T.contiguous().T, tmp_path / "corpus.pt")
    assert_same_bits(nf.knn(queries, torch.load(tmp_path / "corpus.pt", mmap=True), k=3), expected)
    assert len(blocks) > 1


def test_refusals_describe_the_whole_file(mapped, blocks):
    corpus = mapped(np.ones((200, 3), ">f4"))
    with pytest.raises(ValueError, match=r"same number of features, got shapes \(1, 4\) and \(200, 3\)"):
        nf.knn(np.ones((1, 4)), corpus, k=1)
    with pytest.raises(ValueError, match="between 0 and the 200 rows"):
        nf.knn(corpus, k=1, query_lengths=201)
    with pytest.raises(MemoryError, match="for each of 200 queries"):
        nf.knn(corpus, k=2**40)
    with pytest.raises(TypeError, match="masked"):
        nf.knn(np.ma.masked_array(corpus), k=1)
    with pytest.raises(TypeError, match="one framework"):
        nf.knn(torch.ones(1, 3), corpus, k=1)
    assert not blocks


LAYOUTS = {
    "tree": ((400_000, 3), np.asarray, None),
    "bytes": ((100_000, 32), np.asarray, None),
    "swapped": ((30_000, 32), lambda rows: rows.astype(">f4"), None),
    "fortran batch": ((2, 3, 5000, 32), np.asfortranarray, None),
    "half": ((60_000, 32), lambda rows: np.asfortranarray(rows, np.float16), None),
    "prepared": ((4000, 32), np.asarray, "correlation"),
}


@pytest.mark.parametrize(
    ("layout", "is_corpus"), [*((layout, True) for layout in LAYOUTS), ("swapped", False), ("fortran batch", False)]
)
def test_working_memory_is_a_few_blocks(mapped, monkeypatch, layout, is_corpus):
    (shape, arrange, metric), random = LAYOUTS[layout], np.random.default_rng(0)
    monkeypatch.setattr(search_blocks, "BLOCK_BYTES", 512 << 10)
    many, few = arrange(random.standard_normal(shape, np.float32)), random.standard_normal((200, shape[-1]), np.float32)
    order = 1 if is_corpus else -1
    arrays = (few, mapped(many))[::order]
    nf.knn(*arrays, metric, k=1)  # compiles
    tracemalloc.start()
    found = nf.knn(*arrays, metric, k=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * search_blocks.BLOCK_BYTES + 2 * sum(one.nbytes for one in found)
    monkeypatch.undo()
    assert_same_bits(found, nf.knn(*(few, many)[::order], metric, k=1))
