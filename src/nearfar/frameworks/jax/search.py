"""Neighbour search on JAX arrays.

An engine finds the pairs, with no derivatives. Its values then get those of the paired formula on
just these pairs (`listed`). `radius` has no static shape, so it runs outside any program.
"""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import jax
import numpy as np
from jax import lax

from nearfar.engines import refusals
from nearfar.engines.cpu import search as cpu_search
from nearfar.engines.job import Array, Job
from nearfar.engines.portable import jax_arrays
from nearfar.engines.portable import search as portable_search
from nearfar.engines.search import Search
from nearfar.frameworks import listing
from nearfar.frameworks.batching import mapped_knn
from nearfar.frameworks.caching import REMEMBERED_CALLS
from nearfar.frameworks.jax import host, listed, private, programs, ranking
from nearfar.frameworks.jax.portable import check_indices
from nearfar.frameworks.searching import Preparations

# Those whose corpus is a constant. One that is traced may be another at every run of its program.
_PREPARED: weakref.WeakSet[Preparations] = weakref.WeakSet()


@dataclass(frozen=True)
class _Knn:
    search: Search
    engine: str | None
    k: int
    kept: weakref.ref[Preparations] | None  # a cached program must not keep an index alive
    tree: Any = None

    def __repr__(self) -> str:
        return f"{self.k} nearest by {self.search.metric.name}"

    def __call__(self, *arrays: Array | None) -> list[Array]:
        leaves, tree = jax.tree.flatten(arrays)
        return _bind(*leaves, call=replace(self, tree=tree))


def _host_arguments(
    search: Search, kept: Preparations | None, queries: Array, corpus: Array, *lengths: Array
) -> tuple[tuple[Array, Array, Array, Array], Any]:
    """The CPU engine's arrays, and what it has prepared."""
    queries = queries if len(queries) == len(corpus) else np.broadcast_to(queries, (len(corpus), *queries.shape[1:]))
    query_lengths, corpus_lengths = (None if one is None else one.astype(np.int64) for one in lengths)
    return (queries, corpus, query_lengths, corpus_lengths), kept and kept.of(cpu_search, search, corpus)


def _forms(queries: Any, corpus: Any, *_: Any, call: _Knn) -> private.Forms:
    shape = corpus.shape[0], queries.shape[1], call.k
    kinds = call.search.working_type, jax.dtypes.canonicalize_dtype(int)
    return [jax.ShapeDtypeStruct(shape, kind) for kind in kinds]


def _compute(has_host: bool, *leaves: Array, call: _Knn) -> Sequence[Array]:
    def on_host(into: list[Array], *given: Array) -> Sequence[Array]:
        kept = call.kept() if call.kept else None
        arrays, prepared = _host_arguments(call.search, kept, *call.tree.unflatten(given))
        return cpu_search.knn(call.search, *arrays, call.k, prepared, into)

    if has_host:  # or XLA would fail to allocate, and not say what to do
        refusals.check_neighbours(call.search, len(leaves[1]) * leaves[0].shape[1], call.k)
    if host.is_tuned(call.engine, has_host):
        return host.on_host(on_host, _forms(*leaves, call=call), leaves)
    return ranking.knn(call.search, call.k, *call.tree.unflatten(leaves))


def _mapped(size: int, *leaves: Array, call: _Knn) -> Sequence[Array]:
    return mapped_knn(jax_arrays, call.search, size, call, *call.tree.unflatten(leaves))


_bind = private.primitive("nearfar_knn", _forms, _compute, _mapped)


def _matrices(queries: Array, corpus: Array) -> tuple[Array, Array]:
    return lax.collapse(queries, 0, 2), lax.collapse(corpus, 0, 2)


