"""Stacks of transforms, against the same stacks on plain formulas, and the derivatives that those get wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import grad, jit, vmap

import nearfar as nf

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.standard_normal((2, 3, 2))
BIAS = np.array([0.3, -1.0, 0.5])


def plain(x, y):
    return jnp.sqrt(((x[:, None] - y) ** 2).sum(-1))


PAIRS = {
    "paired": (nf.paired, lambda x, y: jnp.diag(plain(x, y))),
    "cdist": (nf.cdist, plain),
    "pdist": (
        lambda x, y: nf.pdist(x * y),
        lambda x, y: jnp.linalg.norm((x * y)[[0, 0, 1], :] - (x * y)[[1, 2, 2], :], axis=1),
    ),
    "knn": (lambda x, y: nf.knn(x, y, k=2).values, lambda x, y: -jax.lax.top_k(-plain(x, y), 2)[0]),
    "logsumexp": (
        lambda x, y: nf.logsumexp(x, y, None, scale=y[0, 0], bias=BIAS * y[:, 1]),
        lambda x, y: jax.nn.logsumexp(y[0, 0] * plain(x, y) + BIAS * y[:, 1], 1),
    ),
}


def loss(f):
    return lambda x, y: jnp.sin(f(x, y)).sum()


def gradient(f):
    return lambda x, y: jnp.stack(grad(loss(f), (0, 1))(x, y))


def gradient_of_x(f):
    return grad(loss(f))


def tangent(f):
    return lambda x, y: jax.jvp(f, (x, y), (Y, -X))[1]


def mapped_x(f):
    return lambda x, y: vmap(f, (1, None))(jnp.stack([x, 2 * x], 1), y)


def mapped_y(f):
    return lambda x, y: vmap(f, (None, 0))(x, jnp.stack([y, y + 1]))


def mapped_both(f):
    return lambda x, y: vmap(f)(jnp.stack([x, 2 * x]), jnp.stack([y, y + 1]))


def jacobian(f):
    return jax.jacrev(f)


def hessian(f):
    return jax.hessian(loss(f))


def scanned(f):
    return lambda x, y: jax.lax.scan(lambda x, _: (1.5 * x, jax.checkpoint(f)(x, y)), x, length=2)[1]


def transposed(f):
    return lambda x, y: jax.linear_transpose(jax.vjp(f, x, y)[1], f(x, y))((y, x))[0]


# Innermost first.
FIRST_ORDER = [
    (mapped_x, gradient),
    (mapped_y, mapped_x),
    (gradient_of_x, mapped_x),
    (gradient, mapped_y),
    (mapped_both, gradient),
    (jacobian,),
    (scanned, gradient),
]
HIGHER = [(transposed,), (tangent, gradient), (gradient, gradient), (hessian,)]


def check(name, stacks):
    def results(f):
        for stack in stacks:
            stacked = f
            for transform in stack:
                stacked = transform(stacked)
            yield stacked

    ours, theirs = (jit(lambda x, y, f=f: [one(x, y) for one in results(f)])(X, Y) for f in PAIRS[name])
    for stack, found, wanted in zip(stacks, ours, theirs, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-10, atol=1e-12, err_msg=str(stack))


@pytest.mark.usefixtures("x64")
class TestStacks:
    @pytest.mark.parametrize("name", ["paired", "cdist", "knn", "logsumexp"])
    def test_first_derivatives_and_maps(self, name):
        check(name, FIRST_ORDER)

    @pytest.mark.parametrize("name", ["pdist", "knn", "logsumexp"])
    def test_higher_derivatives(self, name):
        check(name, HIGHER)

    def test_third_derivatives_in_mixed_modes(self):
        check("cdist", [(tangent, tangent, gradient), (gradient, gradient, tangent)])

    def test_a_mapped_gradient_against_shared_rows(self, backend):
        def results(f):
            each = vmap(jax.value_and_grad(lambda row: f(row).sum()))
            return each(X), grad(lambda x: (each(x)[1] ** 2).sum())(X)

        ours = jit(lambda: results(lambda row: nf.paired(row, Y)))()
        theirs = jit(lambda: results(lambda row: plain(row[None], Y)))()
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-10), ours, theirs)


def test_nested_maps_over_paired_are_one_call_on_all_pairs():
    program = str(jax.make_jaxpr(vmap(vmap(nf.paired, (None, 0)), (0, None)))(X, Y))
    assert program.count("nearfar[") == 1
    assert "all_pairs" in program


def test_the_gradient_at_distance_zero(backend):
    x = jnp.repeat(jnp.array([[0.0, 0.0], [3.0, 4.0]]), 15, axis=0)
    value, found = jit(jax.value_and_grad(lambda x: nf.cdist(x).sum()))(x)
    assert value == 2250
    np.testing.assert_allclose(np.asarray(found)[[0, -1]], [[-18, -24], [18, 24]], rtol=1e-6)


def test_hessians_and_tangents():
    x, origin = np.float32([3, 4]), np.zeros((30, 2), "float32")

    @jit
    def results(x):
        far = jax.hessian(lambda x: nf.cdist(x[None], origin).mean())(x)
        near = [jax.hessian(lambda y, m=metric: nf.paired(y, x, m))(x) for metric in ("sqeuclidean", "euclidean")]
        return far, *near, jax.jvp(nf.vector_norm, (x,), (np.float32([1, 0]),))[1]

    wanted = [[0.128, -0.096], [-0.096, 0.072]], 2 * np.eye(2), np.zeros((2, 2)), 0.6
    for found, right in zip(results(x), wanted, strict=True):
        np.testing.assert_allclose(found, right, rtol=1e-5)


def test_range_and_identities(backend):
    rows = jnp.asarray(np.float32([[3e25, 4e25], [3e-25, 4e-25], [0, 0]]))
    norms, pull_back = jax.vjp(lambda x: nf.vector_norm(x, axis=1), rows)
    np.testing.assert_allclose(norms, [5e25, 5e-25, 0], rtol=1e-6)
    np.testing.assert_allclose(pull_back(np.ones(3, "float32"))[0], [[0.6, 0.8], [0.6, 0.8], [0, 0]], rtol=1e-6)
    x = jnp.asarray(np.float32(np.random.default_rng(1).normal(10, 1, (40, 9))))
    for metric in ("euclidean", "cosine"):
        square = np.asarray(nf.cdist(x, metric=metric))
        assert not square.diagonal().any()
        assert (square == square.T).all()


def test_a_gap_whose_reciprocal_is_subnormal():
    with nf.engine("portable"):
        found = nf.cdist(jnp.array([[3e38, 1.0], [1.0, 2e38]]), np.zeros((3, 2), "float32"), p=43)
    np.testing.assert_allclose(found, [[3e38] * 3, [2e38] * 3], rtol=1e-5)


def test_nan_outranks_the_largest_gap(backend):
    x = np.ones((2, 5000), "float32")
    x[0, 77] = np.nan
    np.testing.assert_array_equal(nf.vector_norm(jnp.asarray(x), np.inf, 1), [np.nan, 1])


def test_eager_transforms_and_disabled_jit():
    x, y = jnp.asarray(X), jnp.asarray(Y)
    wanted = jit(gradient(nf.cdist))(x, y)
    np.testing.assert_allclose(gradient(nf.cdist)(x, y), wanted, rtol=1e-5)
    with jax.disable_jit():
        np.testing.assert_allclose(gradient(nf.cdist)(x, y), wanted, rtol=1e-5)
