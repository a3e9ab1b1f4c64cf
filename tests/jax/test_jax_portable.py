"""The portable engine's loops, which are what every platform but the CPU runs."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export, jit, vmap

import nearfar as nf
from nearfar.frameworks.jax.loops import Sum

CALLS = {
    "cdist": nf.cdist,
    "pdist": lambda x, y: nf.pdist(x, "sqeuclidean"),
    "knn": lambda x, y: nf.knn(x, y, "sqeuclidean", k=3).values,
    "logsumexp": lambda x, y: nf.logsumexp(x, y, "sqeuclidean", scale=-0.5, bias=y[..., 0]),
    "mapped": lambda x, y: vmap(jax.value_and_grad(lambda row: nf.paired(row, y[0]).sum()))(x[0])[1],
}


def with_gradients(call):
    return jax.value_and_grad(lambda x, y: jnp.sin(call(x, y)).sum(), (0, 1))


@pytest.mark.parametrize("name", CALLS)
def test_tiles_that_overlap_give_what_the_cpu_engine_gives(name, small_tiles, x64):
    random = np.random.default_rng(0)
    x, y = random.standard_normal((3, 11, 2)), random.standard_normal((3, 13, 2))
    both = jit(CALLS[name] if name == "mapped" else with_gradients(CALLS[name]))
    assert "python_cpu_callback" in both.lower(x, y).as_text()
    wanted = both(x, y)
    with nf.engine("portable"):
        assert "python_cpu_callback" not in both.lower(x, y).as_text()
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-10, atol=1e-12), both(x, y), wanted)


@pytest.mark.parametrize("name", ["cdist", "knn", "logsumexp"])
def test_large_input_makes_a_small_program_with_small_arrays(name):
    x, y = (jax.ShapeDtypeStruct((1, rows, 64), "float32") for rows in (3001, 5003))
    text = export.export(jit(with_gradients(CALLS[name])), platforms=["cuda", "tpu"])(x, y).mlir_module()
    assert "python_cpu_callback" not in text
    assert text.count("stablehlo.") < 2500
    largest = max(math.prod(map(int, shape.split("x"))) for shape in re.findall(r"tensor<(\d+(?:x\d+)*)x", text))
    assert largest <= (3001 * 5003 if name == "cdist" else 2**22)


def test_an_exported_program_needs_no_callback_and_takes_any_size():
    forms = export.symbolic_args_specs((np.zeros((1, 4), "float32"),) * 2, ("n, 4", "m, 4"))
    saved = export.export(jit(jax.value_and_grad(lambda x, y: nf.cdist(x, y).sum())))(*forms)
    assert "python_cpu_callback" not in saved.mlir_module()
    value, gradient = saved.call(np.zeros((5, 4), "float32"), np.ones((7, 4), "float32"))
    assert value == 70
    assert (np.asarray(gradient) == -3.5).all()


def test_a_named_engine_runs_or_raises():
    x = jnp.ones((2, 3))
    with nf.engine("gpu"), pytest.raises(ValueError, match="got JAX arrays"):
        nf.cdist(x)
    with nf.engine("cpu"), pytest.raises(ValueError, match="the cpu engine needs JAX arrays on a CPU"):
        jit(nf.cdist).trace(x).lower(lowering_platforms=("cuda",))


def test_backward_follows_the_engine_of_its_forward():
    with nf.engine("portable"):
        _, pull_back = jax.vjp(lambda x: nf.vector_norm(x, 1), jnp.ones(3))
    assert "python_cpu_callback" not in jit(pull_back).lower(1.0).as_text()


def test_sizes_that_need_64_bit_indices_are_refused_without_them():
    rows = jax.ShapeDtypeStruct((2**31, 1), "float32")
    with pytest.raises(ValueError, match="jax_enable_x64"):
        jax.eval_shape(lambda x: nf.knn(x[:1], x, k=1), rows)


def test_a_running_sum_stays_accurate_after_compilation():
    def total(term):
        return jax.lax.fori_loop(0, 100_000, lambda _, sums: sums.plus(term), Sum.of_nothing((2,), "float32")).total()

    np.testing.assert_allclose(jit(total)(np.float32([0.1, np.inf])), [10_000, np.inf], rtol=1e-6)
