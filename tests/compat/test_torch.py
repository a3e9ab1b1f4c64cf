"""The PyTorch drop-ins beside the originals, where PyTorch's own samples do not reach."""

import inspect
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close

from nearfar.compat import torch as drop_ins
from nearfar.testing import OPERATORS, about

ORIGINALS = {
    "cosine_similarity": F.cosine_similarity,
    "pairwise_distance": F.pairwise_distance,
    "cdist": torch.cdist,
    "pdist": F.pdist,
    "norm": torch.norm,
    "vector_norm": torch.linalg.vector_norm,
    "normalize": F.normalize,
}


def values(*shape, dtype=torch.float32, seed=0):
    drawn = torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.complex128)
    return (drawn if dtype.is_complex else 5 * drawn.real).to(dtype)


def record_of(name):
    return OPERATORS[f"compat.torch.{name}"]


def parameters(function):
    return [(one.name, one.default) for one in inspect.signature(function).parameters.values()]


@pytest.mark.parametrize("name", ["cdist", "norm", "normalize"])
def test_signatures(name):
    assert parameters(getattr(drop_ins, name)) == parameters(ORIGINALS[name])


@pytest.mark.parametrize("name", ["cosine_similarity", "pairwise_distance", "pdist"])
def test_signatures_of_builtins(name):
    declared = getattr(torch.ops.aten, name).default._schema.arguments
    ours = parameters(getattr(drop_ins, name))[: len(declared)]
    assert [name for name, _ in ours] == [one.name.replace("self", "input") for one in declared]
    assert [d for _, d in ours if d is not inspect.Parameter.empty] == [
        one.default_value for one in declared if one.has_default_value()
    ]


@pytest.mark.parametrize("name", ORIGINALS)
def test_the_tables_samples_and_refusals_are_pytorchs(name):
    record = record_of(name)
    for variant in record.variants:
        for sample in record.samples(variant):
            arrays = sample.arrays()
            expected = record.expected(arrays, sample.keywords).values.exact
            with about(sample):
                theirs = ORIGINALS[name](*map(torch.tensor, arrays), **sample.keywords)
                # PyTorch's matrix product cancels, and its cosine of a zero vector is NaN without a floor.
                assert_close(theirs.nan_to_num(), torch.tensor(expected), rtol=1e-6, atol=1e-6)
    for refusal in record.refusals:
        arrays = zip(refusal.sample.arrays(), refusal.dtypes, strict=False)
        inputs = [torch.tensor(array).to(getattr(torch, dtype)) for array, dtype in arrays]
        with about(refusal.sample), pytest.raises(refusal.error):
            ORIGINALS[name](*inputs, **refusal.sample.keywords)


HALF, DOUBLE, COMPLEX = torch.float16, torch.float64, torch.complex64

UNUSUAL_CALLS = {
    "int8 with float": ("cosine_similarity", [values(3, 4, dtype=torch.int8), values(3, 4, seed=1)], {}),
    "half with long": ("cosine_similarity", [values(3, 4, dtype=HALF), values(3, 4, dtype=torch.long, seed=1)], {}),
    "half with a 0-d double": ("cosine_similarity", [values(3, 4, dtype=HALF), values(dtype=DOUBLE)], {}),
    "axis for dim": ("cosine_similarity", [values(3, 4), values(3, 4, seed=1)], {"axis": 0}),
    "NumPy numbers": ("cosine_similarity", [values(3, 4), values(4)], {"dim": np.int64(0), "eps": np.float32(9)}),
    "integers": ("pairwise_distance", [values(3, 4, dtype=torch.long), values(4, dtype=torch.long, seed=1)], {}),
    "0-d double does not promote": ("pairwise_distance", [values(3, 4), values(dtype=DOUBLE)], {}),
    "complex": ("pairwise_distance", [values(3, 4, dtype=COMPLEX), values(4)], {"keepdim": True}),
    "negative p": ("pairwise_distance", [values(3, 4), values(4, seed=1)], {"p": -2}),
    "tensor p": ("cdist", [values(3, 4), values(2, 4, seed=1)], {"p": torch.tensor(1.0)}),
    "half widened": ("vector_norm", [values(3, 4, dtype=HALF)], {"dtype": torch.float32}),
    "complex widened": ("vector_norm", [values(3, 4, dtype=COMPLEX)], {"dtype": torch.complex128, "dim": [1]}),
    "NumPy's names": ("vector_norm", [values(3, 4)], {"axis": 1, "keepdims": True}),
    "no p": ("norm", [values(3, 4)], {"p": None, "dim": 1}),
    "widened": ("norm", [values(3, 4)], {"dtype": DOUBLE, "keepdim": True}),
    "nuclear": ("norm", [values(2, 3, 4)], {"p": "nuc", "dim": (1, 2)}),
    "sparse": ("norm", [values(3, 4).to_sparse()], {}),
    "no dim": ("normalize", [values(3, 4)], {"dim": None, "p": "fro"}),
    "no floor": ("normalize", [torch.tensor([[0.0, 0.0], [3.0, 4.0]])], {"eps": 0}),
    "NaN and infinity": ("normalize", [torch.tensor([[math.nan, 1], [math.inf, 1], [3, 4]])], {}),
}


