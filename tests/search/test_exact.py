"""Searches are exact on any data, for any k and any radius."""

import math

import numpy as np
import pytest

import nearfar as nf
from nearfar.engines.portable import numpy_arrays, torch_arrays
from nearfar.testing import METRICS, OPERATORS, about, available_backends
from nearfar.testing.dtypes import REALS, as_values_of
from nearfar.testing.neighbours import Truth
from nearfar.testing.search_calls import check_search, search, to_numpy
from nearfar.testing.search_data import KINDS, drawn

pytestmark = pytest.mark.usefixtures("poisoned")


@pytest.mark.parametrize("metric", OPERATORS["knn"].variants)
def test_every_kind_of_data(backend, metric):
    for kind in KINDS:
        with about(kind):
            check_search(backend, *drawn(kind, 9, 45, 11), k=7, **METRICS[metric].keywords)


@pytest.mark.parametrize("metric", ["euclidean", "cosine_similarity"])
@pytest.mark.parametrize("kind", KINDS)
def test_radius_is_the_start_of_knn(backend, metric, kind):
    arrays = drawn(kind, 9, 45, 11)
    values, indices = check_search(backend, *arrays, metric=metric, k=45)
    sign = 1 if metric == "euclidean" else -1
    for r in (values[0, 0], values[2, 20], sign * math.inf, -sign * math.inf, 0):
        if not math.isnan(r):
            found, within = check_search(backend, *arrays, metric=metric, r=r), sign * values <= sign * r
            assert found.values.tolist() == values[within].tolist()
            assert found.indices.tolist() == indices[within].tolist()
            assert np.diff(found.offsets).tolist() == within.sum(1).tolist()


@pytest.mark.parametrize("metric", ["euclidean", "dot"])
def test_every_k_is_the_start_of_the_next(backend, metric):
    queries, corpus = drawn("tied", 6, 35, 3)
    corpus[::8, 1] = np.nan
    whole = check_search(backend, queries, corpus, metric=metric, k=40)
    for k in range(1, 40):
        found = search(backend, backend.array(queries), backend.array(corpus), metric=metric, k=k)
        for part, expected in zip(found, whole, strict=True):
            np.testing.assert_array_equal(to_numpy(part), expected[:, :k])


@pytest.mark.parametrize("kind", KINDS)
def test_a_row_is_never_its_own_neighbour(backend, kind):
    rows = drawn(kind, 9, 30, 11)[1]
    for limit in ({"k": 1}, {"k": 30}, {"r": 4}):
        check_search(backend, rows, **limit)


def test_a_corpus_that_is_given_is_searched_whole(backend):
    rows = backend.array(drawn("normal", 6, 9, 3)[1])
    assert search(backend, rows, rows, k=1).indices.flatten().tolist() == list(range(9))


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "dot", "p2.5", "p0.3"])
def test_equal_rows_tie_wherever_they_lie(backend, metric):
    queries, corpus = drawn("normal", 7, 3, 13)
    values, indices = check_search(backend, queries, np.tile(corpus, (43, 1)), k=129, **METRICS[metric].keywords)
    assert (values.reshape(7, 3, 43) == values[:, ::43, None]).all()
    assert (np.diff(indices.reshape(7, 3, 43)) == 3).all()


def test_infinity_comes_before_nan_and_nan_before_nothing(backend):
    corpus = [[np.nan], [np.inf], [2], [np.nan], [np.inf]]
    values, indices = check_search(backend, np.ones((6, 1)), corpus, k=6)
    np.testing.assert_array_equal(values[0], [1, np.inf, np.inf, np.nan, np.nan, np.inf])
    assert indices[0].tolist() == [2, 1, 4, 0, 3, -1]
    values, indices = check_search(backend, -np.ones((6, 1)), corpus, metric="dot", k=6)
    np.testing.assert_array_equal(values[0], [-2, -np.inf, -np.inf, np.nan, np.nan, -np.inf])
    assert indices[0].tolist() == [2, 1, 4, 0, 3, -1]


def test_both_zeros_tie(backend):
    assert check_search(backend, np.zeros((6, 1)), [[-1], [1], [-1], [1]], metric="dot", k=4).indices[0].tolist() == [
        0,
        1,
        2,
        3,
    ]


HARD_CASES = {
    "far": ([[2**20 + 7]], [[2**20], [2**20 + 2], [2**20 + 7]], [2, 1, 0], [0, 5, 7]),
    "two of four ties": ([[0, 0]], [[1, 0], [0, 1], [-1, 0], [0, -1]], [0, 1], [1, 1]),
    "four ties": ([[0, 0]], [[1, 0], [0, 1], [-1, 0], [0, -1]], [0, 1, 2, 3], [1] * 4),
    "large k": ([[0]], np.arange(6000)[:, None], list(range(5000)), list(range(5000))),
}


