"""Every kernel over all pairs against the float64 reference, on sizes that are not whole tiles."""

import numpy as np
import pytest

from nearfar.engines.gpu import direct_backward, product, programs, tiles
from nearfar.testing import OPERATORS, to_float64
from nearfar.testing.data import clustered, far, tied
from nearfar.testing.metrics import METRICS
from nearfar.testing.records import normal, sample
from nearfar.testing.reference import upstream_for

CDIST, PDIST = OPERATORS["cdist"], OPERATORS["pdist"]
PRODUCTS = ["euclidean", "sqeuclidean", "cosine", "dot"]
PRODUCT_KERNELS = {"pack_rows", "product_pairs", "repair_listed", "repair_dense", "product_slopes"}


def awkward_sets(n, m, d, name):
    """Ordinary rows, and among them equal, close, zero, huge and tiny ones."""
    x, y = sample((n, d), (m, d)).arrays()
    largest = 1e12 if name in ("dot", "sqeuclidean") else 1e25
    y[0] = x[0]
    y[-1] = x[-1] + 1e-3 * y[-1]
    x[1] = y[1] = 0
    x[2] *= largest
    x[3] /= largest
    return x, y


@pytest.mark.parametrize("name", METRICS)
def test_every_metric(gpu, name):
    gpu.check(CDIST, *awkward_sets(6, 9, 5, name), **METRICS[name].keywords)


@pytest.mark.parametrize(
    ("name", "dtype", "shapes"),
    [
        ("euclidean", "float32", ((37, 3), (21, 3))),
        ("sqeuclidean", "float32", ((2, 13, 4), (2, 20, 4))),
        ("cosine", "float32", ((13, 3), (70, 3))),
        ("cityblock", "float32", ((35, 12), (68, 12))),
        ("cityblock", "float64", ((2, 17, 9), (2, 19, 9))),
        ("chebyshev", "float32", ((17, 9), (19, 9))),
        ("p3", "float16", ((17, 9), (19, 9))),
        ("euclidean", "float32", ((3, 141), (13, 141))),
        ("cosine", "bfloat16", ((11, 40), (1, 40))),
        ("euclidean", "float32", ((3, 2), (600, 2))),
        ("cityblock", "float32", ((1, 6), (1031, 6))),
    ],
    ids=str,
)
def test_direct_tiles(gpu, launched, name, dtype, shapes):
    gpu.check(CDIST, *sample(*shapes).arrays(), dtype=dtype, **METRICS[name].keywords)
    assert not launched & PRODUCT_KERNELS


@pytest.mark.parametrize("operator", [CDIST, PDIST], ids=["mirrored", "condensed"])
@pytest.mark.parametrize(("name", "shape"), [("euclidean", (2, 7, 3)), ("chebyshev", (37, 3)), ("cityblock", (68, 9))])
def test_direct_tiles_of_one_set(gpu, operator, name, shape):
    out = gpu.check(operator, *sample(shape, draw=tied).arrays(), **METRICS[name].keywords)
    assert operator is PDIST or np.array_equal(out, out.mT)


def test_the_wide_tile_redoes_pairs_that_leave_the_range(gpu):
    gpu.check(CDIST, *awkward_sets(17, 19, 9, "p3"), p=3)


@pytest.mark.parametrize("name", PRODUCTS)
def test_the_product_leaves_awkward_pairs_to_the_direct_kernels(gpu, launched, name):
    gpu.check(CDIST, *awkward_sets(37, 45, 19, name), metric=name)
    assert launched >= PRODUCT_KERNELS


