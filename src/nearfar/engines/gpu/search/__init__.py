"""Exact neighbour search on CUDA tensors: `engines.search.Searcher`.

One formula (`measuring`) gives the values, both to `ranking` for the k nearest and to `matching` for a
radius. A screen gives them a bound for each query and each small group of rows, by which they skip
most groups, and `routes` chooses the screen. Queries run in chunks, so the bounds take a fixed
amount of memory.
"""

from collections.abc import Callable
from dataclasses import replace

import torch

from nearfar.engines.gpu.layouts import layout_of
from nearfar.engines.gpu.search import box_screen, merging, product_screen, routes
from nearfar.engines.gpu.search.listed import gradients as gradients
from nearfar.engines.gpu.search.routes import Screen
from nearfar.engines.gpu.search.tasks import Operand, Task
from nearfar.engines.job import Array
from nearfar.engines.search import Search, TooManyMatches


def _operand(rows: Array, lengths: Array | None) -> Operand:
    return Operand(tuple(rows.shape), layout_of(rows), lengths is not None)


def _on_corpus(
    launch: Callable[[Task], None], search: Search, corpus: Array, lengths: Array | None, *more: Array
) -> list[Array]:
    key = replace(search, query_type=search.corpus_type), corpus.get_device(), _operand(corpus, lengths)
    given = (corpus, corpus) if lengths is None else (corpus, corpus, lengths, lengths)
    return routes.corpus_program(launch, *key)(*given, *more)


def _curve_order(search: Search, corpus: Array, lengths: Array | None) -> Array:
    (codes,) = _on_corpus(box_screen.launch_codes, search, corpus, lengths)
    return torch.sort(codes, stable=True).indices


def _box_labels(search: Search, corpus: Array, lengths: Array | None) -> Array:
    shape = corpus.shape[:2]
    if shape.numel() <= box_screen.SLAB_ROWS:
        return _curve_order(search, corpus, lengths)
    labels = corpus.new_empty(shape, dtype=getattr(torch, box_screen.type_of_labels(*shape)))
    for items, rows in box_screen.slabs(*shape):
        own_lengths = None if lengths is None else lengths[items].clamp_min(0) - rows.start
        labels[items, rows] = _curve_order(search, corpus[items, rows], own_lengths).add_(rows.start)
    return labels


def _prepare(search: Search, screen: Screen, corpus: Array, lengths: Array | None) -> list[Array]:
    if screen == "product":
        return _on_corpus(product_screen.launch_preparation, search, corpus, lengths)
    if screen != "boxes":
        return []
    labels = _box_labels(search, corpus, lengths)
    return [labels, *_on_corpus(box_screen.launch_filling, search, corpus, lengths, labels)]


def prepare(search: Search, corpus: Array) -> list[Array]:
    screen = routes.screen_of_corpus(search, *corpus.shape) if corpus.numel() else None
    return _prepare(search, screen, corpus, None)


def _begin(
    search: Search,
    queries: Array,
    corpus: Array,
    lengths: tuple[Array | None, Array | None],
    prepared: Array | None,
    k: int | None = None,
) -> tuple[tuple[Search, int, Operand, Operand, Screen], list[Array]]:
    """What the search's programs depend on, and their first tensors."""
    call = search, queries.get_device(), _operand(queries, lengths[0]), _operand(corpus, lengths[1])
    screen = routes.choose_screen(*call, bool(prepared), k)
    if not prepared or screen is None:
        prepared = _prepare(search, screen, corpus, lengths[1])
    return (*call, screen), [queries, corpus, *(one for one in lengths if one is not None), *prepared]


def _empty_results(search: Search, like: Array, *shape: int) -> tuple[Array, Array]:
    return like.new_empty(shape, dtype=getattr(torch, search.working_type)), like.new_empty(shape, dtype=torch.int64)


def knn(
    search: Search,
    queries: Array,
    corpus: Array,
    query_lengths: Array | None,
    corpus_lengths: Array | None,
    k: int,
    prepared: Array | None = None,
) -> tuple[Array, Array]:
    if 0 in queries.shape[:2]:
        return _empty_results(search, queries, *queries.shape[:2], k)
    key, tensors = _begin(search, queries, corpus, (query_lengths, corpus_lengths), prepared, k)
    values, indices = routes.nearest_program(*key, k)(*tensors)
    return values, indices


def radius(
    search: Search,
    queries: Array,
    corpus: Array,
    query_lengths: Array | None,
    corpus_lengths: Array | None,
    r: float,
    max_matches: int,
    prepared: Array | None = None,
) -> tuple[Array, Array, Array]:
    """It waits for the device once in each chunk, to size that chunk's matches or to refuse them."""
    if 0 in queries.shape[:2]:
        return *_empty_results(search, queries, 0), queries.new_zeros(1, dtype=torch.int64)
    key, tensors = _begin(search, queries, corpus, (query_lengths, corpus_lengths), prepared)
    chunks = routes.radius_programs(*key)
    excess = queries.new_full((1,), -max_matches, dtype=torch.int64)
    tensors = [
        chunks[0].counting.new_workspace(queries),
        *tensors,
        queries.new_full((1,), r, dtype=torch.float64),
        excess,
    ]
    found: list[tuple[Array, Array, Array]] = []
    total = 0
    for chunk in chunks:
        flags = queries.new_zeros(2 * chunk.queries, dtype=torch.int32)
        starts = queries.new_zeros(chunk.queries * chunk.parts + 1, dtype=torch.int64)
        chunk.counting.run((*tensors, flags, starts, *_empty_results(search, queries, 1)))
        offsets = starts.cumsum_(0)[:: chunk.parts].contiguous()
        counts = offsets.diff()
        too_many, longest = torch.cat([excess, counts.amax(0, keepdim=True)]).tolist()
        if too_many > 0:
            raise TooManyMatches(max_matches + too_many)
        values, indices = _empty_results(search, queries, max_matches + too_many - total)
        if longest:
            chunk.writing.run((*tensors, flags, starts, values, indices))
            values, indices = merging.in_order(search, values, indices, offsets, longest)
        found.append((values, indices, offsets[1:] + total if found else offsets))
        total += len(values)
    values, indices, offsets = found[0] if len(found) == 1 else map(torch.cat, zip(*found, strict=True))
    return values, indices, offsets