def _knn(call: _Knn, queries: Array, corpus: Array, *lengths: Array) -> tuple[Array, Array]:
    check_indices(corpus.shape[0] * (corpus.shape[1] + queries.shape[1]), "rows")
    values, indices = call(lax.stop_gradient(queries), lax.stop_gradient(corpus), *lengths)
    pairs = listing.of_neighbours(jax_arrays, queries.shape, corpus.shape, indices)
    return listed.with_derivatives(call.search, call.engine, values, _matrices(queries, corpus), pairs), indices


def _is_on_cpu(array: Array) -> bool:
    return all(device.platform == "cpu" for device in array.devices())


def prepare(search: Search, corpus: Array, preparations: Preparations) -> None:
    if not isinstance(corpus, jax.core.Tracer):
        _PREPARED.add(preparations)
        if host.is_tuned(programs.engine(), _is_on_cpu(corpus)):
            preparations.of(cpu_search, search, host.as_array(corpus))


def knn(search: Search, queries: Array, corpus: Array, lengths: Any, k: int, kept: Preparations | None) -> Any:
    call = _Knn(search, programs.engine(), k, weakref.ref(kept) if kept in _PREPARED else None)  # type: ignore[arg-type]
    return programs.as_one(_knn, call)(queries, corpus, *lengths)


def _known(value: Array | None) -> Array:
    known = None if value is None else private.known(value)
    if known is None and value is not None:
        raise ValueError(
            "radius cannot run under jit, vmap or any other tracing, as its size depends on the data: "
            "call it outside, or use knn and mask its values"
        )
    return known


_tile_job = lru_cache(REMEMBERED_CALLS)(portable_search.all_pairs_job)


def _tile_values(search: Search, device: Any, job: Job, x: Array, y: Array, *_: bool) -> list[Array]:
    job = _tile_job(search, job.x_shape, job.y_shape or ())
    return [*map(np.asarray, programs.value(job, "portable", False, *jax.device_put((x, y), device)))]


def _of_matches(search: Search, engine: str | None, queries: Array, corpus: Array, *found: Array) -> Array:
    values, indices, owners = found
    pairs = listing.of_matches(queries.shape, corpus.shape, indices, owners)
    return listed.with_derivatives(search, engine, values, _matrices(queries, corpus), pairs)


def _place_of(*arrays: Array) -> Any:
    """Where JAX would put a result: whole on the devices of a committed array, or else uncommitted."""
    committed = [one.sharding for one in arrays if one.committed]
    if len({frozenset(one.device_set) for one in committed}) > 1:
        raise ValueError(f"queries and corpus must be on the same devices, got {committed[0]} and {committed[1]}")
    if committed and isinstance(committed[0], jax.NamedSharding):
        return committed[0].update(spec=jax.P())
    return committed[0] if committed else None


def radius(
    search: Search, queries: Array, corpus: Array, lengths: Any, limits: tuple[float, int], kept: Preparations | None
) -> Any:
    known, engine = [*map(_known, (queries, corpus, *lengths))], programs.engine()
    place = _place_of(*known[:2])
    if host.is_tuned(engine, _is_on_cpu(known[0]) and _is_on_cpu(known[1])):
        given = (None if one is None else host.as_array(one) for one in known)
        arrays, prepared = _host_arguments(search, kept if kept in _PREPARED else None, *given)
        found = cpu_search.radius(search, *arrays, *limits, prepared)
    else:  # the device computes each tile, and the host picks its matches, whose every count would compile anew
        arrays, _ = _host_arguments(search, None, *jax.device_get(known))
        found = portable_search.radius(search, *arrays, *limits, forward=partial(_tile_values, search, place))
    check_indices(max(len(found[0]), len(corpus) * (corpus.shape[1] + queries.shape[1])), "rows or matches")
    values, indices, offsets = jax.device_put(found, place)
    if known[0] is not queries or known[1] is not corpus:
        owners = np.repeat(np.arange(len(found[2]) - 1), np.diff(found[2]))
        values = programs.as_one(_of_matches, search, engine)(queries, corpus, values, indices, owners)
    return values, indices, offsets
