"""The contract for all four inputs of `logsumexp`, on every backend."""

import itertools
import math

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special
from scipy.spatial import distance

import nearfar as nf
from nearfar.operators import logsumexp_plans
from nearfar.testing import FITTED_METRICS, about, cases, to_float64, type_of
from nearfar.testing.dtypes import HALVES, rounded
from nearfar.testing.logsumexp import LOGSUMEXP, LOGSUMEXP_OF_FOUR

pytestmark = pytest.mark.usefixtures("poisoned")

OPERATOR = LOGSUMEXP_OF_FOUR
FAMILIES = cases([OPERATOR], ["float32"], ["sqeuclidean", "cityblock", "cosine", "dot"])


def normal(*shapes):
    random = np.random.default_rng(0)
    return [random.standard_normal(shape) for shape in shapes]


def gradients(backend, *arrays, upstream=1.0, dtype="float32", **keywords):
    inputs = [backend.array(array, dtype) for array in arrays]
    return [to_float64(one) for one in backend.differentiate(OPERATOR, inputs, keywords, upstream)[1]]


def test_the_reference_agrees_with_scipy_and_with_autograd():
    arrays = x, y, scale, bias = normal((2, 4, 3), (5, 3), (), (5,))
    expected = OPERATOR.expected(arrays, {"metric": "euclidean"})
    assert_allclose(expected.values.exact[1], special.logsumexp(scale * distance.cdist(x[1], y) + bias, 1), 1e-14)
    leaves = x, y, scale, bias = [torch.tensor(array, requires_grad=True) for array in arrays]
    (scale * torch.cdist(x, y) + bias).logsumexp(-1).backward(torch.tensor(expected.upstream))
    for leaf, wanted in zip(leaves, expected.gradients, strict=True):
        assert_allclose(wanted.exact, leaf.grad, 1e-12)


@pytest.mark.parametrize("case", cases([OPERATOR], variants=["dot"]), ids=str)
def test_broadcasts_and_empty_sets(case):
    case.check_samples()


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_batch_that_repeats_much_is_done_in_halves(backend, dtype, monkeypatch):
    monkeypatch.setattr(logsumexp_plans, "_SPARE_ITEMS", 0)
    for x, y, bias in [
        ((13, 9), (11, 2, 9), ()),
        ((2, 1, 5, 9), (7, 9), (3, 1, 11, 7)),
        ((9, 8, 9), (5, 1, 2, 9), (1, 2)),
    ]:
        backend.check(OPERATOR, *normal(x, y, (), bias), dtype=dtype, metric="euclidean")


@pytest.mark.parametrize("case", cases([OPERATOR], ["float32"], needs_gradients=True), ids=str)
def test_every_metric(case):
    x, y, bias = normal((9, 6), (19, 6), (19,))
    for scale in (-1.25, 0, 0.5):
        case.check(x, y, scale, bias)


@pytest.mark.parametrize("name", FITTED_METRICS)
def test_metrics_with_parameters(torch_backend, name):
    (x, y, bias), row = normal((9, 6), (19, 6), (19,)), FITTED_METRICS[name]
    y[3], bias[3] = np.nan, -np.inf
    torch_backend.check(OPERATOR, row.domain(x), row.domain(y), -1.25, bias, **row.keywords_for(6))


@pytest.mark.parametrize("case", FAMILIES, ids=str)
def test_masked_rows_count_for_nothing_whatever_they_hold(case):
    for d in (3, 40):
        x, y, bias = normal((2, 7, d), (2, 35, d), (2, 35))
        bias[0, [0, 5, 17, 34]] = bias[1] = -np.inf
        y[0, 5, 1], y[0, 17, 0], y[0, 34], y[1, 2] = np.nan, np.inf, 1e30, np.nan
        out = case.check(x, y, -0.5, bias)
        assert np.isfinite(out[0]).all()
        assert_array_equal(out[1], -np.inf)
        if case.backend.has_gradients:
            dx, dy, dscale, dbias = gradients(case.backend, x, y, -0.5, bias, **case.keywords)
            assert all(np.isfinite(one).all() for one in (dx, dy, dscale, dbias))
            assert not any(one.any() for one in (dx[1], dy[bias == -np.inf], dbias[bias == -np.inf]))


