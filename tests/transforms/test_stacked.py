"""Every transform of every other, against finite differences.

A transform is checked against differences of the function under it. That function is checked in
the same way, so each stack rests in the end on plain values.
"""

import pytest
import torch
from torch import func
from torch.autograd import forward_ad

from nearfar.testing import about

POINT, DIRECTION = (0.01, -0.02), (0.6, -0.8)


def along(z):
    return z.new_tensor(DIRECTION)


def difference(function):
    """The derivative along the direction, always in float64 on the CPU."""
    return lambda z: (function(z + 1e-6 * along(z)) - function(z - 1e-6 * along(z))) / 2e-6


def total(function):
    return lambda z: function(z).sum()


def stacked(z):
    return torch.stack([z, 0.5 * z.flip(0), -z])


def dual_tangent(function):
    def tangent(z):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(function(forward_ad.make_dual(z, along(z)))).tangent

    return tangent


def autograd(function):
    def gradient(z):
        z = z.detach().requires_grad_()
        return torch.autograd.grad(function(z).sum(), z)[0]

    return gradient


def directed(derivative):
    return derivative @ along(derivative)


def same(result):
    return result


# name: (the transform, what to take of its result, the same thing without the transform)
TRANSFORMS = {
    "vmap": (
        lambda f: lambda z: func.vmap(f)(stacked(z)),
        same,
        lambda f: lambda z: torch.stack([f(one) for one in stacked(z)]),
    ),
    "grad": (lambda f: func.grad(total(f)), directed, lambda f: difference(total(f))),
    "jvp": (lambda f: lambda z: func.jvp(f, (z,), (along(z),))[1], same, difference),
    "jacrev": (func.jacrev, directed, difference),
    "jacfwd": (func.jacfwd, directed, difference),
    "hessian": (func.hessian, directed, lambda f: difference(func.jacrev(f))),
}
# PyTorch allows these only on the outside, and dual tensors not around another forward mode.
OUTERMOST = {"autograd": (autograd, directed, lambda f: difference(total(f))), "dual": (dual_tangent, same, difference)}
FORWARD = ("jvp", "jacfwd", "hessian")


def of_two_numbers(call):
    """The operator on a plane through its inputs, which keeps fourth derivatives small."""
    inputs, function = call.inputs(), call.function
    planes = [torch.randn(2, *one.shape, dtype=torch.float32) for one in inputs]

    def on_plane(z):
        # The sine makes the upstream gradient move too.
        moved = (
            one.to(z) + z[0] * plane[0].to(z) + z[1] * plane[1].to(z) for one, plane in zip(inputs, planes, strict=True)
        )
        return function(*moved).sin()

    return on_plane


def check(call, function, transform, part, without):
    point = torch.tensor(POINT, dtype=torch.float64)
    found = part(transform(function)(point.to(call.widest).to(call.device))).cpu().double()
    expected = without(function)(point)
    tolerance = 1e-6 if call.widest is torch.float64 else 1e-3
    assert expected.abs().max() > 1e-3
    assert (found - expected).abs().max() <= tolerance * expected.abs().max()


def test_each_transform(call):
    function = of_two_numbers(call)
    for name, row in (TRANSFORMS | OUTERMOST).items():
        with about(name):
            check(call, function, *row)


@pytest.mark.parametrize("inner", TRANSFORMS)
def test_each_transform_of(call, inner):
    function = TRANSFORMS[inner][0](of_two_numbers(call))
    for name, row in (TRANSFORMS | OUTERMOST).items():
        if name != "dual" or inner not in FORWARD:
            with about(f"{name} of {inner}"):
                check(call, function, *row)


@pytest.mark.usefixtures("tuned_only")
def test_first_order_stacks_stay_on_the_tuned_engine(call):
    vmap, grad, jacrev = (TRANSFORMS[name][0] for name in ("vmap", "grad", "jacrev"))
    function = of_two_numbers(call)
    point = torch.tensor(POINT, dtype=call.widest, device=call.device)
    each = torch.stack([autograd(function)(z) for z in stacked(point)])
    torch.testing.assert_close(vmap(grad(function))(point), each)
    torch.testing.assert_close(vmap(jacrev(total(function)))(point), each)
    torch.testing.assert_close(grad(vmap(function))(point), each[0] + 0.5 * each[1].flip(0) - each[2])
