"""Types, and arrays of other kinds beside JAX's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax import grad, jit

import nearfar as nf
from nearfar.compat import caffe2


def result_type(*arrays, **keywords):
    return jax.eval_shape(lambda: nf.paired(*arrays, **keywords)).dtype


def test_numpy_arrays_and_lists_join_a_jax_array_on_either_side():
    x = jnp.array([3.0, 4.0])
    for other in ([0, 0], np.zeros(2), np.zeros(2, ">f4")):
        for found in (nf.paired(x, other), nf.paired(other, x), jit(lambda x, other=other: nf.paired(other, x))(x)):
            assert isinstance(found, jax.Array)
            assert found == 5
    assert nf.schema(nf.paired).infer(np.zeros(2), x) == (((), np.float32),)
    assert nf.schema(nf.knn).infer(jax.ShapeDtypeStruct((3, 2), "int32"), k=1) == (
        ((3, 1), np.float32),
        ((3, 1), np.int32),
    )
    assert isinstance(caffe2.dot_product_gradient(x, x, np.ones(2))[0], jax.Array)


def test_wide_integers_do_not_wrap():
    assert nf.paired(jnp.zeros(2), np.array([3, 4]) << 40) == 5.0 * 2**40


def test_a_traced_parameter_takes_numpy_rows_along():
    x, y = np.float32([[3, 4]]), np.zeros((1, 2), "float32")
    for operator in (nf.paired, lambda *rows, **rest: nf.knn(*rows, **rest, k=1).values):
        found = jit(grad(lambda w, operator=operator: operator(x, y, "cityblock", w=w).sum()))(jnp.ones(2))
        np.testing.assert_allclose(found, [3, 4], rtol=1e-6)
    assert jit(grad(lambda scale: nf.logsumexp(x, y, None, scale=scale).sum()))(2.0) == 5


def test_result_types():
    assert result_type(jnp.ones(2, "int32"), np.ones(2)) == np.float32
    assert result_type(jnp.ones(2), [1, 2], dtype=jnp.bfloat16) == jnp.bfloat16
    with pytest.raises(TypeError, match="float32 is the widest"):
        result_type(jnp.ones(2), [1, 2], dtype=jnp.float64)
    with jax.enable_x64(True):
        single, weak = jnp.ones(2, "float32"), jnp.full(2, 1.0)
        assert result_type(single, weak) == result_type(weak, single) == np.float32
        assert result_type(weak, weak) == result_type(single, np.ones(2)) == np.float64
        assert result_type(single, single, dtype=float) == result_type(single, jnp.ones(2, "int32")) == np.float64


def test_a_program_that_forbids_implicit_promotion():
    def total(x, n):
        each = jax.vmap(lambda x, n: nf.knn(x, metric="sqeuclidean", k=1, query_lengths=n).values[0, 0])(x, n)
        return each.sum() + nf.pdist(x, "sqeuclidean", w=[1, 2]).sum() + nf.chamfer(x, x, x_lengths=n).sum()

    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"), nf.engine("portable"):
        assert jit(total)(np.float32([[[0, 0], [3, 4]]]), np.array([2])) == 25 + 41
        jit(grad(total)).lower(np.zeros((1, 2, 2), "float32"), np.array([2]))


def test_integers_beside_a_differentiated_array(backend):
    whole = jnp.array([10, 200], "uint8")
    assert nf.paired(whole, jnp.array([13, 196], "uint8")) == 5
    found = jit(grad(nf.paired, (0, 1), allow_int=True))(whole, jnp.array([13.0, 196.0]))
    assert found[0].dtype == jax.dtypes.float0
    np.testing.assert_allclose(found[1], [0.6, -0.8], rtol=1e-6)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: nf.cdist(x, torch.ones(2, 2)), TypeError, "one framework.*JAX.*PyTorch"),
        (lambda x: nf.cdist(x, np.ma.ones((2, 2))), TypeError, "masked"),
        (lambda x: nf.cdist(x.astype(jnp.float8_e4m3fn)), TypeError, "x has dtype float8"),
        (lambda x: nf.vector_norm(jax.random.key(0)), TypeError, "real numbers.*key"),
        (lambda x: jit(lambda p: nf.cdist(x, p=p))(2.0), TypeError, "p must be a real number"),
        (lambda x: jit(lambda k: nf.knn(x, k=k))(2), TypeError, "concrete value is expected"),
        (lambda x: nf.knn(x, k=1, query_lengths=jnp.array(3)), ValueError, "between 0 and the 2 rows"),
        (lambda x: jit(lambda n: nf.knn(x, k=1, query_lengths=n))(1.0), TypeError, "must hold integers"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call(jnp.ones((2, 2)))
