"""`vmap` over any choice of inputs and axes gives what a loop gives, on the tuned kernels."""

import itertools

import pytest
import torch
from torch import func

import nearfar as nf
from nearfar.compat import caffe2, paddle
from nearfar.frameworks.torch import library
from nearfar.testing import about

pytestmark = pytest.mark.usefixtures("tuned_only")


def check_against_loop(function, inputs):
    def gradients(*tensors):
        return func.grad(lambda *moving: function(*moving).sin().sum(), tuple(range(len(inputs))))(*tensors)

    for axes in itertools.product((0, -1, None), repeat=len(inputs)):
        if any(axis is not None for axis in axes):
            pairs = list(zip(inputs, axes, strict=True))
            items = [[one if axis is None else one + torch.randn_like(one) for one, axis in pairs] for _ in range(3)]
            columns = zip(zip(*items, strict=True), axes, strict=True)
            batch = [column[0] if axis is None else torch.stack(column, axis) for column, axis in columns]
            with about(f"in_dims {axes}"):
                looped = torch.stack([function(*item) for item in items])
                torch.testing.assert_close(func.vmap(function, axes)(*batch), looped)
                looped = [torch.stack(one) for one in zip(*(gradients(*item) for item in items), strict=True)]
                torch.testing.assert_close(list(func.vmap(gradients, axes)(*batch)), looped)


def test_every_operator(call):
    check_against_loop(call.function, call.inputs())


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (nf.paired, [(4,), (2, 5, 4)]),
        (nf.paired, [(2, 1, 4), (5, 4)]),
        (lambda x, y: nf.paired(x, y, axis=(0, 2), keepdims=True), [(2, 5, 4), (2, 1, 4)]),
        (nf.cdist, [(2, 3, 4), (2, 5, 4)]),
        (nf.cdist, [(2, 1, 3, 4), (3, 5, 4)]),
        (nf.cdist, [(0, 4), (5, 4)]),
        (nf.cdist, [(5, 4)]),
        (nf.vector_norm, [()]),
    ],
)
def test_layouts(function, shapes, device):
    check_against_loop(function, [torch.randn(shape, device=device) for shape in shapes])


def test_nested_maps_become_all_pairs(device, monkeypatch):
    jobs, forward = [], library.forward
    monkeypatch.setattr(library, "forward", lambda job, *rest: jobs.append(job) or forward(job, *rest))
    x, y = torch.randn(6, 4, device=device, requires_grad=True), torch.randn(5, 4, device=device)
    found, expected = func.vmap(func.vmap(nf.paired, (None, 0)), (0, None))(x, y), nf.cdist(x, y)
    assert [(job.pattern, job.x_shape, job.y_shape) for job in jobs] == [("all_pairs", (1, 6, 4), (1, 5, 4))]
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(torch.autograd.grad(found.sum(), x), torch.autograd.grad(expected.sum(), x))


def test_saved_norms_and_gradient_functions(device):
    def everything(x, y, grad):
        saved = paddle.cos_sim(x, y)
        return *saved, *paddle.cos_sim_grad(x, y, *saved, grad[:, None]), *caffe2.cosine_similarity_gradient(x, y, grad)

    xs, y, grad = (torch.randn(shape, device=device) for shape in ((2, 3, 4), (3, 4), (3,)))
    looped = [torch.stack(one) for one in zip(*(everything(x, y, grad) for x in xs), strict=True)]
    torch.testing.assert_close(list(func.vmap(everything, (0, None, None))(xs, y, grad)), looped)


def test_backward_of_an_ordinary_call(device):
    x = torch.randn(4, 3, device=device, requires_grad=True)
    out, grads = nf.pdist(x), torch.randn(5, 6, device=device)

    def pull(grad):
        return torch.autograd.grad(out, x, grad, retain_graph=True)[0]

    torch.testing.assert_close(func.vmap(pull)(grads), torch.stack([pull(grad) for grad in grads]))
