"""Forward mode and second derivatives for every metric, and at the points where formulas break."""

import math

import pytest
import torch
from torch import func
from torch.autograd import gradcheck, gradgradcheck
from torch.utils.checkpoint import checkpoint

import nearfar as nf
from nearfar.compat import caffe2, paddle
from nearfar.testing import METRICS

SECOND_DERIVATIVES = {
    "reverse of reverse": lambda f: func.jacrev(func.jacrev(f)),
    "forward of reverse": func.hessian,
    "reverse of forward": lambda f: func.jacrev(func.jacfwd(f)),
    "forward of forward": lambda f: func.jacfwd(func.jacfwd(f)),
    "double backward": lambda f: lambda x: torch.autograd.functional.hessian(f, x),
}
each_second_derivative = pytest.mark.parametrize("second", SECOND_DERIVATIVES.values(), ids=SECOND_DERIVATIVES)


def test_every_metric(variant_call):
    function, inputs = variant_call.function, variant_call.inputs(requires_grad=True)
    with nf.engine("portable"):  # which computes these derivatives for every engine
        assert gradcheck(function, inputs, fast_mode=True, check_forward_ad=True, check_undefined_grad=False)
        assert gradgradcheck(function, inputs, fast_mode=True, check_fwd_over_rev=True, check_undefined_grad=False)


def test_batched_and_undefined_gradients(call):
    inputs = tuple(one.cpu().double().requires_grad_() for one in call.inputs())
    options = {"fast_mode": True, "check_batched_grad": True}
    assert gradcheck(call.function, inputs, check_forward_ad=True, check_batched_forward_grad=True, **options)
    assert gradgradcheck(call.function, inputs, **options)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda x, y: nf.paired(x, y, axis=(0, 2), keepdims=True), [(2, 3, 2), (2, 1, 2)]),
        (nf.cosine_similarity, [(3,), (2, 4, 3)]),
        (nf.cosine_similarity, [(4, 1, 3), (2, 3)]),
        (nf.cdist, [(2, 1, 3, 2), (3, 4, 2)]),
        (lambda x: nf.cdist(x, metric="cosine"), [(2, 4, 3)]),
        (nf.pdist, [(2, 4, 3)]),
        (nf.vector_norm, [()]),
    ],
)
def test_layouts(function, shapes):
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    assert gradcheck(function, inputs, fast_mode=True, check_forward_ad=True)
    assert gradgradcheck(function, inputs, fast_mode=True, check_fwd_over_rev=True)


@pytest.mark.parametrize("p", [2, 3])
def test_complex_norm(p):
    x = torch.randn(3, 4, dtype=torch.complex128, requires_grad=True)
    assert gradcheck(lambda x: nf.vector_norm(x, p, 1), x, fast_mode=True, check_forward_ad=True)
    assert gradgradcheck(lambda x: nf.vector_norm(x, p, 1), x, fast_mode=True)


def saved_gradient(x, y, grad):
    return paddle.cos_sim_grad(x, y, *paddle.cos_sim(x, y), grad[:, None])


@pytest.mark.parametrize("function", [caffe2.cosine_similarity_gradient, saved_gradient])
def test_gradient_functions_are_differentiable(function):
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((3, 4), (3, 4), (3,))]
    assert gradcheck(function, inputs, fast_mode=True, check_forward_ad=True)


@each_second_derivative
@pytest.mark.parametrize("rows", [1, 30])
@pytest.mark.parametrize("scale", [1.0, 1e25, 1e-25])
def test_euclidean_hessian(second, rows, scale, device):
    origin = torch.zeros(rows, 2, device=device)
    x = torch.tensor([3.0, 4.0], device=device) * scale
    expected = torch.tensor([[0.128, -0.096], [-0.096, 0.072]], device=device)
    for function in (lambda x: nf.cdist(x.expand(rows, 2), origin)[0, 0], lambda x: nf.paired(x, origin)[0]):
        torch.testing.assert_close(second(function)(x) * scale, expected)
        tangent = func.jvp(function, (x,), (x.new_tensor([1.0, 0.0]),))[1]
        assert tangent.item() == pytest.approx(0.6, rel=1e-6)


