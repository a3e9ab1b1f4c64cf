"""Input and result types. Engines convert as they load, whatever the metric, so one metric shows each type."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from nearfar.testing import OPERATORS, Backend, about, cases, formulas, to_float64, type_of
from nearfar.testing.dtypes import HALVES, INTEGERS, as_values_of
from nearfar.testing.records import sample

pytestmark = pytest.mark.usefixtures("poisoned")

PAIRED, NORM, CDIST = (OPERATORS[name] for name in ("paired", "vector_norm", "cdist"))
SAMPLE = sample((37, 21), (37, 21))


def sparing_kernels(every, always):
    """Each case costs the CPU engine a compilation, so it runs only those that `always` names."""
    return [case for case in every if case.backend.engine != "cpu" or (case.operator.name, case.dtype) in always]


HALF_KERNELS = {
    *itertools.product(["paired", "cdist", "pdist", "vector_norm", "compat.torch.normalize"], HALVES),
    ("compat.torch.cdist", "bfloat16"),
    ("compat.paddle.cos_sim", "float16"),
}
INTEGER_KERNELS = {*itertools.product(["paired"], INTEGERS), ("cdist", "uint8"), ("cdist", "int64")}


@pytest.mark.parametrize("case", sparing_kernels(cases(OPERATORS.values(), HALVES, ()), HALF_KERNELS), ids=str)
def test_half_types(case):
    case.check_samples()


@pytest.mark.parametrize("case", sparing_kernels(cases([PAIRED, CDIST], INTEGERS, ()), INTEGER_KERNELS), ids=str)
def test_integer_types(case):
    expected = case.operator.expected(SAMPLE.arrays(case.dtype), {})
    case.backend.check_inputs(case.operator, case.inputs(SAMPLE), {}, expected)


@pytest.mark.parametrize("operator", OPERATORS.values(), ids=lambda operator: operator.name)
def test_each_operator_takes_the_types_that_its_record_says(operator):
    backend, smooth = Backend("torch", "portable"), operator.samples()[0]
    for dtype in (*INTEGERS, "complex64"):
        arrays = smooth.arrays("float32" if dtype == "complex64" else dtype)
        inputs, expected = [backend.array(array, dtype) for array in arrays], operator.expected(arrays, smooth.keywords)
        with about(dtype):
            if dtype in operator.input_types:
                backend.check_inputs(operator, inputs, smooth.keywords, expected)
            elif dtype == "complex64" and operator.takes_complex:
                expected.values.check(to_float64(backend.call(operator, *inputs, **smooth.keywords).real), "float32")
            else:
                with pytest.raises((TypeError, RuntimeError), match=dtype):
                    backend.call(operator, *inputs, **smooth.keywords)


@pytest.mark.parametrize("operator", [PAIRED, CDIST], ids=lambda operator: operator.name)
@pytest.mark.parametrize("dtypes", [("float32", "float64"), ("float16", "float32")], ids=str)
def test_mixed_types(float64_backend, operator, dtypes):
    arrays = [as_values_of(array, dtype) for array, dtype in zip(SAMPLE.arrays(), dtypes, strict=True)]
    inputs = [float64_backend.array(array, dtype) for array, dtype in zip(arrays, dtypes, strict=True)]
    float64_backend.check_inputs(operator, inputs, {}, operator.expected(arrays, {}))


@pytest.mark.parametrize("operator", [PAIRED, CDIST], ids=lambda operator: operator.name)
def test_wide_integers_are_not_rounded_to_float32(float64_backend, operator):
    x, y = (float64_backend.array([[2**40 + step]], "int64") for step in (0, 1))
    assert_allclose(to_float64(float64_backend.call(operator, x, y)), 1, rtol=1e-12)


@pytest.mark.parametrize("case", cases([PAIRED, NORM, CDIST], ["float32"], variants=()), ids=str)
def test_a_narrower_dtype_rounds_only_the_result(case):
    inputs = case.inputs(SAMPLE)[: len(case.operator.layouts[0].shapes)]
    narrow = case.backend.call(case.operator, *inputs, dtype=case.backend.dtype("float16"))
    assert type_of(narrow) == "float16"
    assert_array_equal(to_float64(narrow), to_float64(case.backend.call(case.operator, *inputs)).astype(np.float16))


@pytest.mark.parametrize("operator", [PAIRED, NORM, CDIST], ids=lambda operator: operator.name)
def test_a_wider_dtype_widens_the_arithmetic(float64_backend, operator):
    arrays = SAMPLE.arrays("float32")[: len(operator.layouts[0].shapes)]
    inputs = [float64_backend.array(array) for array in arrays]
    keywords, expected = {"dtype": float64_backend.dtype("float64")}, operator.expected(arrays, {})
    expected.values.check(to_float64(float64_backend.call(operator, *inputs, **keywords)), "float64")
    if float64_backend.has_gradients:
        _, gradients = float64_backend.differentiate(operator, inputs, keywords, expected.upstream)
        for gradient, wanted in zip(gradients, expected.gradients, strict=True):
            assert type_of(gradient) == "float32"
            wanted.check(to_float64(gradient), "float64", "float32")


@pytest.mark.parametrize(("dtype", "real"), [("complex64", "float32"), ("complex128", "float64")])
@pytest.mark.parametrize("p", [2, 1, 0, 3, np.inf, -2])
def test_complex_norms(float64_backend, dtype, real, p):
    parts = sample((5, 7, 3), (5, 7, 3)).arrays("float32")
    parts[0][0, 0], parts[1][0, :2] = 0, 0
    for size in (1.0, 2.0**80):
        values = size * (parts[0] + 1j * parts[1])
        x = float64_backend.array(values, dtype)
        for given, sizes, axis in ((x, abs(values), 1), (x.conj()[:, ::2, 1], abs(values)[:, ::2, 1], None)):
            with about(f"axis {axis} at size {size}"):
                out = float64_backend.call(NORM, given, p=p, axis=axis, keepdims=True)
                assert type_of(out) == real
                NORM.expected([sizes], {"p": p, "axis": axis, "keepdims": True}).values.check(to_float64(out), real)


@pytest.mark.parametrize("p", [2, 3])
def test_the_gradient_of_a_complex_norm(torch_backend, p):
    real, imaginary = sample((9,), (9,)).arrays("float32")
    values = real + 1j * imaginary
    _, (gradient,) = torch_backend.differentiate(NORM, [torch_backend.array(values, "complex64")], {"p": p})
    exact = values / abs(values) * (abs(values) / formulas.norm(abs(values), p)) ** (p - 1)
    assert np.linalg.norm(gradient.cpu().numpy() - exact) <= 1e-4 * np.linalg.norm(exact)
