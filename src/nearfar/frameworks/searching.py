"""What a search needs in every framework, beside its engine."""

from typing import Any

from nearfar.engines.job import Array
from nearfar.engines.search import Search, Searcher


class Preparations:
    """What the engines have prepared for one corpus and metric. Nothing may write to that corpus."""

    def __init__(self) -> None:
        self._made: dict[tuple[Searcher, str], Any] = {}
        self.corpus: Array = None  # held here by a framework that knows a corpus by its address

    def of(self, searcher: Searcher, search: Search, corpus: Array) -> Any:
        if not search.screens:
            return None
        key = searcher, search.working_type
        if key not in self._made:
            self._made[key] = searcher.prepare(search, corpus)
        return self._made[key]


def check_length_type(type_name: str, name: str) -> None:
    if not type_name.startswith(("int", "uint")):
        raise TypeError(f"{name} must hold integers, got dtype {type_name}")
