"""Exact neighbour search on CUDA tensors: `engines.search.Searcher`.

One kernel ranks (`ranking`). A screen gives it a bound for each query and each small group of rows,
by which it skips most groups, and `routes` chooses the screen. Queries run in chunks, so the bounds
take a fixed amount of memory.
"""

from dataclasses import replace

import torch

from nearfar.engines.gpu.layouts import layout_of
from nearfar.engines.gpu.search import box_screen, product_screen, routes
from nearfar.engines.gpu.search.routes import Screen
from nearfar.engines.gpu.search.tasks import Operand
from nearfar.engines.job import Array
from nearfar.engines.search import Search, TooManyMatches


def _operand(rows: Array, lengths: Array | None) -> Operand:
    return Operand(tuple(rows.shape), layout_of(rows), lengths is not None)


def _prepare(search: Search, screen: Screen, corpus: Array, lengths: Array | None) -> list[Array]:
    if screen not in ("product", "boxes"):
        return []
    key = replace(search, query_type=search.corpus_type), corpus.get_device(), _operand(corpus, lengths)
    given = (corpus, corpus) if lengths is None else (corpus, corpus, lengths, lengths)
    if screen == "product":
        return routes.corpus_program(product_screen.launch_preparation, *key)(*given)
    (codes,) = routes.corpus_program(box_screen.launch_codes, *key)(*given)
    labels = torch.sort(codes, stable=True).indices
    return [labels, *routes.corpus_program(box_screen.launch_filling, *key)(*given, labels)]


def prepare(search: Search, corpus: Array) -> list[Array]:
    screen = routes.screen_of_corpus(search, *corpus.shape[1:]) if corpus.numel() else None
    return _prepare(search, screen, corpus, None)


def _begin(
    search: Search, queries: Array, corpus: Array, lengths: tuple[Array | None, Array | None], prepared: Array | None
) -> tuple[tuple[Search, int, Operand, Operand, Screen], list[Array]]:
    """What the search's programs depend on, and their first tensors."""
    call = search, queries.get_device(), _operand(queries, lengths[0]), _operand(corpus, lengths[1])
    screen = routes.choose_screen(*call, bool(prepared))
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
    key, tensors = _begin(search, queries, corpus, (query_lengths, corpus_lengths), prepared)
    values, indices = routes.search_program(*key, "nearest", k)(*tensors)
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
    """Searches twice: to count each query's matches, and to write them where the counts place them."""
    offsets = queries.new_zeros(queries.shape[0] * queries.shape[1] + 1, dtype=torch.int64)
    if len(offsets) == 1:
        return *_empty_results(search, queries, 0), offsets
    key, tensors = _begin(search, queries, corpus, (query_lengths, corpus_lengths), prepared)
    tensors += [queries.new_full((1,), r, dtype=torch.float64), offsets]
    routes.search_program(*key, "count", 1)(*tensors)
    count = int(offsets.cumsum_(0)[-1])
    if count > max_matches:
        raise TooManyMatches(count)
    values, indices = _empty_results(search, queries, count)
    if count:
        routes.search_program(*key, "collect", 1)(*tensors, values, indices)
    return values, indices, offsets