@each_second_derivative
def test_sqeuclidean_keeps_its_hessian_at_zero(second, device):
    y = torch.tensor([[1.0, 2.0, 3.0]], device=device)
    for operator in (nf.paired, nf.cdist):
        found = second(lambda x, operator=operator: operator(x[None], y, "sqeuclidean").sum())(y[0].clone())
        torch.testing.assert_close(found, 2 * torch.eye(3, device=device))


@each_second_derivative
def test_cosine_keeps_its_hessian_where_it_is_clamped(second, device):
    for n in range(2, 8):
        x = torch.arange(1.0, n + 1, device=device)
        expected = (torch.outer(x, x) / (x @ x) - torch.eye(n, device=device)) / (x @ x)
        torch.testing.assert_close(second(lambda one, x=x: nf.cosine_similarity(one, 3 * x))(x), expected)


@pytest.mark.parametrize("metric", METRICS)
def test_modes_agree_at_zeros_and_ties(metric):
    x = torch.tensor([[0.0, 0.0, 0.0], [1.0, -1.0, 0.0], [1.0, -1.0, 0.0], [1.0, 2.0, 2.0]], dtype=torch.float64)

    def function(x):
        return nf.cdist(x, **METRICS[metric].keywords).cos().sum()

    with nf.engine("portable"):
        torch.testing.assert_close(func.jacfwd(function)(x), func.jacrev(function)(x))
        first, *others = (second(function)(x) for second in SECOND_DERIVATIVES.values())
    assert first.isfinite().all()
    for other in others:
        torch.testing.assert_close(other, first)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_unused_row_spoils_no_second_derivative(metric, bad, device):
    x, y = torch.randn(2, 3, device=device), torch.randn(4, 3, device=device)
    spoiled = torch.cat([y, y.new_tensor([[bad, 0.0, 1.0]])])
    for second in (SECOND_DERIVATIVES["double backward"], func.hessian):
        found = second(lambda x: nf.cdist(x, spoiled, metric)[:, :4].sum())(x)
        torch.testing.assert_close(found, second(lambda x: nf.cdist(x, y, metric).sum())(x))


def test_derivative_by_a_zero_upstream_gradient(device):
    """These two find their tangents by differentiating a backward pass whose upstream gradient is 0."""
    x, direction = torch.tensor([[3.0, 4.0], [1.0, 0.0]], device=device)
    assert torch.autograd.functional.jvp(nf.vector_norm, x, direction)[1].item() == pytest.approx(0.6)
    product = torch.autograd.functional.hvp(nf.vector_norm, x, direction)[1]
    assert product.tolist() == pytest.approx([0.128, -0.096], rel=1e-5)


def test_upstream_zeros_without_memory(device):
    x = torch.randn(5, 3, device=device, requires_grad=True)
    assert not torch.autograd.grad(nf.pdist(x).sgn().sum(), x)[0].any()


def test_checkpointed_gradient_penalty(device):
    def penalty_gradient(function):
        (gradient,) = torch.autograd.grad(function(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), x)

    x = torch.randn(5, 3, device=device, requires_grad=True)
    found = penalty_gradient(lambda x: checkpoint(nf.pdist, x, use_reentrant=False))
    torch.testing.assert_close(found, penalty_gradient(nf.pdist))


def test_half_precision_derivatives_have_their_types(device):
    x = torch.tensor([3.0, 4.0], dtype=torch.float16, device=device)
    tangent = func.jvp(nf.vector_norm, (x,), (x.new_tensor([1.0, 0.0]),))[1]
    torch.testing.assert_close(tangent, torch.tensor(0.6, device=device))
    torch.testing.assert_close(func.hessian(nf.vector_norm)(x), x.new_tensor([[0.128, -0.096], [-0.096, 0.072]]))
