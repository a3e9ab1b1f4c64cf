"""The engines' searches on tensors, directly and as the operators `nearfar::knn` and `nearfar::radius`.

Neither operator has a derivative. Queries have the corpus's batch size or, if all items share them, 1.
"""

from typing import Any
from weakref import WeakValueDictionary

import torch

from nearfar.engines.job import Array
from nearfar.engines.portable import torch_arrays
from nearfar.engines.search import Search
from nearfar.frameworks.batching import mapped_knn
from nearfar.frameworks.caching import remembered
from nearfar.frameworks.searching import Preparations
from nearfar.frameworks.torch import private
from nearfar.frameworks.torch.batching import in_front
from nearfar.frameworks.torch.kernels import OnArrays, as_array, pattern_module, type_name
from nearfar.frameworks.torch.library import LIBRARY
from nearfar.metrics.catalogue import METRICS
from nearfar.metrics.definition import Params

FIELDS = (
    "str? engine, str metric, float p, float shift, float floor, str working_type, bool excludes_self, bool screens"
)
_SIDES = "Tensor queries, Tensor corpus, Tensor? query_lengths, Tensor? corpus_lengths"

LIBRARY.define(f"knn({_SIDES}, SymInt k, {FIELDS}) -> (Tensor, Tensor)")
LIBRARY.define(f"radius({_SIDES}, float r, int max_matches, {FIELDS}) -> (Tensor, Tensor, Tensor)")

# An operator cannot be handed an `Index`, so it recognises the memory that one owns.
_INDEXED: WeakValueDictionary[tuple[Any, ...], Preparations] = WeakValueDictionary()


def described(search: Search, engine: str | None) -> tuple[Any, ...]:
    return engine, search.metric.name, *search.params, search.working_type, search.excludes_self, search.screens


@remembered
def _search(query_dtype: Any, corpus_dtype: Any, metric: str, p: float, shift: float, floor: float, *rest: Any) -> Any:
    return Search(METRICS[metric], Params(p, shift, floor), type_name(query_dtype), type_name(corpus_dtype), *rest)


def rebuilt(queries: Array, corpus: Array, fields: tuple[Any, ...]) -> tuple[Search, str | None]:
    return _search(queries.dtype, corpus.dtype, *fields[1:]), fields[0]


def _identity(search: Search, corpus: Array) -> tuple[Any, ...]:
    return corpus.data_ptr(), corpus.device, corpus.shape, corpus.stride(), corpus.dtype, search.metric, search.params


def _searcher(engine: str | None, corpus: Array) -> Any:
    return pattern_module(engine, "search", "cpu" if corpus.is_cpu else corpus.device.type)


def prepare(search: Search, engine: str | None, corpus: Array, preparations: Preparations) -> None:
    """Prepares a corpus, which must keep its memory for as long as `preparations` lives."""
    preparations.corpus = corpus
    _INDEXED[_identity(search, corpus)] = preparations
    searcher = _searcher(engine, corpus)
    if isinstance(searcher, OnArrays):
        searcher, corpus = searcher.pattern, as_array(corpus)
    preparations.of(searcher, search, corpus)


def run(
    name: str,
    search: Search,
    engine: str | None,
    queries: Array,
    corpus: Array,
    lengths: tuple[Array, Array],
    kept: Preparations | None,
    *limits: Any,
) -> tuple[Array, ...]:
    """The engine's function of that name, on ordinary tensors."""
    searcher = _searcher(engine, corpus)
    if queries.shape[0] != corpus.shape[0]:
        queries = queries.expand(corpus.shape[0], -1, -1)
    arrays = queries, corpus, *(None if one is None else one.contiguous() for one in lengths)
    if on_arrays := isinstance(searcher, OnArrays):
        searcher, arrays = searcher.pattern, tuple(map(as_array, arrays))
    else:
        arrays = queries.detach(), corpus.detach(), *arrays[2:]
    found = getattr(searcher, name)(search, *arrays, *limits, kept and kept.of(searcher, search, arrays[1]))
    return tuple(map(torch.from_numpy, found) if on_arrays else found)


def _implement(name: str, limit_count: int) -> None:
    @private.never_compiled
    def implementation(queries: Array, corpus: Array, query_lengths: Array, corpus_lengths: Array, *rest: Any) -> Any:
        search, engine = rebuilt(queries, corpus, rest[limit_count:])
        kept = _INDEXED.get(_identity(search, corpus)) if corpus_lengths is None else None
        return run(name, search, engine, queries, corpus, (query_lengths, corpus_lengths), kept, *rest[:limit_count])

    LIBRARY.impl(name, implementation, "CompositeExplicitAutograd")
    # Its results are constants, even in a traced graph that has lost the `detach` before it.
    LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")


def _fake_knn(queries: Array, corpus: Array, query_lengths: Array, corpus_lengths: Array, k: int, *fields: Any) -> Any:
    shape = corpus.shape[0], queries.shape[1], k
    values = corpus.new_empty(shape, dtype=getattr(torch, rebuilt(queries, corpus, fields)[0].working_type))
    return values, corpus.new_empty(shape, dtype=torch.int64)


def _batched_knn(info: Any, axes: Any, queries: Array, corpus: Array, *rest: Any) -> Any:
    search, _ = rebuilt(queries, corpus, rest[3:])
    sides = (in_front(one, axis, 1) for one, axis in zip((queries, corpus, *rest[:2]), axes, strict=False))

    def knn(*arrays: Array) -> Any:
        return torch.ops.nearfar.knn.default(*arrays, *rest[2:])

    return mapped_knn(torch_arrays, search, info.batch_size, knn, *sides), (0, 0)


def _refuse_radius(*arguments: Any) -> Any:
    raise ValueError(
        "radius cannot run under vmap or on meta or fake tensors, as its size depends on the data: use knn"
    )


_implement("knn", 1)
_implement("radius", 2)
torch.library.register_fake("nearfar::knn", _fake_knn, lib=LIBRARY)
torch.library.register_vmap("nearfar::knn", _batched_knn, lib=LIBRARY)
torch.library.register_fake("nearfar::radius", _refuse_radius, lib=LIBRARY)
torch.library.register_vmap("nearfar::radius", _refuse_radius, lib=LIBRARY)


def knn(search: Search, engine: str | None, queries: Array, corpus: Array, lengths: Any, k: int) -> Any:
    return torch.ops.nearfar.knn.default(queries.detach(), corpus.detach(), *lengths, k, *described(search, engine))


def radius(search: Search, engine: str | None, queries: Array, corpus: Array, lengths: Any, limits: Any) -> Any:
    sides = queries.detach(), corpus.detach()
    return torch.ops.nearfar.radius.default(*sides, *lengths, *limits, *described(search, engine))
