"""NumPy arrays, and whatever converts to them."""

import importlib
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from functools import partial
from typing import Any, cast

import numpy as np

from nearfar.engines.choice import chosen
from nearfar.engines.cpu import all_pairs, logsumexp, paired
from nearfar.engines.cpu import search as cpu_search
from nearfar.engines.job import Array, Job, Needs, Pattern, Shape
from nearfar.engines.portable import numpy_arrays
from nearfar.engines.search import Search
from nearfar.frameworks.adoption import adopt as adopt
from nearfar.frameworks.adoption import is_readable
from nearfar.frameworks.caching import is_compiling, uncompiled
from nearfar.frameworks.replay import REPLAYERS, Replay, noted
from nearfar.frameworks.searching import Preparations, check_length_type

NAME = "NumPy"
TAKES_NUMPY = False  # it has nothing to convert
xp = np
as_one: Any = partial
sealed: Any = None
arrays: Any = numpy_arrays

# Imported at once, so that the first call does not wait for Numba to load.
_CPU_PATTERNS: dict[str, Any] = {"paired": paired, "all_pairs": all_pairs, "logsumexp": logsumexp, "search": cpu_search}


def type_name(dtype: Any) -> str:
    return str(np.dtype(dtype).name)


def promoted(x: Array, y: Array) -> tuple[Array, Array]:
    return x, y


def device(x: Array) -> Any:
    return x.device


def may_have_gradient(x: Array) -> bool:
    return False


def widest_float(x: Array) -> str:
    return "float64"


def named_type(type_name: str) -> Any:
    return np.dtype(type_name)


def is_complex(x: Array) -> bool:
    return bool(x.dtype.kind == "c")


def known_values(x: Array, waits: bool = True) -> Array | None:
    return x.astype(np.float64)


def pattern_module(engine: str | None, pattern: str) -> Pattern:
    if engine is None or engine == "cpu":
        return _CPU_PATTERNS[pattern]  # type: ignore[no-any-return]
    if engine == "gpu":
        raise ValueError("the gpu engine needs CUDA tensors, got NumPy arrays")
    return cast(Pattern, importlib.import_module(f"nearfar.engines.portable.{pattern}"))


def run(job: Job, *inputs: Array | None) -> Array:
    if is_compiling():  # it takes up NumPy code too, and would go on to read the engine
        return uncompiled(run)(job, *inputs)
    pattern: Any = pattern_module(chosen.name, job.pattern)
    return noted(job, inputs, pattern.forward(job, *inputs, False)[0])


class _Replayer:
    def form(self, x: Array, y: Array | None) -> Hashable:
        return (
            (x.shape, x.strides, x.dtype) if y is None else (x.shape, y.shape, x.strides, y.strides, x.dtype, y.dtype)
        )

    def replay(self, job: Job, x: Array, y: Array | None) -> Replay:
        pattern: Any = pattern_module(chosen.name, job.pattern)
        is_dense = x.flags.c_contiguous and (y is None or y.flags.c_contiguous)
        launch = is_dense and chosen.name != "portable" and pattern.by_address(job)
        forward = launch.forward if launch else partial(pattern.forward, job)
        return lambda x, y: forward(x, y, False)[0]

    def are_bare(self, x: Array, y: Array) -> bool:
        return bool(x.flags.c_contiguous and y.flags.c_contiguous and is_readable(x.dtype) and is_readable(y.dtype))

    def on_bare(self, run: Callable[..., tuple[Array, ...]], x: Array, y: Array, *rest: Any) -> tuple[Array, ...]:
        return run(x, y, *rest)


REPLAYERS[np.ndarray] = _Replayer()


def run_keeping(job: Job, x: Array, y: Array | None) -> tuple[Array, Array | None]:
    return pattern_module(chosen.name, job.pattern).forward(job, x, y, True)


def backward(
    job: Job, x: Array, y: Array | None, residual: Array | None, grad: Array, needs: Needs
) -> tuple[Array | None, Array | None]:
    if residual is None and job.residual_shape is not None:
        residual = run_keeping(job, x, y)[1]
    pattern = pattern_module(chosen.name, job.pattern)
    dx, dy = pattern.backward(job, x, y, residual, astype(grad, job.working_type), needs)
    return _typed(dx, job.x_type), _typed(dy, job.y_type)


def _typed(gradient: Array | None, type_name: str | None) -> Array | None:
    """The CPU engine returns the bits of bfloat16 as integers."""
    return gradient.view(type_name) if type_name == "bfloat16" and gradient is not None else gradient


def astype(x: Array, type_name: str) -> Array:
    return x.astype(type_name, copy=False)


def scalar(value: Any, type_name: str, like: Array) -> Array:
    return np.asarray(value, type_name)


def reshaped(x: Array, shape: Shape) -> Array:
    return x.reshape(shape)


def permute(x: Array, order: tuple[int, ...]) -> Array:
    return x.transpose(order)


def contiguous(x: Array) -> Array:
    return np.asarray(x, order="C")


def take(x: Array, rows: Array) -> Array:
    return x[rows]


def real_pairs(x: Array) -> Array:
    return x[..., None].view(x.real.dtype)


def adopt_lengths(value: Any, name: str, rows: Array) -> Array:
    lengths, most = adopt(value, name), rows.shape[-2]
    if lengths.size:
        check_length_type(lengths.dtype.name, name)
        if len(wrong := lengths[(lengths < 0) | (lengths > most)]):
            raise ValueError(f"{name} must lie between 0 and the {most} rows that there are, got {wrong[0]}")
    return lengths.astype(np.int64, order="C")


lasting = nullcontext


def owned(corpus: Array) -> Array:
    return corpus.copy(order="C")


def is_concrete(x: Any) -> bool:
    return not is_compiling()


def may_be_mapped(x: Any) -> bool:
    if not isinstance(x, np.ndarray) or is_compiling():
        return False
    while isinstance(x, np.ndarray):
        x = x.base
    return x is not None


def with_derivatives(search: Search, queries: Array, corpus: Array, found: tuple[Array, ...]) -> Array:
    return found[0]


def _searcher() -> Any:
    return pattern_module(chosen.name, "search")


def prepare(search: Search, corpus: Array, preparations: Preparations) -> None:
    if not is_compiling():
        preparations.of(_searcher(), search, corpus)


def _search(name: str, search: Search, queries: Array, corpus: Array, kept: Preparations | None, *rest: Any) -> Any:
    if is_compiling():  # it takes up NumPy code too, and would go on to read the engine
        return uncompiled(_search)(name, search, queries, corpus, kept, *rest)
    searcher = _searcher()
    if len(queries) != len(corpus):
        queries = np.broadcast_to(queries, (len(corpus), *queries.shape[1:]))
    return getattr(searcher, name)(search, queries, corpus, *rest, kept and kept.of(searcher, search, corpus))


def knn(search: Search, queries: Array, corpus: Array, lengths: Any, k: int, kept: Preparations | None) -> Any:
    return _search("knn", search, queries, corpus, kept, *lengths, k)


def radius(search: Search, queries: Array, corpus: Array, lengths: Any, limits: Any, kept: Preparations | None) -> Any:
    return _search("radius", search, queries, corpus, kept, *lengths, *limits)
