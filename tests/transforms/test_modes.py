"""Meta and fake tensors, autocast, inference mode, the library's operators and the choice of engine."""

import importlib.util
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import func
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import nearfar as nf
from nearfar.engines.portable import paired as portable_paired
from nearfar.frameworks import torch as framework
from nearfar.frameworks.torch import kernels, library
from nearfar.operators.measures import named_measure
from nearfar.operators.plans import plan_all_pairs, plan_paired


def signature(function, inputs):
    inputs = [one.requires_grad_() for one in inputs]
    out = function(*inputs)
    return [(one.shape, one.dtype) for one in (out, *torch.autograd.grad(out.sum(), inputs))]


def test_meta_and_fake_tensors(call, portable_calls):
    inputs = call.inputs(torch.float32)
    meta = signature(call.function, [one.to("meta") for one in inputs])
    with FakeTensorMode() as mode:
        fake = signature(call.function, [mode.from_tensor(one) for one in inputs])
    assert not portable_calls
    assert meta == fake == signature(call.function, inputs)


def test_inference_mode(call):
    expected = call.function(*call.inputs())
    with torch.inference_mode():
        inputs = call.inputs()
        inside = call.function(*inputs)
        mapped = func.vmap(call.function)(*(one[None] for one in inputs))
    assert inside.is_inference()
    torch.testing.assert_close((inside, mapped[0], call.function(*inputs)), (expected,) * 3)


@pytest.mark.parametrize("engine", ["tuned", "portable"])
def test_autocast_lowers_no_precision(call, engine):
    def results():
        inputs = call.inputs(torch.float32, requires_grad=True)
        out = call.function(*inputs)
        return out, torch.autograd.grad(out.sum(), inputs)

    with nf.engine({"cpu": "cpu", "cuda": "gpu"}.get(call.device if engine == "tuned" else None, "portable")):
        expected = results()
        with torch.autocast(call.device, torch.bfloat16):
            torch.testing.assert_close(results(), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("metric", "shapes", "pattern"),
    [
        ("cosine", [(3, 4), (4,)], {"axis": -1, "keepdims": False}),
        ("euclidean", [(3, 4), (5, 4)], {"condensed": False}),
        ("euclidean", [(2, 5, 4)], {"condensed": True}),
    ],
)
def test_opcheck(metric, shapes, pattern, device):
    x, y, *_ = [torch.randn(shape[::-1], device=device).permute(*reversed(range(len(shape)))) for shape in shapes] + [
        None
    ]
    sides = (x.shape, None if y is None else y.shape, x.dtype, None if y is None else y.dtype)
    planner = plan_paired if "axis" in pattern else plan_all_pairs
    job = planner(framework, named_measure(metric, {}), *sides, **pattern, dtype=None, widest="float32").job
    out, residual = framework.run_keeping(job, x, y)
    x, y = (None if one is None else one.requires_grad_() for one in (x, y))
    fields, grad = library.described(job, None), torch.randn_like(out, requires_grad=True)
    torch.library.opcheck(torch.ops.nearfar.forward.default, (x, y, True, *fields))
    torch.library.opcheck(torch.ops.nearfar.backward.default, (x, y, residual, grad, True, y is not None, *fields))


def test_traced_operator_keeps_both_modes(device):
    x, direction = torch.tensor([[3.0, 4.0], [1.0, 0.0]], device=device)
    graph = make_fx(lambda x: nf.vector_norm(x))(torch.ones_like(x))
    with forward_ad.dual_level():
        assert forward_ad.unpack_dual(graph(forward_ad.make_dual(x, direction))).tangent.item() == pytest.approx(0.6)
    assert torch.autograd.grad(graph(x.requires_grad_()), x)[0].tolist() == pytest.approx([0.6, 0.8])


@pytest.mark.parametrize("forward", ["eager", "vjp"])
@pytest.mark.parametrize(("first", "later", "count"), [("portable", "cpu", 2), ("cpu", "portable", 0)])
def test_backward_follows_its_forward(forward, first, later, count, portable_calls):
    x = torch.tensor([3.0, 4.0], requires_grad=True)
    with nf.engine(first):
        out, pull = func.vjp(nf.vector_norm, x) if forward == "vjp" else (nf.vector_norm(x), None)
    with nf.engine(later):
        (gradient,) = pull(torch.ones(())) if pull else torch.autograd.grad(out, x)
    assert gradient.tolist() == pytest.approx([0.6, 0.8])
    assert len(portable_calls) == count


def test_engine_block_belongs_to_its_thread(portable_calls):
    with nf.engine("portable"), ThreadPoolExecutor(1) as pool:
        assert pool.submit(nf.vector_norm, torch.tensor([3.0, 4.0])).result() == 5
    assert not portable_calls


@pytest.mark.parametrize("transform", [lambda function: function, func.vmap])
def test_named_engine_runs_or_raises(transform):
    with (
        nf.engine("gpu"),
        pytest.raises(ValueError, match="gpu engine needs CUDA tensors and Triton, got tensors on cpu"),
    ):
        transform(nf.vector_norm)(torch.ones(2, 3))


def test_cuda_without_triton_uses_the_portable_engine(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert kernels.pattern_module.__wrapped__(None, "paired", "cuda") is portable_paired


def test_devices_must_match():
    with pytest.raises(ValueError, match="x and y must be on one device, got cpu and meta"):
        nf.paired(torch.ones(3), torch.ones(3, device="meta"))


def test_inputs_stay_resizable():
    x = torch.ones(4)
    assert nf.vector_norm(x) == 2
    assert x.resize_(1000).shape == (1000,)


def test_lazily_negated_input():
    x = torch.tensor([1 + 3j, 2 + 4j]).conj().imag
    assert x.is_neg()
    assert nf.paired(x, torch.ones(2), "dot") == -7


def test_input_without_memory_of_its_own():
    x, escaped = torch.tensor([3.0, 4.0], requires_grad=True), []
    assert nf.vector_norm(torch.autograd.grad(x.sgn().sum(), x)[0]) == 0
    func.grad(lambda x: escaped.append(2 * x) or x.sum())(x.detach())
    assert nf.vector_norm(escaped[0]) == 10


@pytest.mark.filterwarnings("ignore:.*nested tensors is in prototype")
def test_sparse_and_nested_tensors_are_refused():
    for x in (torch.eye(2).to_sparse(), torch.nested.nested_tensor([torch.ones(2), torch.ones(3)])):
        with pytest.raises(TypeError, match="x must be a dense tensor"):
            nf.vector_norm(x)
