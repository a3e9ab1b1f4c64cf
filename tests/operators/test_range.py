"""Answers that fit, though something on the way to them does not. Each kind was found by `benchmarks.accuracy`."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import nearfar as nf
from nearfar.compat import caffe2, paddle
from nearfar.testing import OPERATORS, Backend, to_float64

pytestmark = pytest.mark.usefixtures("poisoned")

CHAMFER, PADDED = OPERATORS["chamfer"], OPERATORS["compat.caffe2.dot_product_with_padding"]


@pytest.mark.parametrize("d", [40, 2100])  # the longer rows are otherwise cut into pieces
@pytest.mark.parametrize("size", [1.5e38, 1e-43], ids=["overflowing", "subnormal"])
@pytest.mark.parametrize("p", [2, 2.5, 0.5])
def test_the_gradient_of_a_distance_that_has_lost_its_digits(p, size, d):
    x, y = np.random.default_rng(d).uniform(-1, 1, (2, 11, d))
    x[3], x[9], y[10] = x[3] * size, x[9] * size, y[10] * size
    for name, arrays in (("cdist", (x, y)), ("cdist", (x,)), ("pdist", (x,))):
        Backend("torch", "cpu").check(OPERATORS[name], *arrays, p=p)


@pytest.mark.parametrize(
    ("row", "p"),
    [([1e38] * 64 + [0], 0.1), ([1e-45, 1e-42], 0.1), ([1e-42, 2e-42, 3e-42], -0.2)],
    ids=["overflowing", "subnormal", "negative p"],
)
def test_a_gradient_below_p_one_whose_factors_leave_the_range(torch_backend, row, p):
    torch_backend.check(OPERATORS["vector_norm"], row, p=p, upstream=np.array(1.0))


def eager_and_transformed(function, *arrays):
    """Only the first can look at a result before it returns."""
    tensors = [torch.tensor(array, dtype=torch.float32) for array in arrays]
    return function(*tensors), torch.func.vmap(function)(*(one[None] for one in tensors))[0]


@pytest.mark.parametrize(("metric", "far"), [("sqeuclidean", 2e19), ("cityblock", 2e38)])
def test_a_chamfer_distance_with_one_term_that_overflows(backend, metric, far):
    x, y = np.random.default_rng(0).standard_normal((2, 2, 50, 3))
    x[0, 7], y[0, 20] = far, far / 100  # the nearest of many rows at an infinite distance
    x[1], y[1] = x[1] * 1e-17, y[1] * 1e-17
    out = backend.check(CHAMFER, x, y, metric=metric, upstream=np.ones(2))
    assert np.isfinite(out).all()
    for found in eager_and_transformed(lambda x, y: nf.chamfer(x, y, metric), x[0], y[0]):
        assert_allclose(to_float64(found), out[0], rtol=2e-5)


@pytest.mark.parametrize("keywords", [{"replicate": True}, {"pad_value": 2.0}], ids=str)
def test_a_padded_product_whose_parts_overflow(backend, keywords):
    long, short = [[3e38, 3e38, -3e38, -2e38], [1, 2, 3, 4]], [[2, 2], [2, 2]]
    for arrays in ((long, short), (short, long)):
        assert_allclose(backend.check(PADDED, *arrays, upstream=np.full(2, 0.25), **keywords), [2e38, 20], rtol=1e-5)
        for found in eager_and_transformed(lambda x, y: caffe2.dot_product_with_padding(x, y, **keywords), *arrays):
            assert_allclose(found, [2e38, 20], rtol=1e-5)


def test_a_subnormal_vector_is_divided_by_eps_with_all_its_digits(torch_backend):
    rows = [[1e-43, 3e-44, -2e-43], [3, 4, 0], [0, 0, 0], [3e38, 3e38, 1]]
    torch_backend.check(OPERATORS["compat.torch.normalize"], rows)


def test_a_cosine_s_slope_that_fits_only_once_it_is_weighed(torch_backend):
    for name in ("paired", "cdist"):
        upstream = np.full((1,) * (1 + (name == "cdist")), 2.0**-20)
        torch_backend.check(OPERATORS[name], [[3e-43, 4e-43]], [[1e-43, 0]], metric="cosine", upstream=upstream)


@pytest.mark.filterwarnings("ignore:overflow")
def test_paddle_s_gradient_from_a_norm_that_has_overflowed():
    x, y = np.float32([[2.4e38, 3.2e38]]), np.float32([[1, 0]])
    _, dy = paddle.cos_sim_grad(x, y, *paddle.cos_sim(x, y), np.ones((1, 1), np.float32))
    assert_allclose(dy, [[0, 0.8]], atol=1e-4)
