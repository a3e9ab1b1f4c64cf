"""The CPU engine inside XLA's runtime: buffers, floating-point modes, threads, errors and devices."""

import ast
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import grad, jit

import nearfar as nf
from nearfar.engines.cpu import paired
from nearfar.frameworks.jax import jobs

ROWS = np.random.default_rng(0).standard_normal((2, 1000, 1000), "float32")


def test_only_one_module_uses_private_interfaces():
    package, users = Path(nf.__file__).parent, set()
    for path in package.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                names = [f"{getattr(node, 'module', '')}.{alias.name}".strip(".") for alias in node.names]
                if any(name.startswith(("jax._", "jax.ex", "jax.interpreters", "jaxlib")) for name in names):
                    users.add(path.relative_to(package).as_posix())
    assert users == {"frameworks/jax/private.py"}


@pytest.mark.parametrize("operator", [nf.paired, nf.cdist])
def test_neither_input_nor_result_is_copied(operator):
    x, y = jnp.asarray(ROWS[0, :, :8] if operator is nf.cdist else ROWS[0]), jnp.asarray(ROWS[1])
    y = x + 1 if operator is nf.cdist else y
    both = jit(jax.value_and_grad(lambda x, y: operator(x, y).sum(), (0, 1)))
    jax.block_until_ready(both(x, y))
    tracemalloc.start()
    try:
        jax.block_until_ready(both(x, y))
        assert tracemalloc.get_traced_memory()[1] < ROWS[0].nbytes / 2
    finally:
        tracemalloc.stop()


def test_subnormals_have_the_bits_that_numpy_arrays_get():
    x = ROWS[0] * np.float32(1e-41)
    found = jit(lambda x: nf.vector_norm(x, axis=1))(x)
    assert np.asarray(found).all()
    np.testing.assert_array_equal(found, nf.vector_norm(x, axis=1))


def test_an_eager_call_is_traced_once(monkeypatch):
    x, traced, apply = jnp.ones((7, 13)), [], jobs.OfJob.apply
    monkeypatch.setattr(jobs.OfJob, "apply", lambda *arguments: traced.append(1) or apply(*arguments))
    counts = []
    for _ in range(2):
        nf.cdist(x), nf.cdist(x, x[None]), grad(lambda x: nf.knn(x, k=2).values.sum())(x)
        counts.append(len(traced))
    assert counts[0] == counts[1] > 0


def test_many_threads_and_many_callbacks_in_one_program():
    def work(seed):
        x = ROWS[0] + np.float32(seed)
        found = jit(lambda x: [nf.paired(x, x[i]) for i in range(6)])(x)
        return all((np.asarray(one) == nf.paired(x, x[i])).all() for i, one in enumerate(found))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(4), timeout=300))


def test_an_error_in_the_engine_reaches_the_caller_and_spoils_no_later_call(monkeypatch):
    def fail(*_):
        raise MemoryError("no room for the result")

    x = jnp.array([3.0, 4.0])
    with monkeypatch.context() as patch:
        patch.setattr(paired, "forward", fail)
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="no room for the result"):
            nf.vector_norm(x).block_until_ready()
    assert nf.vector_norm(x) == 5


def test_several_devices(python):
    script = """
        import sys
        import numpy as np
        import nearfar as nf, nearfar.testing
        assert "jax" not in sys.modules
        import jax

        x, y = np.random.default_rng(0).standard_normal((2, 8, 3), "float32")
        second = jax.device_put(x, jax.devices()[1])
        for found in (nf.cdist(second, y), nf.knn(y, second, k=2).indices, nf.radius(second, r=1).offsets):
            assert found.device == second.device

        def loss(x, y):
            return nf.cdist(x, y).sum() + nf.knn(x, y, k=2).values.sum() + jax.vmap(nf.paired, (0, None))(x, y).sum()

        def check(found):
            jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-5), found, wanted)

        both = jax.jit(jax.value_and_grad(loss, (0, 1)))
        wanted = both(x, y)
        for kind in (jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit):
            with jax.set_mesh(jax.make_mesh((2,), ("rows",), axis_types=(kind,))):
                rows, whole = jax.device_put(x, jax.P("rows")), jax.device_put(y, jax.P())
                check(both(rows, whole))
                np.testing.assert_array_equal(nf.radius(rows, r=1).indices, nf.radius(x, r=1).indices)
                each = jax.shard_map(
                    lambda x, y: jax.lax.psum(loss(x, y), "rows"), in_specs=(jax.P("rows"), jax.P()), out_specs=jax.P()
                )
                check(jax.jit(jax.value_and_grad(each, (0, 1)))(rows, whole))
        nf.paired(jax.numpy.ones((2000, 2000)), np.ones(2000))  # still running as Python exits
        print("torch" in sys.modules)
    """
    assert python(script, JAX_NUM_CPU_DEVICES="2", JAX_PLATFORMS="cpu") == "False"
