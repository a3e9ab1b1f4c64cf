"""Exported graphs hold only PyTorch's own operations, keep the contract and run on ONNX Runtime."""

import io
import math

import onnxruntime
import pytest
import torch
from torch.export import Dim

import nearfar as nf
from nearfar.compat import caffe2
from nearfar.testing import METRICS, OPERATORS
from nearfar.testing.search import SEARCHES
from nearfar.testing.search_calls import assert_same_bits


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.eval()

    def forward(self, inputs):
        return self.function(*inputs)


def exported(function, inputs, dynamic=(), **options):
    shapes = (tuple(dict.fromkeys(dynamic, Dim.DYNAMIC) for _ in inputs),)
    return torch.export.export(Model(function), (tuple(inputs),), dynamic_shapes=shapes, **options)


def libraries(program):
    return {node.target.namespace for node in program.graph.nodes if hasattr(node.target, "namespace")}


def on_onnx_runtime(program, inputs):
    model = torch.onnx.export(program, verbose=False).model_proto
    session = onnxruntime.InferenceSession(model.SerializeToString())
    feed = {given.name: one.cpu().numpy() for given, one in zip(session.get_inputs(), inputs, strict=True)}
    return [torch.from_numpy(out).to(inputs[0].device) for out in session.run(None, feed)]


def with_gradients(function, inputs):
    inputs = [one.detach().requires_grad_() for one in inputs]
    out = function(*inputs)
    return out, torch.autograd.grad(out.sin().sum(), inputs)


# The searches take seconds each to export, and have sharper tests below.
@pytest.mark.parametrize(
    "call", [name for name, operator in OPERATORS.items() if operator not in SEARCHES], indirect=True
)
def test_every_operator(call):
    first = call.inputs(torch.float32)
    program = exported(call.function, first, dynamic=[0])
    assert libraries(program) == {"aten"}
    longer = [torch.cat([one, torch.randn_like(one), torch.randn_like(one)]) for one in first]
    expected = with_gradients(call.function, longer)
    torch.testing.assert_close(with_gradients(lambda *inputs: program.module()(inputs), longer), expected)
    torch.testing.assert_close(on_onnx_runtime(program, longer), [expected[0]])


def test_knn_keeps_ties_padding_and_nan_rows():
    def function(x, y, lengths):
        return tuple(nf.knn(x, y, "cityblock", k=9, corpus_lengths=lengths))

    shapes = ({1: Dim.DYNAMIC}, {1: Dim.DYNAMIC}, {})
    example = torch.randn(2, 5, 3), torch.randn(2, 4, 3), torch.tensor([4, 1])
    program = torch.export.export(Model(function), (example,), dynamic_shapes=(shapes,))
    assert libraries(program) == {"aten"}
    x, y, lengths = torch.randn(2, 6, 3).round(), torch.randn(2, 30, 3).round(), torch.tensor([30, 7])
    y[:, 0], y[:, 3, 0], y[1, 7:] = math.nan, math.inf, math.nan
    assert_same_bits(on_onnx_runtime(program, [x, y, lengths]), function(x, y, lengths))
    found, expected = (
        with_gradients(lambda x, y, one=one: one((x, y, lengths))[0][..., :5], [x, y])
        for one in (program.module(), Model(function))
    )
    torch.testing.assert_close(found, expected)


def test_chamfer():
    inputs = [torch.randn(6, 3), torch.randn(7, 3)]
    program = exported(nf.chamfer, inputs)
    assert libraries(program) == {"aten"}
    found = with_gradients(lambda *inputs: program.module()(inputs), inputs)
    torch.testing.assert_close(found, with_gradients(nf.chamfer, inputs))


@pytest.mark.parametrize("metric", ["euclidean", "chebyshev", "cosine", "p0.5", "p1.5"])
def test_gradients_at_zeros_and_ties(metric):
    def function(x):
        return nf.cdist(x, **METRICS[metric].keywords)

    x = torch.tensor([[0.0, 0.0, 0.0], [1.0, -1.0, 0.0], [1.0, -1.0, 0.0], [1.0, 2.0, 2.0]], dtype=torch.float64)
    module = exported(function, [x]).module()
    with nf.engine("portable"):
        torch.testing.assert_close(with_gradients(lambda x: module((x,)), [x]), with_gradients(function, [x]))


@pytest.mark.parametrize(("dtype", "huge", "tolerance"), [(torch.float32, 1e30, 1e-5), (torch.float64, 1e200, 1e-12)])
def test_range_and_nan_on_onnx_runtime(dtype, huge, tolerance):
    def function(x):
        return tuple(nf.vector_norm(x, p, 1) for p in (2.7, math.inf, 0))

    rows = [[3 * huge, 4 * huge], [3 / huge, 4 / huge], [0, 0], [1, math.nan], [math.nan, 1], [math.inf, 1]]
    x = torch.tensor(rows, dtype=dtype)
    with nf.engine("portable"):
        expected = list(function(x))
    torch.testing.assert_close(
        on_onnx_runtime(exported(function, [x]), [x]), expected, rtol=tolerance, atol=0, equal_nan=True
    )


def test_long_sum_of_dynamic_length_on_onnx_runtime():
    program = exported(lambda x: nf.vector_norm(x, 1, 0), [torch.ones(5, 2)], dynamic=[0])
    (found,) = on_onnx_runtime(program, [torch.full((1_000_003, 2), 0.1)])
    assert found.tolist() == pytest.approx([100_000.3] * 2, rel=1e-5)


def test_strict_export_survives_saving():
    def function(x, y):
        return nf.cdist(x, y, p=1), *caffe2.dot_product_gradient(x, y, x[:, 0])

    file = io.BytesIO()
    torch.export.save(exported(function, list(torch.randn(2, 5, 3)), dynamic=[0], strict=True), file)
    file.seek(0)
    program, inputs = torch.export.load(file), tuple(torch.randn(2, 9, 3))
    assert libraries(program) == {"aten"}
    torch.testing.assert_close(program.module()(inputs), function(*inputs))


def test_named_engine_is_exported_as_an_operator(portable_calls):
    with nf.engine("cpu"):
        program = exported(nf.cdist, [torch.randn(5, 3), torch.randn(4, 3)], dynamic=[0, 1])
    assert "nearfar" in libraries(program)
    inputs = [torch.randn(9, 6), torch.randn(2, 6)]
    found = with_gradients(lambda *inputs: program.module()(inputs), inputs)
    torch.testing.assert_close(found, with_gradients(nf.cdist, inputs))
    assert not portable_calls


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_jit_trace_records_operations_and_not_the_result():
    traced = torch.jit.trace(lambda x, y: nf.cdist(x, y), (torch.randn(5, 3), torch.randn(4, 3)))
    x, y = torch.randn(5, 3), torch.randn(4, 3)
    torch.testing.assert_close(traced(x, y), nf.cdist(x, y))
