"""JAX arrays on the CPU, beside the same calls on NumPy arrays and the plain formula under `jit`."""

import argparse
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import nearfar as nf
from benchmarks.harness import duration, print_table, race
from nearfar.frameworks import numpy
from nearfar.operators.measures import named_measure
from nearfar.operators.plans import plan_all_pairs, plan_paired


def _gaps(x: Any, y: Any) -> Any:
    return x[:, None] - y


def _squares(x: Any, y: Any) -> Any:
    """By a matrix product, which is fast and cancels."""
    return jnp.maximum((x * x).sum(1)[:, None] + (y * y).sum(1) - 2 * x @ y.T, 1e-12)


def _units(x: Any) -> Any:
    return x / jnp.linalg.norm(x, axis=-1, keepdims=True)


def _chamfer(x: Any, y: Any) -> Any:
    squares = (_gaps(x, y) ** 2).sum(-1)
    return squares.min(0).mean() + squares.min(1).mean()


# For each operator and metric, the faster of the ways to write it in JAX.
FORMULAS: dict[tuple[str, str], Callable[..., Any]] = {
    ("paired", "euclidean"): lambda x, y: jnp.linalg.norm(x - y, axis=-1),
    ("paired", "cosine"): lambda x, y: 1 - (x * y).sum(-1) / jnp.sqrt((x * x).sum(-1) * (y * y).sum(-1)),
    ("cdist", "euclidean"): lambda x, y: jnp.sqrt(_squares(x, y)),
    ("cdist", "cosine"): lambda x, y: 1 - _units(x) @ _units(y).T,
    ("cdist", "cityblock"): lambda x, y: jnp.abs(_gaps(x, y)).sum(-1),
    ("knn", "sqeuclidean"): lambda x, y: -jax.lax.top_k(-_squares(x, y), 10)[0],
    ("chamfer", "sqeuclidean"): _chamfer,
    ("logsumexp", "sqeuclidean"): lambda x, y: jax.nn.logsumexp(-_squares(x, y), 1),
}
KEYWORDS = {"knn": {"k": 10}, "logsumexp": {"scale": -1.0}}


@dataclass(frozen=True)
class Row:
    operator: str
    metric: str
    n: int
    m: int
    d: int

    def __str__(self) -> str:
        sizes = (self.n, self.d) if self.operator == "paired" else (self.n, self.m, self.d)
        return f"`{self.operator}` {self.metric}, {' x '.join(f'{size:,}' for size in sizes)}"

    def __call__(self, x: Any, y: Any) -> Any:
        out = getattr(nf, self.operator)(x, y, self.metric, **KEYWORDS.get(self.operator, {}))
        return out[0] if self.operator == "knn" else out


LARGE = [
    Row("paired", "euclidean", 100_000, 100_000, 128),
    Row("paired", "cosine", 100_000, 100_000, 128),
    Row("cdist", "euclidean", 4096, 4096, 128),
    Row("cdist", "cosine", 2048, 2048, 768),
    Row("cdist", "cityblock", 1024, 1024, 64),
    Row("knn", "sqeuclidean", 1000, 20_000, 128),
    Row("chamfer", "sqeuclidean", 4096, 4096, 3),
    Row("logsumexp", "sqeuclidean", 4096, 4096, 16),
]
SMALL = [
    Row("paired", "euclidean", 8, 8, 16),
    Row("cdist", "euclidean", 32, 32, 16),
    Row("knn", "sqeuclidean", 8, 100, 16),
]


def _on_numpy_arrays(row: Row, x: Any, y: Any, upstream: Any) -> Callable[[], Any] | None:
    """NumPy has no derivatives, so this is the engine's forward and backward pass."""
    if row.operator not in ("paired", "cdist"):
        return None
    plan, rest = (plan_paired, (-1, False)) if row.operator == "paired" else (plan_all_pairs, (False,))
    job = plan(numpy, named_measure(row.metric, {}), x.shape, y.shape, x.dtype, y.dtype, *rest, None, "float64").job
    return lambda: numpy.backward(job, x, y, numpy.run_keeping(job, x, y)[1], upstream, (True, True))


def _with_gradients(function: Callable[..., Any], x: Any, y: Any, upstream: Any) -> Any:
    out, pull_back = jax.vjp(function, x, y)
    return out, *pull_back(upstream)


def _timed(row: Row, has_gradients: bool, seconds: float) -> list[str]:
    random = np.random.default_rng(0)
    x, y = (random.standard_normal((rows, row.d), "float32") for rows in (row.n, row.m))
    upstream = random.standard_normal(jax.eval_shape(row, x, y).shape, "float32")
    functions = {"jit": row, "eager": row, "formula": FORMULAS[row.operator, row.metric]}
    if has_gradients:
        functions = {name: partial(_with_gradients, function) for name, function in functions.items()}
    functions |= {name: jax.jit(functions[name]) for name in ("jit", "formula")}
    # Both interfaces read the same memory.
    arrays = [jnp.asarray(one) for one in (x, y, upstream)[: 2 + has_gradients]]
    views = [*map(np.asarray, arrays)]

    def finished(function: Callable[..., Any]) -> None:
        out = function(*arrays)
        for one in out if has_gradients else (out,):
            one.block_until_ready()

    calls = {name: partial(finished, function) for name, function in functions.items()}
    if on_numpy := _on_numpy_arrays(row, *views) if has_gradients else partial(row, *views):
        calls["NumPy"] = on_numpy
    for call in calls.values():
        call()
    times = race(calls, seconds)
    beside = [duration(times["NumPy"]), f"{times['jit'] / times['NumPy']:.2f}"] if on_numpy else ["", ""]
    ours = [duration(times[name]) for name in ("jit", "eager")]
    return [str(row), *ours, *beside, duration(times["formula"]), f"{times['formula'] / times['jit']:.1f}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.jax_arrays", description=__doc__)
    parser.add_argument("--match", default="", help="only the rows in whose names this regular expression is found")
    parser.add_argument("--work", choices=("values", "gradients"), action="append", help="only this table")
    parser.add_argument("--seconds", type=float, default=0.1, help="for each contender in each round")
    options = parser.parse_args()
    rows = [row for row in (*LARGE, *SMALL) if re.search(options.match, str(row))]
    for work in options.work or ("values", "gradients"):
        columns = work.capitalize(), "`jit`", "Eager", "NumPy arrays", "`jit` / NumPy", "Formula", "Formula / `jit`"
        print_table(columns, (_timed(row, work == "gradients", options.seconds) for row in rows))
