"""The operator table, crossed with number types and backends."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from nearfar.testing.backends import Backend, available_backends
from nearfar.testing.contract import Expected
from nearfar.testing.dtypes import Floats
from nearfar.testing.records import Operator, Sample


@lru_cache(maxsize=2)  # backends vary fastest, so consecutive cases share their references
def _references(operator: Operator, variant: str, dtype: str) -> list[tuple[Sample, list[Floats], Expected]]:
    drawn = [(sample, sample.arrays(dtype)) for sample in operator.samples(variant)]
    return [(sample, arrays, operator.expected(arrays, sample.keywords)) for sample, arrays in drawn]


@contextmanager
def about(subject: object) -> Iterator[None]:
    """Names the subject in any failure within the block."""
    try:
        yield
    except Exception as error:
        error.add_note(f"On {subject}")
        raise


@dataclass(frozen=True)
class Case:
    operator: Operator
    variant: str
    dtype: str
    backend: Backend

    def __str__(self) -> str:
        return f"{self.operator.name}-{self.variant}-{self.dtype}-{self.backend}"

    @property
    def keywords(self) -> dict[str, Any]:
        return dict(self.operator.variants[self.variant])

    def inputs(self, sample: Sample) -> list[Any]:
        return [self.backend.array(array, self.dtype) for array in sample.arrays(self.dtype)]

    def check(self, *arrays: Any, upstream: Any = None, **keywords: Any) -> Floats:
        """Assert the contract on any data, with the variant's keywords. Returns the result."""
        keywords = self.keywords | keywords
        return self.backend.check(self.operator, *arrays, dtype=self.dtype, upstream=upstream, **keywords)

    def check_samples(self) -> None:
        for sample, arrays, expected in _references(self.operator, self.variant, self.dtype):
            with about(sample):
                inputs = [self.backend.array(array, self.dtype) for array in arrays]
                self.backend.check_inputs(self.operator, inputs, sample.keywords, expected)


def cases(
    operators: Iterable[Operator],
    dtypes: Collection[str] = ("float32", "float64"),
    variants: Collection[str] | None = None,
    needs_gradients: bool = False,
) -> list[Case]:
    """Every combination that this machine supports. `variants` selects among each operator's; its first always runs."""
    return [
        Case(operator, variant, dtype, backend)
        for operator in operators
        for index, variant in enumerate(operator.variants)
        if variants is None or variant in variants or index == 0
        for dtype in dtypes
        for backend in available_backends()
        if backend.takes(operator, dtype) and (backend.has_gradients or not needs_gradients)
    ]