@pytest.mark.parametrize("call", UNUSUAL_CALLS)
def test_unusual_calls(call):
    name, inputs, keywords = UNUSUAL_CALLS[call]
    tolerances = {"rtol": 2e-3, "atol": 2e-3} if inputs[0].dtype is HALF else {}
    ours, theirs = (function(*inputs, **keywords) for function in (getattr(drop_ins, name), ORIGINALS[name]))
    assert_close(ours, theirs, equal_nan=True, **tolerances)


@pytest.mark.parametrize(
    ("name", "inputs", "keywords", "error", "message"),
    [
        ("cdist", [np.ones((2, 3)), values(2, 3)], {}, TypeError, "x1 must be a Tensor, got ndarray"),
        ("pairwise_distance", [values(2, 3), 1.0], {}, TypeError, "x2 must be a Tensor, got float"),
        ("normalize", [[1.0]], {}, (TypeError, AttributeError), "input must be a Tensor, got list"),
        ("pdist", [values(2, 3).to_sparse()], {}, (NotImplementedError, RuntimeError), "input must be a dense tensor"),
        (
            "cosine_similarity",
            [values(2, 3), values(2, 3).to("meta")],
            {},
            RuntimeError,
            "one device, got cpu and meta",
        ),
        ("pairwise_distance", [values(2, 3), values(3).to("meta")], {}, RuntimeError, "one device, got cpu and meta"),
        ("vector_norm", [values(3)], {"dtype": HALF}, RuntimeError, "without narrowing"),
        ("vector_norm", [values(3, dtype=HALF)], {"dtype": torch.bfloat16}, RuntimeError, "without narrowing"),
        ("vector_norm", [values(3)], {"dtype": torch.long}, RuntimeError, "floating dtype.*int64"),
        ("vector_norm", [values(3)], {"dtype": COMPLEX}, RuntimeError, "complex exactly if the input is"),
        ("vector_norm", [values(3)], {"dtype": "float64"}, TypeError, "dtype must be a torch.dtype"),
        ("norm", [values(3)], {"out": torch.ones((), dtype=DOUBLE)}, RuntimeError, "out must have dtype"),
        ("norm", [values(3)], {"out": torch.ones((), device="meta")}, RuntimeError, "out must be on"),
        ("norm", [values(3).requires_grad_()], {"out": torch.ones(())}, RuntimeError, "automatic differentiation"),
    ],
)
def test_both_refuse(name, inputs, keywords, error, message):
    with pytest.raises(error):
        ORIGINALS[name](*inputs, **keywords)
    with pytest.raises(error, match=message):
        getattr(drop_ins, name)(*inputs, **keywords)


def test_a_sparse_vector_norm_is_whatever_this_pytorch_makes_of_it():
    x = values(2, 3)
    if torch.__version__ >= "2.14":
        assert_close(drop_ins.vector_norm(x.to_sparse(), 1), x.abs().sum())
    else:
        with pytest.raises(NotImplementedError):
            drop_ins.vector_norm(x.to_sparse(), 1)


@pytest.mark.parametrize("name", ["norm", "vector_norm", "normalize"])
@pytest.mark.parametrize("dtype", [torch.float32, HALF])
def test_out_is_resized_filled_and_returned(name, dtype):
    x, out = values(3, 4, dtype=dtype), torch.empty(0, dtype=dtype)
    assert getattr(drop_ins, name)(x, dim=1, out=out) is out
    assert_close(out, ORIGINALS[name](x, dim=1))


