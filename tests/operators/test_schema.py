"""`nf.schema` tells what a call would do, from shapes and types alone."""

import importlib
import inspect

import numpy as np
import pytest
import torch

import nearfar as nf
from nearfar.compat import caffe2, paddle
from nearfar.compat import torch as drop_ins
from nearfar.testing import OPERATORS, about, cases

# Shapes and types do not depend on the engine, and the portable one compiles nothing.
CASES = [
    case
    for case in cases(OPERATORS.values(), ["float16", "float64", "int8"], variants=["replicated"])
    if (case.backend.engine, case.backend.device) == ("portable", "cpu")
]


def spec(array):
    return nf.Spec(tuple(array.shape), array.dtype)


def assert_described(function, inputs, keywords):
    """Returns the results."""
    results = function(*inputs, **keywords)
    results = results if isinstance(results, tuple) else (results,)
    schema, specs = nf.schema(function), [spec(array) for array in inputs]
    assert len(schema.outputs) == len(results)
    unknown = 2 if function is nf.radius else 0  # results whose length depends on the data
    known = results[unknown:]
    wanted = *(nf.Spec((None,), one.dtype) for one in results[:unknown]), *map(spec, known)
    assert schema.infer(*specs, **keywords) == wanted
    cost = schema.cost(*specs, **keywords)
    assert (cost.bytes_read, cost.bytes_written) == tuple(sum(a.nbytes for a in group) for group in (inputs, known))
    return results


@pytest.mark.parametrize("case", CASES, ids=str)
def test_inference_and_bytes_agree_with_a_call(case):
    operator = case.operator
    for sample in operator.samples(case.variant):
        if max(np.prod(shape) for shape in sample.shapes) < 200:
            with about(sample), nf.engine("portable"):
                inputs = case.inputs(sample)
                results = assert_described(operator.function, inputs, sample.keywords)
                if operator.gradient_name:
                    saved = results if len(results) > 1 else ()
                    assert_described(operator.gradient_function, [*inputs, *saved, results[0]], sample.keywords)


@pytest.mark.parametrize("operator", OPERATORS.values(), ids=lambda operator: operator.name)
def test_inference_refuses_what_a_call_does(operator):
    for refusal in operator.refusals:
        shapes = zip(refusal.sample.shapes, refusal.dtypes, strict=False)
        specs = [nf.Spec(shape, getattr(torch, dtype)) for shape, dtype in shapes]
        with about(refusal.sample), pytest.raises(refusal.error, match=refusal.message):
            nf.schema(operator.function).infer(*specs, **refusal.sample.keywords)


def test_every_public_operator_has_a_record_and_a_schema():
    modules = [nf, *(importlib.import_module(f"nearfar.compat.{name}") for name in ("torch", "caffe2", "paddle"))]
    public = {getattr(module, name) for module in modules for name in module.__all__} - {nf.engine, nf.schema}
    recorded = {operator.function for operator in OPERATORS.values()}
    recorded |= {operator.gradient_function for operator in OPERATORS.values() if operator.gradient_name}
    assert set(filter(inspect.isfunction, public)) == recorded
    for function in recorded:
        schema = nf.schema(function)
        assert schema.doc
        assert schema.inputs == tuple(inspect.signature(function).parameters)[: len(schema.inputs)]


def test_unusual_types_and_modes():
    x = torch.ones(3, 4, dtype=torch.complex64)
    with nf.engine("portable"):
        assert_described(nf.vector_norm, [x.numpy()], {"axis": 1, "p": 3})
        assert_described(nf.cdist, [x.real], {"dtype": torch.bfloat16})
        assert_described(drop_ins.vector_norm, [x], {"dtype": torch.complex128, "axis": 0, "keepdims": True})
        assert_described(drop_ins.pairwise_distance, [x, x.real[0]], {})
        assert_described(drop_ins.normalize, [x], {})
        assert_described(drop_ins.norm, [x], {"p": "nuc", "keepdim": True})
    assert nf.schema(nf.cdist).infer([[1, 2]], y=nf.Spec((7, 2), "float32")) == (nf.Spec((1, 7), np.float64),)


N, M, D = 10**6, 3 * 10**6, 1000  # far more than any machine could run
X, Y, COLUMN = (nf.Spec(shape, np.float32) for shape in ((N, D), (M, D), (N, 1)))


def test_the_cost_of_a_dot_product():
    assert nf.schema(caffe2.dot_product).cost(X, X) == (2 * N * D, 8 * N * D, 4 * N)


@pytest.mark.parametrize(
    ("function", "arguments", "flops"),
    [
        (nf.paired, (X, X), 3 * N * D),
        (nf.paired, (X, X, "chebyshev"), 3 * N * D),
        (nf.cosine_similarity, (X, X), 6 * N * D),
        (nf.vector_norm, (X,), 2 * N * D),
        (nf.vector_norm, (X, 1.7), 3 * N * D),
        (nf.cdist, (X, Y, "cityblock"), 3 * N * M * D),
        (nf.cdist, (X, Y, "cosine"), 2 * N * M * D + 3 * (N + M) * D),
        (nf.cdist, (X, None, "dot"), N * (N + 1) * D),
        (nf.pdist, (X, "dot"), N * (N - 1) * D),
        (caffe2.dot_product_gradient, (X, X, nf.Spec((N,), np.float32)), 2 * N * D),
    ],
)
def test_flops(function, arguments, flops):
    assert nf.schema(function).cost(*arguments).flops == flops


def test_a_gradient_that_is_not_needed_costs_nothing():
    schema, arguments = nf.schema(paddle.cos_sim_grad), (X, X, COLUMN, COLUMN, COLUMN, COLUMN)
    assert schema.infer(*arguments, need_y=False) == (X, None)
    flops = [schema.cost(*arguments, need_x=x, need_y=y).flops for x, y in ((0, 0), (1, 0), (1, 1))]
    assert 0 == flops[0] < flops[1] < flops[2]


def test_what_has_no_schema():
    with pytest.raises(TypeError, match="function must be an operator of nearfar"):
        nf.schema(torch.cdist)
    with pytest.raises(TypeError, match="x and y must be arrays of one framework"):
        nf.schema(nf.cdist).infer(X, torch.ones(2, D))
