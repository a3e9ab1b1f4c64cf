"""Caffe2's and Paddle's operators: known values, saved norms and the gradient functions."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import nearfar as nf
from nearfar.compat import caffe2, paddle
from nearfar.testing import OPERATORS, about, cases, formulas, to_float64, type_of
from nearfar.testing.contract import ExpectedValues
from nearfar.testing.dtypes import rounded, working_type
from nearfar.testing.records import sample

WITH_GRADIENTS = [operator for operator in OPERATORS.values() if operator.gradient_name]
COS_SIM = OPERATORS["compat.paddle.cos_sim"]


def check_gradient_function(backend, operator, arrays, dtype, keywords):
    expected = operator.expected(arrays, keywords)
    inputs, working = [backend.array(array, dtype) for array in arrays], working_type((dtype,), backend.widest)
    with nf.engine(backend.engine):
        found = operator.gradients(inputs, backend.array(expected.upstream, working), **keywords)
    gradient_type = dtype if "float" in dtype else working
    for gradient, wanted in zip(found, expected.gradients, strict=True):
        assert (type(gradient), type_of(gradient)) == (type(inputs[0]), gradient_type)
        wanted.check(to_float64(gradient), working, gradient_type)


@pytest.mark.usefixtures("poisoned")
@pytest.mark.parametrize(
    "case", cases(WITH_GRADIENTS, ["float32", "float64", "uint8"]) + cases([COS_SIM], ["float16"]), ids=str
)
def test_gradient_functions(case):
    for one in case.operator.samples(case.variant):
        with about(one):
            check_gradient_function(case.backend, case.operator, one.arrays(case.dtype), case.dtype, one.keywords)


@pytest.mark.parametrize("operator", WITH_GRADIENTS, ids=lambda operator: operator.name)
def test_gradient_functions_check_grad(operator):
    x, y = map(torch.tensor, operator.layouts[0].arrays())
    grad = torch.ones_like(operator.result(x, y))
    for wrong, error, message in (
        (grad[:2], ValueError, r"grad must have shape \(3,.*got \(2,"),
        (grad[..., None], ValueError, "grad must have shape"),
        (grad.numpy(), TypeError, "grad must be an array of PyTorch, as x is, got ndarray"),
        (grad.cfloat(), TypeError, "grad must hold real numbers, got dtype complex64"),
        (grad.to("meta"), ValueError, "x and grad must be on one device, got cpu and meta"),
    ):
        with pytest.raises(error, match=message):
            operator.gradients([x, y], wrong)


@pytest.mark.parametrize("operator", WITH_GRADIENTS, ids=lambda operator: operator.name)
def test_gradient_functions_are_differentiable_and_batch(operator):
    def function(x, y, grad):
        return operator.gradients([x, y], grad)

    x, y = (torch.tensor(array, requires_grad=True) for array in operator.layouts[0].arrays())
    grad = operator.result(x, y).detach().requires_grad_()
    assert torch.autograd.gradcheck(function, (x, y, grad), check_forward_ad=True)
    batched = torch.vmap(function, (0, None, None))(torch.stack([x + 1, x]), y, grad)
    torch.testing.assert_close([one[1] for one in batched], list(function(x, y, grad)))


def test_known_values():
    assert_array_equal(caffe2.squared_l2_distance(np.float32([[4096]]), np.float32([[4097]])), [0.5])
    assert_array_equal(caffe2.l1_distance([[5] * 4], [[1] * 4]), [16])
    assert_array_equal(caffe2.dot_product([2, 15, 2, 7, 12], [3, 12, 9, 3, 18]), [6, 180, 18, 21, 216])
    assert_array_equal(caffe2.dot_product(2, 3), [6], strict=False)
    long, short = [[1, 2, 3, 4]], [[10, 100]]
    for x, y in ((long, short), (short, long)):
        assert_array_equal(caffe2.dot_product_with_padding(x, y), [210])
        assert_array_equal(caffe2.dot_product_with_padding(x, y, pad_value=1000), [7210])
        assert_array_equal(caffe2.dot_product_with_padding(x, y, replicate=True), [640])
    assert_array_equal(caffe2.dot_product_with_padding_gradient(long, short, [2], replicate=True)[1], [[8, 12]])


def test_half_of_a_square_that_overflows(backend):
    out = backend.check(OPERATORS["compat.caffe2.squared_l2_distance"], [[2.5e19, 0]], [[0, 0]])
    assert_allclose(out, [3.125e38], rtol=1e-5)


def test_the_floors():
    assert_array_equal(caffe2.l1_distance_gradient([[1e-12, -2e-12, 0]], [[0, 0, 0]], [1])[0], [[0, -1, 0]])
    assert_allclose(caffe2.cosine_similarity([[3e-8, 4e-8]], [[3, 4]]), [0.05], rtol=1e-12)
    assert_allclose(caffe2.cosine_similarity_gradient([[0, 0]], [[3, 4]], [1])[0], [[6e5, 8e5]], rtol=1e-10)


@pytest.mark.usefixtures("poisoned")
@pytest.mark.parametrize("case", cases([COS_SIM]), ids=str)
def test_saved_norms(case):
    extreme = [1e30 * np.eye(2), np.array([[3e-30, 4e-30], [0, 0]])], [np.full((1, 2), 1e38), np.full((1, 2), 3.0)]
    for arrays in (*(one.arrays() for one in COS_SIM.layouts), *extreme):
        arrays = [rounded(array, case.dtype) for array in arrays]
        with nf.engine(case.backend.engine):
            _, *norms = paddle.cos_sim(*(case.backend.array(array, case.dtype) for array in arrays))
        for found, array in zip(norms, arrays, strict=True):
            exact = formulas.norm(array.reshape(len(array), np.prod(array.shape[1:])))[:, None]
            ExpectedValues(exact, exact).check(to_float64(found), case.dtype)
        check_gradient_function(case.backend, COS_SIM, arrays, case.dtype, {})


def test_only_the_cosine_is_differentiable():
    x, y = (torch.tensor(array, requires_grad=True) for array in sample((3, 4), (1, 4)).arrays())
    assert [result.requires_grad for result in paddle.cos_sim(x, y)] == [True, False, False]


def test_the_gradient_reads_the_saved_norms():
    x, y = np.array([[3.0, 4.0]]), np.array([[0.0, 2.0]])
    dx, _ = paddle.cos_sim_grad(x, y, [[0.0]], [[10.0]], [[2.0]], [[1.0]])
    assert_allclose(dx, [[0, 0.1]])


@pytest.mark.parametrize("need_x", [True, False])
@pytest.mark.parametrize("need_y", [True, False])
def test_a_gradient_that_is_not_needed_is_none(need_x, need_y):
    x, y = sample((3, 4), (1, 4)).arrays("float32")
    arguments = x, y, *paddle.cos_sim(x, y), np.ones((3, 1))
    found = paddle.cos_sim_grad(*arguments, need_x=need_x, need_y=need_y)
    for gradient, full, is_needed in zip(found, paddle.cos_sim_grad(*arguments), (need_x, need_y), strict=True):
        assert np.allclose(gradient, full, rtol=1e-12, atol=0) if is_needed else gradient is None


@pytest.mark.parametrize("name", ["out", "x_norm", "y_norm", "grad"])
def test_the_gradient_checks_every_shape(name):
    x, y = sample((3, 4), (1, 4)).arrays()
    given = dict(zip(("out", "x_norm", "y_norm"), paddle.cos_sim(x, y), strict=True), grad=np.ones((3, 1)))
    for shape in ((3,), (2, 1), (3, 1) if name == "y_norm" else (1, 1)):
        with pytest.raises(ValueError, match=f"{name} must have shape"):
            paddle.cos_sim_grad(x, y, **given | {name: np.ones(shape)})
