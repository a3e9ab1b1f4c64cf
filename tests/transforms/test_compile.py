"""`torch.compile`: one graph for every size, forward and backward, on the tuned kernels."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import func
from torch.autograd import forward_ad

import nearfar as nf
from nearfar.compat import caffe2, paddle
from nearfar.compat import torch as drop_in

# The compiler itself reads the `grad` of tensors that are not leaves.
pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:The .grad attribute")


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def compiled(function, backend="aot_eager"):
    return torch.compile(function, fullgraph=True, dynamic=True, backend=backend)


def with_gradients(function, inputs):
    results = function(*inputs)
    results = results if isinstance(results, tuple) else (results,)
    moving = [one for one in inputs if one.requires_grad]
    return results, moving and torch.autograd.grad(sum(one.sin().sum() for one in results), moving)


def check_two_sizes(function, first, second, backend="aot_eager"):
    optimized = compiled(function, backend)
    torch.testing.assert_close(with_gradients(optimized, first), with_gradients(function, first))
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close(with_gradients(optimized, second), with_gradients(function, second))


def two_sizes(device, requires_grad=False):
    sizes = (((5, 4), (7, 4)), ((40, 9), (33, 9)))
    return [[torch.randn(shape, device=device, requires_grad=requires_grad) for shape in pair] for pair in sizes]


@pytest.mark.usefixtures("tuned_only")
def test_every_operator(call):
    # Symbolic floats make the compiler trace everything twice. The tests of parameters below keep them.
    sizes = [call.inputs(torch.float32, grown, requires_grad=True) for grown in (False, True)]
    with torch._dynamo.config.patch(specialize_float=True):
        check_two_sizes(call.function, *sizes)


@pytest.mark.usefixtures("tuned_only")
def test_broadcasts_and_parameters(device):
    def function(x, y, p=3.0):
        return nf.cosine_similarity(x[:, None], y), nf.vector_norm(x, p, [0], dtype=torch.float16)

    check_two_sizes(function, *two_sizes(device, requires_grad=True))


def test_new_p_gives_new_result(device):
    x = torch.tensor([3.0, 4.0], device=device)
    norm = compiled(lambda x, p: nf.vector_norm(x, p))
    for p in (2.5, 3.5):
        assert norm(x, p).item() == pytest.approx((3**p + 4**p) ** (1 / p), rel=1e-5)


@pytest.mark.usefixtures("tuned_only")
def test_gradient_functions(device):
    def function(x, _):
        y = x.cos()
        saved = paddle.cos_sim(x, y)
        return *paddle.cos_sim_grad(x, y, *saved, x[:, :1]), *caffe2.cosine_similarity_gradient(x, y, x[:, 0])

    check_two_sizes(function, *two_sizes(device))


@pytest.mark.usefixtures("tuned_only")
def test_inductor(device):
    optimized = compiled(lambda x, y: (nf.cdist(x, y), nf.vector_norm(y.T, axis=1)), "inductor")
    for n, m, stance in ((5, 7, "default"), (40, 33, "fail_on_recompile")):
        x, y = (torch.full((rows, 4), fill, device=device, requires_grad=True) for rows, fill in ((n, 0.0), (m, 1.0)))
        with torch.compiler.set_stance(stance):
            distances, norms = optimized(x, y)
        (distances.sum() + norms.sum()).backward()
        torch.testing.assert_close(distances, x.new_full((n, m), 2))
        torch.testing.assert_close(x.grad, x.new_full((n, 4), -m / 2))
        torch.testing.assert_close(y.grad, x.new_full((m, 4), n / 2 + m**-0.5))


def dual_tangent(x, y):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(nf.cdist(forward_ad.make_dual(x, x.cos()), y)).tangent


TRANSFORMED = {
    "grad": func.grad(lambda x, y: nf.cdist(x, y).sin().sum()),
    "vmap": func.vmap(nf.cosine_similarity, (0, None)),
    "jvp": lambda x, y: func.jvp(nf.cdist, (x, y), (x.cos(), y.cos()))[1],
    "dual": dual_tangent,
    "hessian": lambda x, y: func.hessian(lambda row: nf.paired(row, y, "sqeuclidean").sin().sum())(x[0]),
}


@pytest.mark.parametrize("name", TRANSFORMED)
def test_transform_inside(name, device):
    inputs = two_sizes(device)[0]
    optimized = torch.compile(TRANSFORMED[name], fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(optimized(*inputs), TRANSFORMED[name](*inputs))


def test_engine_is_the_one_chosen_at_each_call(portable_calls):
    x = torch.randn(5, 3, requires_grad=True)
    optimized = compiled(nf.pdist)
    optimized(x).sum().backward()
    assert not portable_calls
    with nf.engine("portable"):
        out = optimized(x)
    out.sum().backward()
    optimized(x)
    assert len(portable_calls) == 2


def test_engine_block_inside(portable_calls):
    def function(x):
        with nf.engine("portable"):
            return nf.pdist(x)

    assert compiled(function)(torch.tensor([[0.0, 0.0], [3.0, 4.0]])).item() == 5
    assert len(portable_calls) == 1


def test_first_call_of_a_process_is_compiled():
    program = """
import torch, nearfar as nf
function = torch.compile(lambda x, y: nf.cdist(x, y), fullgraph=True, dynamic=True, backend="eager")
assert function(torch.zeros(5, 4), torch.ones(7, 4)).eq(2).all()
nf.pdist(torch.zeros(3, 2))
with torch.compiler.set_stance("fail_on_recompile"):
    assert function(torch.zeros(40, 4), torch.ones(33, 4)).eq(2).all()
"""
    path = f"import sys; sys.path[:] = {sys.path!r}"
    subprocess.run([sys.executable, "-W", "error::UserWarning", "-c", path + program], check=True)


def test_ordinary_backward_below_a_graph_break(call):
    """The compiler takes up whatever Python runs inside a compiled function, a backward pass included."""
    inputs = call.inputs(requires_grad=True)
    out = call.function(*inputs).sum()
    expected = torch.autograd.grad(out, inputs, retain_graph=True)
    torch.compile(lambda out: out.backward(), backend="eager")(out)
    torch.testing.assert_close(tuple(one.grad for one in inputs), expected)


def test_transforms_around_a_compiled_function():
    norm, x = torch.compile(lambda x: nf.vector_norm(x), backend="aot_eager"), torch.tensor([3.0, 4.0])
    assert func.vmap(norm)(x[None]).tolist() == [5]
    assert func.grad(norm)(x).tolist() == pytest.approx([0.6, 0.8])


def test_numpy_arrays_in_a_compiled_function():
    function = torch.compile(lambda x: (nf.pdist(x + 1), nf.paired(x, 2 * x)), backend="eager")
    assert [one.tolist() for one in function(np.array([[3.0, 4.0], [0.0, 0.0]]))] == [[5], [5, 0]]


def test_drop_in_parameters_as_arguments(device):
    def function(x, y, p, eps):
        return drop_in.pairwise_distance(x, y, p, eps), drop_in.cosine_similarity(x, y, eps=eps)

    x, y = torch.randn(2, 5, 4, device=device)
    optimized = compiled(function)
    for p, eps in ((2.5, 1e-3), (2.5, 3.0)):
        torch.testing.assert_close(optimized(x, y, p, eps), function(x, y, p, eps))
