"""The search kernels against the float64 reference, on sizes that are not whole tiles.

Interpreting a query is slow and a screen's tile is not, so the ranking sees few queries, and the
screens' bounds are checked by themselves on many.
"""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import nearfar as nf
from nearfar.engines.gpu import search as searcher
from nearfar.engines.gpu.programs import Program
from nearfar.engines.gpu.search import box_screen, listed, matching, measuring, ranking, routes, tasks
from nearfar.engines.search import Search
from nearfar.operators.measures import named_measure
from nearfar.testing import FITTED_METRICS, METRICS, about, to_float64
from nearfar.testing.contract import VALUE_TOLERANCE
from nearfar.testing.dtypes import rounded, working_type
from nearfar.testing.neighbours import Truth
from nearfar.testing.search_calls import assert_same_bits, check_search, search, to_numpy
from nearfar.testing.search_data import KINDS, drawn

KERNELS = {"direct": "screen_directly", "product": "screen_by_product", "boxes": "screen_by_boxes"}


@pytest.fixture
def take(gpu, monkeypatch):
    """Makes every search with screens take the one named."""

    def take(screen):
        for name in ("screen_of_corpus", "choose_screen"):
            monkeypatch.setattr(routes, name, lambda search, *rest: screen if search.screens else None)

    return take


def check_knn(gpu, queries, corpus, k, first=0, **keywords):
    """One search, from its query number `first` on."""
    queries, corpus = rounded(queries, "float32"), rounded(corpus, "float32")
    values, indices = (
        to_numpy(one)[first:] for one in search(gpu, gpu.array(queries), gpu.array(corpus), k=k, **keywords)
    )
    Truth(queries[first:], corpus, **keywords).check_knn(values.astype(float), indices, k, "float32")


def arguments_of(launch):
    return dict(zip(launch.kernel.arg_names, (*launch.buffers, *launch.values), strict=True))


def group_bounds(gpu, arrays, name, dtype):
    """Runs a search up to its ranking. Gives each group's bound, as a value times the order's sign, and its rows."""
    keywords, working = dict(METRICS[name].keywords), working_type((dtype,), "float64")
    measure = named_measure(keywords.pop("metric"), keywords)
    spec = Search(measure.metric, measure.params, dtype, dtype, working)
    key, tensors = searcher._begin(spec, *(gpu.array(one[None], dtype) for one in arrays), (None, None), None)
    program = routes.nearest_program.__wrapped__(*key, 1)
    first = next(launch for launch in program.launches if launch.kernel is ranking.rank_rows)
    del program.launches[program.launches.index(first) :]
    workspace = tensors[0].new_empty(program.workspace_bytes, dtype=torch.uint8)
    program.run((workspace, *tensors, workspace, workspace))

    given_as = arguments_of(first)
    (shift, stride), (n, m) = given_as["groups"], map(len, arrays)
    keys = to_numpy(workspace)[given_as["bounds"].offset :].view(working.replace("float", "int"))
    keys = keys[: n * stride].reshape(n, stride)[:, np.arange(m) >> shift]
    rows = to_numpy(tensors[2][0]) if given_as["labels"] else np.arange(m)
    return np.where(keys < 0, keys ^ np.iinfo(keys.dtype).max, keys).view(working).astype(float), rows


def check_bounds(gpu, arrays, name, dtype="float32"):
    """No value within the contract may beat its group's bound. Returns the share of rows left for a 1-NN to measure."""
    with np.errstate(all="ignore"):
        queries, corpus = (rounded(one, dtype) for one in arrays)
        bounds, rows = group_bounds(gpu, (queries, corpus), name, dtype)
        exact = METRICS[name].formula(queries[:, None], corpus[rows])
        signed = exact.value * (1 if METRICS[name].is_distance else -1)
        working = working_type((dtype,), "float64")
        error = np.where(np.isfinite(exact.error_scale), exact.error_scale, 0) * VALUE_TOLERANCE[working]
        if "cosine" in name:  # a zero row's value is exact
            error *= queries.any(1)[:, None] & corpus[rows].any(1)
        nearest = (signed - error).astype(working)
    least = -1 if name == "cosine_similarity" else 0 if METRICS[name].is_distance else -np.inf
    assert ((bounds <= np.maximum(nearest, least)) | np.isnan(signed)).all()
    return np.mean(bounds <= signed.min(1, keepdims=True))


