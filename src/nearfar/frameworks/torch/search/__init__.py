"""Neighbour search on tensors.

An engine finds the pairs, with no derivatives (`library`). Its values then get those of the paired
formula on just these pairs (`derivatives`), so they keep the engine's bits and backward costs only
what was returned.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from nearfar.engines.choice import chosen
from nearfar.engines.job import Array
from nearfar.engines.search import Search
from nearfar.frameworks import numpy
from nearfar.frameworks.searching import Preparations, check_length_type
from nearfar.frameworks.torch.derivatives import wants_gradient
from nearfar.frameworks.torch.kernels import type_name
from nearfar.frameworks.torch.private import is_ordinary, never_compiled
from nearfar.frameworks.torch.search import derivatives, library


def adopt_lengths(value: Any, name: str, rows: Array) -> Array:
    if not isinstance(value, torch.Tensor):
        value = (
            torch.as_tensor(value)
            if is_dynamo_compiling()
            else torch.tensor(numpy.adopt_lengths(value, name, rows), device="cpu")
        )
    elif not is_dynamo_compiling() and value.is_cpu and not value.is_floating_point() and is_ordinary(value, None):
        numpy.adopt_lengths(value.tolist(), name, rows)
    check_length_type(type_name(value.dtype), name)
    return value.to(rows.device, torch.int64, non_blocking=rows.is_cuda)


def lasting() -> AbstractContextManager[Any]:
    """No backward pass can read a tensor that was made in inference mode."""
    return nullcontext() if is_dynamo_compiling() else torch.inference_mode(False)


def owned(corpus: Array) -> Array:
    with lasting():
        return corpus.detach().clone(memory_format=torch.contiguous_format)


def is_concrete(x: Array) -> bool:
    return not is_dynamo_compiling() and is_ordinary(x, None) and not x.is_meta


def may_be_mapped(x: Array) -> bool:
    return is_concrete(x) and x.is_cpu and not x.untyped_storage().resizable()


def with_derivatives(search: Search, queries: Array, corpus: Array, found: tuple[Array, ...]) -> Array:
    attach = derivatives.of_neighbours if len(found) == 2 else derivatives.of_matches
    return attach(search, chosen.name, queries, corpus, *found) if wants_gradient(queries, corpus) else found[0]


@never_compiled
def prepare(search: Search, corpus: Array, preparations: Preparations) -> None:
    if not is_dynamo_compiling() and is_ordinary(corpus, None):
        library.prepare(search, chosen.name, corpus, preparations)


@never_compiled
def knn(
    search: Search, queries: Array, corpus: Array, lengths: tuple[Array, Array], k: int, kept: Preparations | None
) -> tuple[Array, Array]:
    engine = chosen.name
    if is_dynamo_compiling():
        from nearfar.frameworks.torch.search import compiled  # it imports the compiler, which takes seconds

        return compiled.knn(search, engine, queries, corpus, lengths, k)
    if not (is_ordinary(queries, corpus) and all(one is None or is_ordinary(one, None) for one in lengths)):
        return derivatives.knn(search, engine, queries, corpus, lengths, k)
    values, indices = library.run("knn", search, engine, queries, corpus, lengths, kept, k)
    if wants_gradient(queries, corpus):
        values = derivatives.of_neighbours(search, engine, queries, corpus, values, indices)
    return values, indices


@never_compiled
def radius(
    search: Search,
    queries: Array,
    corpus: Array,
    lengths: tuple[Array, Array],
    limits: tuple[float, int],
    kept: Preparations | None,
) -> tuple[Array, Array, Array]:
    if is_dynamo_compiling():  # the result's size depends on the data
        return torch.compiler.disable(radius)(search, queries, corpus, lengths, limits, kept)  # type: ignore[no-any-return]
    engine = chosen.name
    if is_ordinary(queries, corpus):
        values, indices, offsets = library.run("radius", search, engine, queries, corpus, lengths, kept, *limits)
        if not wants_gradient(queries, corpus):
            return values, indices, offsets
    else:
        values, indices, offsets = library.radius(search, engine, queries, corpus, lengths, limits)
    return derivatives.of_matches(search, engine, queries, corpus, values, indices, offsets), indices, offsets