def test_a_tensor_argument_is_read_on_every_call():
    x, p = torch.tensor([3.0, 4.0]), torch.tensor(1.0)
    assert drop_ins.norm(x, p) == 7
    assert drop_ins.norm(x, p.add_(1)) == 5


def test_modules():
    x, y = values(3, 4), values(3, 4, seed=1)
    for name, options in (("CosineSimilarity", (0, 9.0)), ("PairwiseDistance", (1, 0.5, True))):
        ours, theirs = getattr(drop_ins, name)(*options), getattr(torch.nn, name)(*options)
        assert isinstance(ours, type(theirs))
        assert_close(ours(x, y), theirs(x, y))
        assert getattr(drop_ins, name)()(1e30 * x, 1e30 * y).abs().log().isfinite().all()  # PyTorch's overflows


@pytest.mark.parametrize("name", ORIGINALS)
@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, DOUBLE])
def test_autocast_gives_the_originals_type(name, device, dtype, request):
    # Fake tensors show the rules for a device that this machine need not have.
    request.addfinalizer(lambda: torch.set_autocast_enabled(device, False))
    torch.set_autocast_enabled(device, True)
    with FakeTensorMode():
        inputs = [torch.empty(3, 4, dtype=dtype, device=device) for _ in record_of(name).layouts[0].shapes]
        assert getattr(drop_ins, name)(*inputs).dtype == ORIGINALS[name](*inputs).dtype


def test_the_reduced_axis_broadcasts():
    assert drop_ins.cosine_similarity(torch.tensor([[3.0, 4.0]]), torch.tensor([[5.0]])).item() == pytest.approx(
        0.989949
    )


@pytest.mark.parametrize("p", [2, 1])
@pytest.mark.parametrize("dtype", [HALF, torch.bfloat16])
def test_normalize_in_half_precision(p, dtype):
    x = torch.tensor([[0.0] * 4, [60_000.0] * 4], dtype=dtype)
    assert drop_ins.normalize(x, p).tolist() == [[0] * 4, [4 ** (-1 / p)] * 4]


@pytest.mark.parametrize("size", [8e37, 1e25, 1e-25])
def test_normalize_where_the_norm_or_its_square_is_out_of_range(size):
    assert_close(drop_ins.normalize(size * torch.tensor([[3.0, 4.0]]), eps=1e-30), torch.tensor([[0.6, 0.8]]))


@pytest.mark.parametrize("eps", [1e-50, 1e-30, 7.0, 1e30])
@pytest.mark.parametrize("size", [1e-30, 1.0, 3e38])
def test_normalize_with_any_eps_and_upstream_gradient(eps, size):
    x, upstream = torch.tensor([[3.0, 4.0]], requires_grad=True), torch.full((1, 2), size)
    exact = x.detach().double().requires_grad_()
    out, expected = drop_ins.normalize(x, eps=eps), F.normalize(exact, eps=eps)
    assert_close(out, expected.float(), rtol=1e-5, atol=0)
    (found,), (wanted,) = torch.autograd.grad(out, x, upstream), torch.autograd.grad(expected, exact, upstream.double())
    assert_close(found, wanted.float(), rtol=1e-4, atol=0)


@pytest.mark.parametrize(
    ("x", "dim"),
    [
        (torch.ones(2, 4, 3, 5), (0, 2)),
        (torch.ones(2, 4, 3, 5), 2),
        (torch.ones(2, 4, 6, 5)[..., :3], 1),
        (torch.ones(2, 4, 6, 5).contiguous(memory_format=torch.channels_last), 2),
        (torch.ones(3, 1).expand(3, 4), 1),
    ],
)
def test_normalize_lays_its_result_out_as_pytorch_does(x, dim):
    assert drop_ins.normalize(x, dim=dim).stride() == F.normalize(x, dim=dim).stride()


