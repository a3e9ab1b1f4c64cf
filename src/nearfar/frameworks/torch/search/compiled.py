"""What `torch.compile` records for a search: a call whose body it traces without reading."""

from typing import Any

import torch

from nearfar.engines.job import Array
from nearfar.engines.search import Search
from nearfar.frameworks.torch.compiled import constants
from nearfar.frameworks.torch.search import derivatives, library


def knn(search: Search, engine: str | None, queries: Array, corpus: Array, lengths: Any, k: int) -> tuple[Array, Array]:
    return _recorded_knn(queries, corpus, *lengths, k, *constants(library.described(search, engine)))


def _recorded_knn(queries: Array, corpus: Array, *rest: Any) -> tuple[Array, Array]:
    return derivatives.knn(*library.rebuilt(queries, corpus, rest[3:]), queries, corpus, rest[:2], rest[2])


torch.compiler.allow_in_graph(_recorded_knn)
