"""Scale and bias under PyTorch's transforms. The tests of every operator cover x and y."""

import itertools
import math

import pytest
import torch
from torch import func
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

import nearfar as nf
from nearfar.frameworks.torch import library
from nearfar.testing import about

EVERY = (0, 1, 2, 3)


def fused(x, y, scale, bias):
    return nf.logsumexp(x, y, "sqeuclidean", scale=scale, bias=bias)


def plain(x, y, scale, bias):
    return (scale * (x[..., None, :] - y[..., None, :, :]).square().sum(-1) + bias[..., None, :]).logsumexp(-1)


def inputs(n=3, m=5, d=4, batch=(), requires_grad=False):
    generator, shapes = torch.Generator().manual_seed(n), ((*batch, n, d), (m, d), (), (m,))
    return tuple(torch.randn(shape, generator=generator).double().requires_grad_(requires_grad) for shape in shapes)


def with_gradients(function, tensors):
    out = function(*tensors)
    return out, torch.autograd.grad(out.sin().sum(), tensors)


@pytest.mark.parametrize("scale", [-0.7, 0.0])
def test_finite_differences(scale):
    x, y, _, bias = inputs(batch=(2,), requires_grad=True)
    tensors = x, y, x.new_tensor(scale, requires_grad=True), bias
    assert gradcheck(fused, tensors, fast_mode=True, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(fused, tensors, fast_mode=True, check_fwd_over_rev=True, check_batched_grad=True)


@pytest.mark.parametrize(("outer", "inner"), list(itertools.product([func.jacfwd, func.jacrev], repeat=2)))
def test_second_derivatives_pass_over_masked_rows(outer, inner):
    def hessian(function, *tensors):
        return outer(inner(lambda *moving: function(*moving).sin().sum(), EVERY), EVERY)(*tensors)

    def padded(x, y, scale, bias):
        return fused(x, torch.cat([y, y[:1] + math.nan]), scale, torch.cat([bias, bias[:1] - math.inf]))

    assert_close(hessian(padded, *inputs()), hessian(plain, *inputs()))


def test_a_sum_without_terms_has_zero_derivatives():
    x, y, scale, bias = inputs()
    for tensors in [(x, y, scale, bias - math.inf), (x, y[:0], scale, bias[:0])]:
        assert not func.jvp(fused, tensors, tuple(map(torch.ones_like, tensors)))[1].any()
        hessian = func.hessian(lambda *moving: fused(*moving).sum(), EVERY)(*tensors)
        assert not any(block.any() for row in hessian for block in row)


def test_vmap_over_any_inputs():
    tensors = inputs(batch=(2,))
    for axes in itertools.product((-1, None), repeat=4):
        if any(axes):
            both = zip(tensors, axes, strict=True)
            batch = [torch.stack([one, one.cos(), -one], -1) if axis else one for one, axis in both]
            with about(f"in_dims {axes}"):
                found, expected = (
                    func.vmap(func.grad_and_value(lambda *moving, f=f: f(*moving).sin().sum(), EVERY), axes)(*batch)
                    for f in (fused, plain)
                )
                assert_close(found, expected)
                leaves = [one.detach().requires_grad_() for one in batch]
                assert_close(*(with_gradients(func.vmap(f, axes), leaves) for f in (fused, plain)))


def test_mapped_queries_do_not_repeat_the_rest(monkeypatch):
    jobs, forward = [], library.forward
    monkeypatch.setattr(library, "forward", lambda job, *rest: jobs.append(job) or forward(job, *rest))
    with_gradients(func.vmap(fused, (0, None, None, None)), inputs(batch=(6,), requires_grad=True))
    assert [(job.x_shape, job.y_shape) for job in jobs] == [((18, 4), (5, 4))]


def test_one_compiled_graph_serves_every_size():
    torch.compiler.reset()
    optimized = torch.compile(fused, fullgraph=True, dynamic=True, backend="aot_eager")
    for sizes, stance in (((3, 5, 4, (2,)), "default"), ((30, 17, 9, (6,)), "fail_on_recompile")):
        tensors = inputs(*sizes, requires_grad=True)
        with torch.compiler.set_stance(stance):
            assert_close(with_gradients(optimized, tensors), with_gradients(plain, tensors))


def test_a_new_number_as_scale_gives_a_new_compiled_result():
    torch.compiler.reset()
    optimized, (x, y, _, bias) = torch.compile(fused, fullgraph=True, backend="aot_eager"), inputs()
    for scale in (-0.5, -0.25, 0.1):
        assert_close(optimized(x, y, scale, bias), plain(x, y, scale, bias))


def test_an_exported_graph_keeps_masks_out_of_its_gradients():
    class Model(torch.nn.Module):
        def forward(self, x, y, scale, bias):
            return fused(x, y, scale, bias)

    rows = {0: torch.export.Dim.DYNAMIC}
    module = torch.export.export(Model(), inputs(), dynamic_shapes=(rows, rows, {}, rows)).module()
    x, y, scale, bias = inputs(7, 40)
    y[3], bias[3] = math.nan, -math.inf
    for tensors in [(x, y, scale, bias), (x, y, scale, bias - math.inf)]:
        leaves = [one.detach().requires_grad_() for one in tensors]
        results = (function(*leaves) for function in (module, fused))
        assert_close(*((out, torch.autograd.grad(out.sum(), leaves)) for out in results))


def test_the_library_operators(monkeypatch):
    calls, forward, tensors = [], library.forward, inputs(requires_grad=True)
    monkeypatch.setattr(library, "forward", lambda job, *rest: calls.append(job) or forward(job, *rest))
    func.vjp(fused, *tensors)
    operators, fields = library.OPERATORS["logsumexp"], library.described(calls[0], None)
    out, residual = operators.forward(*tensors, True, *fields)
    checks = {"test_utils": ("test_schema", "test_autograd_registration", "test_faketensor")}
    torch.library.opcheck(operators.forward, (*tensors, True, *fields), **checks)
    torch.library.opcheck(operators.backward, (*tensors, residual, out.detach(), *[True] * 4, *fields), **checks)


def test_autocast_changes_nothing():
    tensors = [one.float() for one in inputs()]
    with torch.autocast("cpu", torch.bfloat16):
        found = fused(*tensors)
    assert_close(found, fused(*tensors), rtol=0, atol=0)