@pytest.mark.parametrize("p", [1, 2, 3])
@pytest.mark.parametrize("route", [lambda f: f, lambda f: torch.compile(f, backend="aot_eager", fullgraph=True)])
def test_normalize_where_the_norm_overflows_on_every_route(p, route):
    x = torch.tensor([[3e38, -3e38, 1.5e38], [3.0, -3.0, 1.5]], requires_grad=True)
    exact, upstream = x.detach().double().requires_grad_(), torch.tensor([[1e30, 0, 0], [1, 0, 0]])
    out, expected = route(lambda rows: drop_ins.normalize(rows, p))(x), F.normalize(exact, p)
    assert_close(out, expected.float())
    (found,), (wanted,) = torch.autograd.grad(out, x, upstream), torch.autograd.grad(expected, exact, upstream.double())
    assert_close(found, wanted.float(), rtol=1e-4, atol=0)


@pytest.mark.parametrize("eps", [1e-12, 9.0])
def test_normalize_has_higher_and_batched_derivatives(eps):
    def function(x):
        return drop_ins.normalize(x, eps=eps)

    x = values(3, 4, dtype=DOUBLE).requires_grad_()
    assert torch.autograd.gradcheck(function, x, check_batched_grad=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, x, check_fwd_over_rev=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_normalize_runs_a_hook_once_keeps_the_memory_format_and_may_be_written_to(torch_backend, dtype):
    x, seen = (
        values(2, 3, 4, 5, dtype=dtype).to(torch_backend.device, memory_format=torch.channels_last).requires_grad_(),
        [],
    )
    x.register_hook(seen.append)
    out = torch_backend.call(record_of("normalize"), x)
    assert out.is_contiguous(memory_format=torch.channels_last) or torch_backend.engine != "cpu"
    torch.autograd.grad(out.mul_(2).sum(), x, create_graph=True)
    assert len(seen) == 1


def test_cdist_of_one_tensor_is_exactly_symmetric_with_a_zero_diagonal():
    x = values(64, 128) + 10
    out = drop_ins.cdist(x, x)
    assert torch.equal(out, out.T)
    assert not out.diagonal().any()


def test_the_differences_in_the_docs_are_pytorchs_faults():
    """Each original is wrong in float32 where, on the same input, the drop-in agrees with it in float64."""
    far, huge = values(64, 128) + 1000, torch.tensor([[3e30, 4e30], [4e30, 3e30]])
    for name, inputs in (
        ("cdist", (far, far.clone())),
        ("cosine_similarity", (huge[:1], huge[1:])),
        ("pairwise_distance", (huge[:1], huge[1:])),
        ("pdist", (huge,)),
        ("norm", (huge,)),
        ("vector_norm", (1e-30 * (1e-25 * huge),)),
        ("normalize", (huge,)),
        ("pairwise_distance", torch.tensor([[[10, 200]], [[13, 196]]], dtype=torch.uint8)),
    ):
        keywords = {"compute_mode": "donot_use_mm_for_euclid_dist"} if name == "cdist" else {}
        exact = ORIGINALS[name](*(one.double() for one in inputs), **keywords).float()
        assert_close(getattr(drop_ins, name)(*inputs), exact, rtol=1e-5, atol=0)
        assert not torch.allclose(ORIGINALS[name](*inputs), exact, rtol=1e-2, atol=0), name


def test_gradients_that_differ_from_pytorchs_are_true_ones():
    x, y = torch.tensor([[0.1, 0.2]], dtype=DOUBLE, requires_grad=True), torch.tensor([[4.0, 3.0]], dtype=DOUBLE)
    for function, is_right in ((drop_ins.cosine_similarity, True), (F.cosine_similarity, False)):
        assert torch.autograd.gradcheck(function, (x, y, 1, 0.5), raise_exception=False) == is_right
    tied = torch.tensor([[2.0, 2.0]], requires_grad=True)
    for function, share in ((drop_ins.cdist, 0.5), (torch.cdist, 1.0)):
        assert torch.autograd.grad(function(tied, torch.zeros(1, 2), math.inf), tied)[0].tolist() == [[share, share]]


def test_the_backward_of_an_eager_normalize_may_run_inside_compiled_code():
    ours, theirs = (values(3, 4).requires_grad_() for _ in range(2))
    torch.compile(lambda loss: loss.backward(), backend="eager")(drop_ins.normalize(ours)[0, 0])
    F.normalize(theirs)[0, 0].backward()
    assert_close(ours.grad, theirs.grad)