@pytest.mark.parametrize(
    ("screen", "name", "dtype", "sizes"),
    [
        ("product", "euclidean", "float32", (37, 90, 19)),
        ("product", "cosine", "float32", (5, 90, 70)),
        ("product", "dot", "float32", (9, 90, 5)),
        ("direct", "euclidean", "float32", (37, 21, 3)),
        ("direct", "dot", "float32", (2, 13, 5)),
        ("boxes", "euclidean", "float32", (13, 90, 3)),
    ],
    ids=str,
)
def test_bounds_hold_on_every_kind_of_data(gpu, take, launched, screen, name, dtype, sizes):
    take(screen)
    for kind in KINDS:
        with about(kind):
            check_bounds(gpu, drawn(kind, *sizes), name, dtype)
    assert launched & set(KERNELS.values()) == {KERNELS[screen]}


@pytest.mark.parametrize(
    ("screen", "name", "dtype", "sizes"),
    [
        ("product", "euclidean", "float32", (131, 300, 141)),
        ("product", "sqeuclidean", "float64", (33, 150, 24)),
        ("product", "cosine_similarity", "bfloat16", (3, 150, 24)),
        ("product", "dot", "float16", (3, 150, 24)),
        ("direct", "cityblock", "float32", (131, 45, 9)),
        ("direct", "chebyshev", "float64", (33, 13, 9)),
        ("direct", "cosine", "float32", (33, 13, 9)),
        ("direct", "p0.3", "float32", (3, 13, 141)),
        ("direct", "p0", "float16", (1, 45, 9)),
        ("boxes", "sqeuclidean", "float64", (3, 150, 1)),
        ("boxes", "chebyshev", "float16", (19, 600, 2)),
        ("boxes", "p2.5", "float32", (3, 150, 4)),
    ],
    ids=str,
)
def test_bounds_exclude_most_of_ordinary_data(gpu, take, screen, name, dtype, sizes):
    take(screen)
    arrays = drawn({"euclidean": "far", "sqeuclidean": "far", "p0": "tied"}.get(name, "normal"), *sizes)
    assert check_bounds(gpu, arrays, name, dtype) < (0.05 if screen == "product" else 0.5)


@st.composite
def near_misses(draw):
    """Any scale and offset, uneven coordinates, close pairs, and coordinates that all round the same way."""
    random, d = np.random.default_rng(draw(st.integers(0, 2**32))), draw(st.integers(5, 70))
    queries, corpus = random.standard_normal((2, 16, d))
    if draw(st.booleans()):
        queries = np.sign(queries) * (1 + 2.0**-11 * draw(st.sampled_from([0.99, 1.01])))
        corpus = -queries
    corpus[:8] = queries[:8] * (1 + 10.0 ** draw(st.integers(-8, 0)) * random.standard_normal((8, d)))
    scales = 2.0 ** np.round(draw(st.integers(-70, 60)) + draw(st.sampled_from([0, 6])) * random.standard_normal(d))
    offset = draw(st.sampled_from([0, 0, 10, 1e4]))
    # A whole group of each row, so that no nearer one hides a bound that is too high.
    return [(one + offset) * scales for one in (queries, np.repeat(corpus, 4, 0))]