@pytest.mark.parametrize("case", FAMILIES, ids=str)
@pytest.mark.parametrize("scale", [-1, 0, 1])
def test_nan_and_infinity_spoil_only_what_uses_them(case, scale):
    x, y, bias = normal((4, 9, 5), (4, 21, 5), (4, 21))
    x[0, 1, 2], x[0, 4, 0], y[1, 3, 1], bias[2, 5], bias[3, 7] = np.nan, np.inf, np.inf, np.inf, np.nan
    out = case.check(x, y, scale, bias)
    assert np.isfinite(np.delete(out[0], [1, 4])).all()
    assert_array_equal(out[2:], np.broadcast_to([[np.inf], [np.nan]], (2, 9)))
    upstream = 1.0 * np.isfinite(out)
    case.check(x, y, scale, bias, upstream=upstream)
    if case.backend.has_gradients:
        found = gradients(case.backend, x, y, scale, bias, upstream=upstream, **case.keywords)
        assert all(np.isfinite(one).all() for one in found)


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "dot"])
@pytest.mark.parametrize("offset", [1e3, 1e9])
def test_weights_sum_to_one_however_large_the_exponents(torch_backend, metric, offset):
    x, y = normal((50, 40), (450, 40))
    y[225:] = y[:225]  # ties, which a weight taken from the result would count twice
    for row in (0, 49):
        *_, dbias = gradients(torch_backend, x + offset, y, -3, np.zeros(450), upstream=np.eye(50)[row], metric=metric)
        assert dbias.sum() == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("case", cases([OPERATOR], variants=["sqeuclidean", "dot"]), ids=str)
