"""The operator table on JAX arrays. Every shape compiles, so each test takes a share of the samples."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nearfar as nf
from nearfar.testing import OPERATORS, Backend, about, to_float64
from nearfar.testing.metrics import FITTED_METRICS

NAMES = [name for name, operator in OPERATORS.items() if "jax" in operator.frameworks]
CPU, PORTABLE = Backend("jax", "cpu"), Backend("jax", "portable")


def check(backend, operator, sample, dtype="float32"):
    with about(sample):
        backend.check(operator, *sample.arrays(dtype), dtype=dtype, **sample.keywords)


@pytest.mark.parametrize("name", NAMES)
def test_values_and_gradients(name):
    for sample in OPERATORS[name].samples()[:: 16 if name in ("radius", "chamfer") or "compat" in name else 7]:
        check(CPU, OPERATORS[name], sample)


@pytest.mark.parametrize(
    ("name", "variant"),
    [
        ("paired", "cosine"),
        ("paired", "p0.3"),
        ("vector_norm", "p-2"),
        ("cdist", "chebyshev"),
        ("pdist", "euclidean"),
        ("logsumexp", "sqeuclidean"),
        ("knn", "dot"),
        ("radius", "euclidean"),
    ],
)
def test_the_portable_engine(name, variant):
    check(PORTABLE, OPERATORS[name], OPERATORS[name].samples(variant)[0])


@pytest.mark.parametrize(("name", "dtype"), [("paired", "bfloat16"), ("vector_norm", "float16"), ("cdist", "float64")])
def test_other_types(backend, name, dtype):
    with jax.enable_x64(dtype == "float64"):
        check(backend, OPERATORS[name], OPERATORS[name].layouts[0], dtype)


@pytest.mark.parametrize("name", NAMES)
def test_refusals(name):
    for refusal in OPERATORS[name].refusals:
        inputs = [
            CPU.array(array, dtype) for array, dtype in zip(refusal.sample.arrays(), refusal.dtypes, strict=False)
        ]
        with about(refusal.sample), pytest.raises(refusal.error, match=refusal.message):
            CPU.call(OPERATORS[name], *inputs, **refusal.sample.keywords)


@pytest.mark.parametrize("is_wide", [False, True])
@pytest.mark.parametrize("name", [name for name in NAMES if name != "radius"])
def test_schemas_agree_with_abstract_values(name, is_wide):
    operator = OPERATORS[name]
    with jax.enable_x64(is_wide):
        for sample, dtype in zip(operator.samples()[::4], ["int32", "bfloat16", "float32"], strict=False):
            inputs = [CPU.array(array, dtype) for array in sample.arrays(dtype)]
            found = jax.eval_shape(lambda *arrays, one=sample: operator.function(*arrays, **one.keywords), *inputs)
            forms = [(one.shape, one.dtype) for one in jax.tree.leaves(found)]
            assert list(nf.schema(operator.function).infer(*inputs, **sample.keywords)) == forms


@pytest.mark.parametrize("name", [name for name in NAMES if OPERATORS[name].gradient_name])
def test_gradient_functions(name):
    operator = OPERATORS[name]
    arrays = operator.layouts[0].arrays("float32")
    expected = operator.expected(arrays, {})
    found = jax.jit(operator.gradients)([*map(CPU.array, arrays)], CPU.array(expected.upstream))
    for gradient, wanted in zip(found, expected.gradients, strict=True):
        wanted.check(to_float64(gradient), "float32")


@pytest.mark.parametrize("name", ["jensenshannon", "mahalanobis", "weighted_euclidean"])
def test_prepared_rows_a_few_roundings_apart_survive_the_compiler(name):
    random, row = np.random.default_rng(0), FITTED_METRICS[name]
    x = row.domain(random.standard_normal((4, 5))).astype("float32")
    y = (x * (1 + 2.0**-22 * random.integers(-3, 4, x.shape))).astype("float32")
    keywords = {key: np.float32(one) if key in ("w", "VI") else one for key, one in row.keywords_for(5).items()}
    expected = OPERATORS["cdist"].expected([to_float64(x), to_float64(y)], keywords)
    out, gradients = CPU.differentiate(OPERATORS["cdist"], [x, y], keywords, expected.upstream)
    expected.values.check(to_float64(out), "float32")
    for gradient, wanted in zip(gradients, expected.gradients, strict=True):
        wanted.check(to_float64(gradient), "float32")


@pytest.mark.parametrize("metric", ["correlation", "jensenshannon"])
def test_a_prepared_row_equals_itself_as_a_constant_and_under_a_gradient(metric):
    x = np.random.default_rng(0).random((37, 5), "float32")
    values, pull_back = jax.jit(lambda rows: jax.vjp(lambda rows: nf.paired(rows, x, metric), rows))(x)
    assert not np.asarray(values).any()
    assert np.isfinite(pull_back(np.ones(37, "float32"))[0]).all()


@pytest.mark.parametrize("p", [2, 1])
def test_complex_norms(p):
    z = jnp.array([3 + 4j, 0, -12j])
    value, gradient = jax.jit(jax.value_and_grad(lambda z: nf.vector_norm(z, p)))(z)
    assert value == (13 if p == 2 else 17)
    np.testing.assert_allclose(gradient, np.conj(z) / (13 if p == 2 else np.array([5, 1, 12])), rtol=1e-6)