@pytest.mark.parametrize("name", HARD_CASES)
@pytest.mark.parametrize(("copies", "others"), [(1, 0), (8, 0), (150, 1000)])
def test_hard_cases(backend, name, copies, others):
    query, corpus, indices, values = HARD_CASES[name]
    further = np.array(query) + 10_000 + np.arange(others)[:, None]
    arrays = np.repeat(query, copies, 0), np.concatenate([corpus, further])
    found = search(backend, *map(backend.array, arrays), k=len(indices))
    assert (to_numpy(found.indices) == indices).all()
    assert (to_numpy(found.values) == values).all()


@pytest.mark.parametrize("others", [0, 1000])
def test_duplicates_find_each_other(backend, others):
    rows = np.concatenate([[[0, 0], [0, 0], [3, 4]], 100 + np.arange(2 * others).reshape(others, 2)])
    assert search(backend, backend.array(rows), k=1).indices[:3, 0].tolist() == [1, 0, 0]


def test_bfloat16_cosines_do_not_tie_falsely(torch_backend):
    found = check_search(torch_backend, [[1, 0]] * 6, [[1, 2**-5], [1, 2**-6]], dtype="bfloat16", metric="cosine", k=1)
    assert (found.indices == 1).all()


def test_every_type(backend):
    # A CPU kernel is compiled for each type. These cover its ways to read one: half, narrow and wide integer.
    for dtype in ("float16", "uint8", "int64") if backend.engine == "cpu" else REALS:
        if backend.takes(OPERATORS["knn"], dtype):
            with about(dtype):
                check_search(
                    backend, *(as_values_of(one, dtype) for one in drawn("normal", 9, 45, 11)), dtype=dtype, k=5
                )


def test_lists_and_mixed_types():
    values, indices = nf.knn([[0, 0]] * 6, np.array([[6.0, 8.0], [3.0, 4.0]]), k=np.int32(1))
    assert (values.dtype, values.tolist(), indices.tolist()) == (np.float64, [[5]] * 6, [[1]] * 6)


def test_r_is_rounded_as_the_data_is(backend):
    arrays = np.zeros((6, 1)), [[0.1], [0.7], [3e38]]
    for r, count in ((0.1, 1), (0.7, 2), (np.float32(0.7), 2), (backend.array(0.7), 2), (1e300, 3), (-1, 0), (-0.0, 0)):
        assert search(backend, *map(backend.array, arrays), r=r).offsets[1] == count


def test_max_matches_refuses_and_never_truncates(backend):
    rows = backend.array(np.zeros((10, 2)))
    assert len(search(backend, rows, r=0, max_matches=90).indices) == 90
    assert len(search(backend, rows, r=0, max_matches=10**30).indices) == 90
    with pytest.raises(ValueError, match=r"at least 90 matches for r=0\.0, more than max_matches=89"):
        search(backend, rows, r=0, max_matches=89)


def test_max_matches_refuses_early(backend):
    rows = backend.array(np.zeros((100_000, 2)))  # ten billion matches
    with pytest.raises(ValueError, match="more than max_matches=1,000") as error:
        search(backend, rows, r=0, max_matches=1000)
    count = int(str(error.value).split()[4].replace(",", ""))
    assert count > 1000 and (count < 10**8 or backend.engine == "gpu")  # noqa: PT018  A GPU counts before it stores.


@pytest.mark.parametrize("tile_size", [16, 100, 3000])
@pytest.mark.parametrize("backend", [one for one in available_backends() if one.engine == "portable"], ids=str)
def test_the_portable_engine_in_small_tiles(backend, tile_size, monkeypatch):
    for module in (numpy_arrays, torch_arrays):
        monkeypatch.setattr(module, "tile_size", lambda like: tile_size)
    queries, corpus = (rows.reshape(3, -1, 2) for rows in drawn("tied", 3 * 7, 3 * 11, 2))
    corpus[:, 4] = np.nan
    for limit in ({"k": 2}, {"k": 13}, {"r": 1}):
        check_search(backend, queries, corpus, query_lengths=[7, 2, 5], corpus_lengths=[11, 9, 0], **limit)
        check_search(backend, corpus[0], **limit)


@pytest.mark.parametrize(
    ("values", "indices", "message"),
    [
        ([1, 1, 2.001], [0, 1, 2], "break the contract"),
        ([1, 1, 2], [1, 0, 2], "not in order"),
        ([1, 1, 3], [0, 1, 3], "left out"),
        ([1, 1, 1], [0, 1, 1], "twice"),
        ([1, 1, np.inf], [0, 1, -1], "out of range"),
    ],
)
def test_the_checks_can_fail(values, indices, message):
    truth = Truth(np.zeros((1, 1)), np.array([[1.0], [-1], [2], [3]]))
    truth.check_knn(np.array([[1.0, 1, 2]]), np.array([[0, 1, 2]]), 3, "float32")
    with pytest.raises(AssertionError, match=message):
        truth.check_knn(np.array([values], float), np.array([indices]), 3, "float32")
    with pytest.raises(AssertionError, match=message):
        truth.check_radius(np.array(values, float), np.array(indices), np.array([0, 3]), 3, "float32")