@settings(max_examples=settings().max_examples // 2)
@given(arrays=near_misses(), name=st.sampled_from(["euclidean", "sqeuclidean", "cosine", "dot"]))
def test_the_product_never_drops_a_true_neighbour(gpu, take, arrays, name):
    take("product")
    check_bounds(gpu, arrays, name)


@pytest.mark.parametrize("name", METRICS)
def test_every_metric_is_ranked(gpu, take, name):
    take(None)
    queries, corpus = drawn("normal", 1, 13, 9)
    corpus[3], corpus[0, 2], corpus[5, 1] = queries[0], np.nan, np.inf
    corpus[6] *= 1e25
    check_knn(gpu, queries, corpus, 15, **METRICS[name].keywords)


@pytest.mark.parametrize(
    ("screen", "name", "dtype", "kind", "sizes", "limit"),
    [
        ("product", "euclidean", "float32", "normal", (2, 150, 37), {"k": 3}),
        ("product", "cosine_similarity", "float16", "duplicated", (2, 90, 9), {"r": 0.6}),
        ("product", "dot", "float64", "not_finite", (2, 70, 9), {"k": 1}),
        ("direct", "cityblock", "float32", "tied", (1, 300, 3), {"k": 40}),
        ("boxes", "euclidean", "float32", "tied", (2, 300, 2), {"k": 5}),
        ("boxes", "chebyshev", "float64", "outlier", (1, 150, 3), {"r": 1.0}),
    ],
    ids=str,
)
def test_screens_change_no_bit(gpu, take, screen, name, dtype, kind, sizes, limit):
    take(screen)
    check_search(gpu, *drawn(kind, *sizes), dtype=dtype, metric=name, **limit)


@pytest.mark.parametrize(("screen", "d"), [("product", 9), ("direct", 3), ("boxes", 2)])
def test_padded_batches_against_themselves_in_chunks(gpu, take, monkeypatch, screen, d):
    take(screen)
    monkeypatch.setattr(tasks, "CHUNK_BYTES", 1)
    rows = drawn("normal", 1, 10, d)[1].reshape(2, 5, d)
    rows[0, 3:] = rows[1, 1:] = np.nan
    check_search(gpu, rows, k=2, query_lengths=[3, 1])
    check_search(gpu, rows[::-1], r=np.inf, query_lengths=[2, 3])


@pytest.mark.parametrize("screen", KERNELS)
def test_a_later_chunk_of_one_item(gpu, take, monkeypatch, screen):
    take(screen)
    monkeypatch.setattr(tasks, "CHUNK_BYTES", 1)
    chunks = tasks.Task.chunks
    monkeypatch.setattr(tasks.Task, "chunks", lambda *arguments: list(chunks(*arguments))[1:])
    check_knn(gpu, *drawn("normal", 130, 21, 4), 2, first=128)


@pytest.fixture
def small_tiles(monkeypatch):
    """One warp for each query, as when there are thousands, with one bound for each of its threads."""
    for name, value in {"LEAST_LONE_WARPS": 0, "MANY_BOUNDS": 1, "FEW_BOUNDS": 1}.items():
        monkeypatch.setattr(ranking, name, value)
    monkeypatch.setattr(measuring, "SHORT_ROWS", 32)


@pytest.mark.parametrize(("kind", "k"), [("normal", 3), ("improving", 3), ("all_equal", 33)])
def test_a_scan_of_several_steps(gpu, take, small_tiles, kind, k):
    take("product")
    check_knn(gpu, *drawn(kind, 1, 270, 5), k)


@pytest.fixture
def runs(gpu, monkeypatch):
    """Each program that has run, with its tensors."""
    found, run = [], Program.run
    monkeypatch.setattr(
        Program, "run", lambda program, tensors: found.append((program, tensors)) or run(program, tensors)
    )
    return found


def one_query_among_rows_too_small_for_float16():
    queries, corpus = drawn("normal", 2, 450, 9)
    queries[1] *= 1e-9
    queries[0] = corpus[7]
    corpus[30:] *= 1e-9
    return queries, corpus


def test_a_query_that_defeats_the_product_is_screened_again(gpu, take, small_tiles, runs):
    take("product")
    check_knn(gpu, *one_query_among_rows_too_small_for_float16(), 1)
    program, (workspace, *_) = runs[-1]
    is_open = arguments_of(program.launches[-1])["is_open"]
    assert to_numpy(workspace)[is_open.offset :].view(np.int32)[:2].tolist() == [0, 1]


def check_radius(gpu, queries, corpus, r, **keywords):
    """One search. Returns each query's number of matches."""
    queries, corpus = rounded(queries, "float32"), rounded(corpus, "float32")
    values, indices, offsets = map(to_numpy, search(gpu, gpu.array(queries), gpu.array(corpus), r=r, **keywords))
    Truth(queries, corpus, **keywords).check_radius(values.astype(float), indices, offsets, r, "float32")
    return np.diff(offsets).tolist()


def test_a_radius_that_defeats_the_product_is_counted_again(gpu, take, runs, monkeypatch):
    take("product")
    monkeypatch.setattr(matching, "WAVE", 1)
    monkeypatch.setattr(matching, "LEAST_PATIENCE", 0)
    counts = check_radius(gpu, *one_query_among_rows_too_small_for_float16(), 2e-9)
    assert counts[0] == 1
    assert counts[1] > 0
    program, tensors = next(run for run in runs if run[0].launches[-1].kernel is matching.match_rows)
    assert tensors[arguments_of(program.launches[-1])["is_open"].slot][:2].tolist() == [0, 1]


def test_a_query_with_many_matches_is_shared_among_programs(gpu, take, runs):
    take("direct")
    queries, corpus = drawn("tied", 3, 300, 3)
    queries[1] = 99
    counts = check_radius(gpu, queries, corpus, 3.0, metric="cityblock")
    assert counts[1] == 0
    assert max(counts) > 64
    assert all(one.count >= 3 * 2 for run in runs for one in run[0].launches if one.kernel is matching.match_rows)


@pytest.mark.parametrize("spare_bytes", [tasks.SPARE_BYTES, 0], ids=["copied", "read in place"])
@pytest.mark.parametrize("slab", [32, 150], ids=["runs of rows", "whole items"])
def test_boxes_of_a_corpus_too_large_to_sort_at_once(gpu, take, monkeypatch, slab, spare_bytes):
    take("boxes")
    monkeypatch.setattr(box_screen, "SLAB_ROWS", slab)
    monkeypatch.setattr(box_screen, "SPARE_BYTES", spare_bytes)
    queries, corpus = drawn("tied", 1, 210, 1)
    corpus = corpus.reshape(3, 70, 1)
    corpus[1, 37:] = corpus[2] = np.nan
    check_knn(gpu, queries, corpus, 4, corpus_lengths=[70, 37, 0])


@pytest.mark.parametrize(("name", "dtype"), [("euclidean", "float32"), ("dot", "float64")])
def test_a_thread_for_each_query(gpu, take, launched, monkeypatch, name, dtype):
    take(None)
    monkeypatch.setattr(routes, "LEAST_SINGLE_QUERIES", 0)
    rows = np.stack([drawn(kind, 2, 37, 3)[1] for kind in ("tied", "not_finite", "normal")])
    keywords = METRICS[name].keywords | {"query_lengths": [37, 34, 1]}
    found = check_search(gpu, rows, dtype=dtype, k=1, **keywords)
    assert launched == {"find_nearest"}
    ranked = search(gpu, gpu.array(rows[1, :2], dtype), gpu.array(rows[1, :34], dtype), k=34, **METRICS[name].keywords)
    for query, (values, indices) in enumerate(zip(*map(to_numpy, ranked), strict=True)):
        assert_same_bits([one[1, query] for one in found], [one[indices != query][:1] for one in (values, indices)])


def test_chamfer_of_small_clouds_needs_no_screen(gpu, monkeypatch):
    kernels = []
    monkeypatch.setattr(Program, "run", lambda program, tensors: kernels.extend(one.kernel for one in program.launches))
    clouds = [torch.zeros(32, 1024, 3, device=gpu.device, requires_grad=True) for _ in range(2)]
    with nf.engine("gpu"):
        nf.chamfer(*clouds).sum().backward()
    searching, averaging = {"find_nearest", "add_listed_slopes", "add_open_runs"}, {"reduce_rows", "spread_gradient"}
    assert {kernel.__name__ for kernel in kernels} == searching | averaging


@pytest.mark.parametrize("sizes", [(0, 5, 3), (1, 0, 3), (1, 3, 0)], ids=str)
def test_empty_inputs(gpu, take, sizes):
    take(None)
    n, m, d = sizes
    for limit in ({"k": 2}, {"r": 0.0}):
        check_search(gpu, np.ones((n, d)), np.ones((m, d)), **limit)


def test_too_many_matches_are_refused(gpu, take):
    take(None)
    with pytest.raises(ValueError, match="6 matches"):
        search(gpu, gpu.array(np.ones((3, 2))), r=0, max_matches=5)
    assert len(search(gpu, gpu.array(np.ones((3, 2))), r=0, max_matches=6).values) == 6


def test_a_list_too_long_to_sort_is_refused(gpu):
    measure, rows = named_measure(None, {}), gpu.array([[[0.0]]])
    with pytest.raises(ValueError, match="k must be under"):
        searcher.knn(
            Search(measure.metric, measure.params, *["float32"] * 3, screens=False),
            rows,
            rows.expand(1, 2**31, 1),
            None,
            None,
            2**30,
        )


def test_a_refusal_leaves_later_queries_unsearched(gpu, take, runs, monkeypatch):
    take(None)
    monkeypatch.setattr(tasks, "CHUNK_BYTES", 1)
    with pytest.raises(ValueError, match="at least") as refusal:
        search(gpu, gpu.array(np.ones((300, 2))), gpu.array(np.ones((4, 2))), r=0, max_matches=5)
    assert len(runs) == 1
    # A card runs a whole chunk's programs at once.
    assert gpu.device == "cuda" or "at least 8 matches" in str(refusal.value)


@pytest.mark.parametrize(
    ("name", "dtype", "d", "k", "has_rows", "chunk"),
    [
        ("sqeuclidean", "float32", 1, 1, False, 99),
        ("cosine", "float16", 9, 3, False, 99),
        ("euclidean", "float64", 2, 2, False, 11),
        ("chebyshev", "float32", 2, 2, True, 11),
    ],
)
def test_gradients_of_listed_pairs(gpu, monkeypatch, name, dtype, d, k, has_rows, chunk):
    """In blocks so small that runs cross them, for several rounds."""
    monkeypatch.setattr(listed, "PAIRS", 4)
    monkeypatch.setattr(listed, "CHUNK_PAIRS", chunk)
    q, random, working = 18 // k, np.random.default_rng(0), working_type((dtype,), "float64")
    arrays = [rounded(one, dtype) for one in drawn("normal", q, 6, d)]
    arrays[1][5] = np.nan
    columns = random.permutation([-1] * 2 + [2] * 11 + [0, 0, 1, 4, 4]).reshape(q, k)
    rows = random.integers(0, q, q) if has_rows else np.arange(q)
    upstream = rounded(random.standard_normal((q, k)), working) * (columns >= 0)
    expected = Truth(*arrays, name).expected(np.broadcast_to(rows[:, None], columns.shape), columns, upstream)
    measure = named_measure(name, {})
    found = searcher.gradients(
        Search(measure.metric, measure.params, dtype, dtype, working),
        *(gpu.array(one, dtype) for one in arrays),
        gpu.array(rows, "int64") if has_rows else None,
        gpu.array(columns, "int64"),
        gpu.array(np.where(columns < 0, np.nan, upstream), working),
        (True, True),
    )
    for gradient, wanted in zip(found, expected.gradients, strict=True):
        wanted.check(to_float64(gradient), working, dtype)


@pytest.mark.parametrize(
    ("name", "screen", "limit"),
    [("mahalanobis", "direct", {"k": 2}), ("weighted_p0", "direct", {"r": 12.0}), ("weighted_jaccard", None, {"k": 2})],
    ids=str,
)
def test_coordinates_of_two_items(gpu, take, launched, monkeypatch, name, screen, limit):
    take(screen)
    monkeypatch.setattr(listed, "PAIRS", 8)
    check_search(gpu, *drawn("tied", 1, 7, 5), gradients=True, **limit, **FITTED_METRICS[name].keywords_for(5))
    assert "add_listed_slopes" in launched


@pytest.mark.parametrize("d", [1, 2])
def test_the_curve_moves_from_each_cell_to_one_beside_it(gpu, take, d):
    take("boxes")
    grid = np.stack(np.meshgrid(*[np.arange(4)] * d), -1).reshape(-1, d)
    # Once squashed, these lie one in each quarter of an axis.
    rows = gpu.array(np.array([-(2.0**16), -1, 1, 2.0**16])[grid][None])
    measure = named_measure("euclidean", {})
    labels = searcher.prepare(Search(measure.metric, measure.params, *["float32"] * 3), rows)[0]
    assert (np.abs(np.diff(grid[to_numpy(labels[0])], axis=0)).sum(1) == 1).all()