def test_data_of_extreme_size(case):
    degree, reach = 1 if case.variant == "euclidean" else 2, {"float32": 118, "float64": 1000}[case.dtype]
    x, y, bias = normal((7, 30), (19, 30), (19,))
    for power in (reach, -reach):
        size = 2.0 ** (power // degree)
        case.check(x * size, y * size, -(2.0**-power), bias)
    for offset in (2.0**reach, -(2.0**reach)):
        case.check(x, y, -1, bias + offset)


@pytest.mark.parametrize("metric", ["sqeuclidean", "dot"])
def test_a_tiny_scale_brings_values_that_overflow_back_into_range(backend, metric):
    x, y = (1e24 * array for array in normal((7, 5), (19, 5)))
    for scale in (-1e-47, 1e-30, -1e-12, 0):
        assert np.isfinite(backend.check(LOGSUMEXP, x, y, metric=metric, scale=scale)).all()


@pytest.mark.parametrize("d", [3, 1100])
def test_subnormal_distances_keep_their_gradient(torch_backend, d):
    x, y = (1e-43 * array for array in normal((3, d), (4, d)))
    torch_backend.check(LOGSUMEXP, x, y, metric="euclidean", scale=-1)


@pytest.mark.parametrize("increment", [0, 1e-5], ids=["equal", "rising"])
def test_error_does_not_grow_with_the_number_of_terms(backend, increment):
    bias = rounded(increment * np.arange(300_000), "float32")
    x, y = backend.array([[0.0]]), backend.array(np.zeros((len(bias), 1)))
    out = backend.call(LOGSUMEXP, x, y, metric="euclidean", scale=1, bias=backend.array(bias))
    assert_allclose(to_float64(out), special.logsumexp(bias), rtol=0, atol=1e-5)


def test_one_term_gives_its_exponent_exactly(backend):
    x, y = (backend.array(array) for array in ([[0, 0], [3, 4]], [[3, 4]]))
    assert_array_equal(to_float64(backend.call(LOGSUMEXP, x, y, metric=None, scale=-2, bias=1)), [-9, 1])


def test_each_gradient_alone(torch_backend):
    arrays = [rounded(array, "float32") for array in normal((37, 5), (50, 5), (), (50,))]
    expected = OPERATOR.expected(arrays, {"metric": "euclidean"})
    for wanted in range(4):
        inputs = [torch_backend.array(array) for array in arrays]
        inputs[wanted].requires_grad_()
        torch_backend.call(OPERATOR, *inputs, metric="euclidean").backward(torch_backend.array(expected.upstream))
        expected.gradients[wanted].check(to_float64(inputs[wanted].grad), "float32")


def test_one_tensor_on_both_sides(torch_backend):
    x = rounded(normal((19, 6))[0], "float32")
    leaf, keywords = torch_backend.array(x).requires_grad_(), {"metric": "euclidean", "scale": -1}
    torch_backend.call(LOGSUMEXP, leaf, leaf, **keywords).sum().backward()
    first, second = LOGSUMEXP.expected([x, x], keywords, np.ones(19)).gradients
    assert_allclose(to_float64(leaf.grad), first.exact + second.exact, atol=1e-5)


@pytest.mark.parametrize("dtype", HALVES)
def test_half_types_round_each_gradient_once(torch_backend, dtype):
    for shapes in [((7, 24), (900, 24)), ((7, 24), (40, 3, 24))]:
        torch_backend.check(OPERATOR, *normal(*shapes, (), shapes[1][:-1]), dtype=dtype, metric="euclidean")


def test_only_an_array_of_biases_widens_the_result(float64_backend):
    x, (scale, bias) = float64_backend.array(np.eye(2)), (float64_backend.array(one, "float64") for one in (1, [0, 0]))
    for given, result_type in ((scale, "float32"), (bias, "float64")):
        assert type_of(float64_backend.call(OPERATOR, x, x, scale, given, metric="dot")) == result_type


def test_any_number_is_a_scale_or_a_bias(backend):
    x = backend.array([[1, 1]])
    for number in (2, 2.0, np.float16(2), np.int64(2), np.array(2.0), backend.array(2, "int64")):
        with about(repr(number)):
            assert to_float64(backend.call(OPERATOR, x, x, number, number, metric="dot")) == 6
    assert to_float64(backend.call(OPERATOR, x, x, 1, -math.inf, metric="dot")) == -math.inf


def test_a_strided_bias(backend):
    x, y, bias = (rounded(array, "float32") for array in normal((5, 3), (21, 3), (21,)))
    spread = backend.array(np.stack([bias, np.nan * bias], -1))[:, 0]
    inputs, expected = [*map(backend.array, (x, y, -1)), spread], OPERATOR.expected([x, y, np.array(-1.0), bias], {})
    backend.check_inputs(OPERATOR, inputs, {"metric": None}, expected)


@pytest.mark.parametrize(
    ("scale", "bias", "error", "message"),
    [
        (np.ones(1), None, ValueError, r"scale must be a number or a 0-d array, got shape \(1,\)"),
        (1, np.ones(3), ValueError, r"bias must have one entry for each row of y, got shapes \(3,\) and \(2, 5, 4\)"),
        (1, np.ones((3, 5)), ValueError, r"y and bias must have shapes that broadcast, got \(2, 5, 4\) and \(3, 5\)"),
        (1, np.ones((7, 2, 5)), ValueError, r"x and bias must have shapes that broadcast, got \(6, 1, 3, 4\)"),
        (1, np.ones(5, complex), TypeError, "bias must hold real numbers.*complex128"),
        (1, np.ones(5, bool), TypeError, "bias must hold numbers, got dtype bool: to mask.*-inf"),
        (torch.tensor(1.0), None, TypeError, "scale must be a number or, like x, an array of NumPy; got.*PyTorch"),
    ],
)
def test_a_bad_scale_or_bias_is_named(scale, bias, error, message):
    for function in (nf.logsumexp, nf.schema(nf.logsumexp).infer):
        with pytest.raises(error, match=message):
            function(np.ones((6, 1, 3, 4)), np.ones((2, 5, 4)), "dot", scale=scale, bias=bias)


def test_a_bias_on_another_device_is_named():
    with pytest.raises(ValueError, match="x and bias must be on one device, got cpu and meta"):
        nf.logsumexp(torch.ones(3, 4), torch.ones(5, 4), "dot", scale=1, bias=torch.ones(5, device="meta"))


def test_cost():
    x, y, bias = (nf.Spec(shape, np.float32) for shape in ((10**6, 3), (10**7, 3), (10**7,)))
    cost = nf.schema(nf.logsumexp).cost(x, y, "dot", scale=1, bias=bias)
    assert cost == (10**13 * (2 * 3 + 6), 4 * (3 * 10**6 + 4 * 10**7), 4 * 10**6)


def test_the_same_call_gives_the_same_bits(torch_backend):
    large = torch_backend.engine != "portable"
    for (n, m), metric in itertools.product([(900, 800), (3, 40_000)] if large else [(50, 60)], ["euclidean", "dot"]):
        arrays = normal((n, 24), (m, 24), (), (m,))
        runs = (gradients(torch_backend, *arrays, metric=metric) for _ in range(3))
        assert len({tuple(one.tobytes() for one in run) for run in runs}) == 1