@pytest.mark.parametrize(
    ("name", "dtype", "draw", "shapes"),
    [
        ("euclidean", "float32", normal, ((131, 41), (70, 41))),
        ("euclidean", "float32", far, ((2, 33, 24), (2, 600, 24))),
        ("euclidean", "float32", clustered, ((65, 17), (52, 17))),
        ("euclidean", "float16", normal, ((33, 24), (36, 24))),
        ("euclidean", "bfloat16", far, ((33, 24), (36, 24))),
        ("cosine", "bfloat16", normal, ((33, 24), (36, 24))),
        ("sqeuclidean", "float64", far, ((67, 18), (35, 18))),
        ("cosine", "float64", normal, ((33, 18), (35, 18))),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_product_tiles(gpu, launched, name, dtype, draw, shapes):
    gpu.check(CDIST, *sample(*shapes, draw=draw).arrays(), dtype=dtype, metric=name)
    assert launched >= PRODUCT_KERNELS


@pytest.mark.parametrize("operator", [CDIST, PDIST], ids=["mirrored", "condensed"])
@pytest.mark.parametrize(("name", "shape"), [("euclidean", (140, 17)), ("cosine", (2, 35, 17))])
def test_product_tiles_of_one_set(gpu, launched, operator, name, shape):
    (x,) = sample(shape).arrays()
    x[..., -1, :] = x[..., 0, :]
    out = gpu.check(operator, x, metric=name)
    assert launched >= PRODUCT_KERNELS
    if operator is CDIST:
        assert np.array_equal(out, out.mT)
        assert not out[..., 0, [0, -1]].any()


@pytest.mark.parametrize("name", ["euclidean", "cosine"])
def test_rows_that_are_not_finite_spoil_only_their_own_pairs(gpu, name):
    x, y = sample((33, 17), (35, 17)).arrays()
    x[4, 2], y[7, 5] = np.nan, np.inf
    upstream = upstream_for((33, 35))
    upstream[4], upstream[:, 7] = 0, 0
    gpu.check(CDIST, x, y, upstream=upstream, metric=name)


@pytest.mark.parametrize(("name", "dtype"), [("euclidean", "float32"), ("cosine", "float16")])
def test_the_tiles_for_long_rows(gpu, monkeypatch, name, dtype):
    monkeypatch.setattr(product, "LONGEST_SHORT_ROW", 0)
    monkeypatch.setattr(product, "MOST_PLAIN_STEPS", 0)
    gpu.check(CDIST, *sample((33, 150), (35, 150)).arrays(), dtype=dtype, metric=name)


def test_a_long_gradient_is_summed_in_chunks(gpu, monkeypatch):
    monkeypatch.setattr(direct_backward, "MOST_STEPS", 4)
    gpu.check(CDIST, *sample((3, 5), (150, 5)).arrays(), p=1)


@pytest.mark.parametrize("draw", [normal, clustered], ids=["product kept", "product skipped"])
def test_a_sample_of_tiles_decides_for_the_others(gpu, monkeypatch, draw):
    card = programs.card(0)._replace(processors=1, shared_bytes=101_376)
    monkeypatch.setattr(programs, "card", lambda ordinal: card)
    monkeypatch.setattr(product, "LEAST_SAMPLED_WORK", 1)
    x, y = sample((5, 52, 17), (5, 64, 17), draw=draw).arrays("float32")
    # This item is not in the sample and would pass the guard, so its bits show which kernel made it.
    x[3], y[3] = sample((52, 17), (64, 17)).arrays("float32")
    out = gpu.call(CDIST, gpu.array(x), gpu.array(y))
    CDIST.expected([x, y], {}).values.check(to_float64(out), "float32")
    alone = gpu.call(CDIST, gpu.array(x[3]), gpu.array(y[3]))
    assert np.array_equal(to_float64(out[3]), to_float64(alone)) == (draw is normal)


def test_without_room_for_copies_the_inputs_are_read_in_place(gpu, launched, monkeypatch):
    monkeypatch.setattr(tiles, "_SPARE_BYTES", 0)
    gpu.check(CDIST, *sample((32, 17), (33, 17)).arrays())
    assert launched <= {"direct_pairs", "direct_slopes", "sum_partials"}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("shape", [(9, 10), (9, 70), (40, 3), (33, 40)], ids=["tiny", "deep", "wide", "product"])
def test_equal_rows_in_different_layouts_are_at_cosine_distance_zero(gpu, shape, dtype):
    (x,) = sample(shape).arrays(dtype)
    y = np.asfortranarray(x)
    x[:, 1], y[:, 1] = 0.0, -0.0
    out = gpu.call(CDIST, gpu.array(x, dtype), gpu.array(y, dtype), metric="cosine")
    assert not to_float64(out).diagonal().any()
