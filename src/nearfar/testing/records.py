"""The records of the operator table."""

import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np

from nearfar.testing.contract import Expected
from nearfar.testing.dtypes import REALS, Floats, as_values_of

Shape: TypeAlias = tuple[int, ...]
Keywords: TypeAlias = Mapping[str, Any]

TRANSFORMS = ("backward", "double backward", "forward mode", "vmap", "compile", "export")


def normal(random: np.random.Generator, shapes: Sequence[Shape]) -> list[Floats]:
    return [random.standard_normal(shape) for shape in shapes]


@dataclass(frozen=True, eq=False)
class Sample:
    """The arguments of one call: arrays by position, the rest by keyword. Its data is drawn on demand."""

    shapes: tuple[Shape, ...]
    keywords: Keywords = field(default_factory=dict)
    draw: Callable[[np.random.Generator, Sequence[Shape]], list[Floats]] = normal
    transposed: bool = False  # whether the arrays lie in memory with their axes reversed

    def arrays(self, dtype: str = "float64") -> list[Floats]:
        """The same data on every call: float64 arrays of values that `dtype` holds exactly."""
        random = np.random.default_rng([length for shape in self.shapes for length in shape])
        arrays = [as_values_of(np.asarray(array), dtype) for array in self.draw(random, self.shapes)]
        return [np.asarray(array, order="F" if self.transposed else "C") for array in arrays]

    def __str__(self) -> str:
        return f"{self.draw.__name__} data of shapes {self.shapes} with {dict(self.keywords)}"


def sample(*shapes: Shape, draw: Any = normal, transposed: Any = False, **keywords: Any) -> Sample:
    return Sample(shapes, keywords, draw, transposed)


@dataclass(frozen=True)
class Refusal:
    """A call that must raise `error`, with a message in which the pattern `message` is found."""

    sample: Sample
    error: type[Exception]
    message: str
    dtypes: tuple[str, ...] = ("float32", "float32")


@dataclass(frozen=True, eq=False)
class Operator:
    """Everything that the generic tests and the support table know about one public operator."""

    name: str  # as imported from `nearfar`
    # (arrays, upstream or None, **keywords) -> what the contract expects of the result and the gradients
    reference: Callable[..., Expected]
    layouts: tuple[Sample, ...]  # the first is small, and smooth at its data, so it suits finite differences
    refusals: tuple[Refusal, ...]
    variants: Mapping[str, Keywords] = field(default_factory=lambda: {"default": {}})  # each metric, or each p
    frameworks: tuple[str, ...] = ("numpy", "torch", "jax")
    input_types: tuple[str, ...] = REALS
    takes_complex: bool = False
    keeps_type: bool = False  # whether the result has the inputs' type, as opposed to the working type
    transforms: tuple[str, ...] = TRANSFORMS
    gradient_name: str | None = None  # the public function that gives its gradient without autograd

    @property
    def function(self) -> Callable[..., Any]:
        function: Callable[..., Any] = pkgutil.resolve_name(f"nearfar.{self.name}")
        return function

    @property
    def gradient_function(self) -> Callable[..., Any]:
        function: Callable[..., Any] = pkgutil.resolve_name(f"{self.function.__module__}.{self.gradient_name}")
        return function

    def gradients(self, arrays: Sequence[Any], grad: Any, **keywords: Any) -> Any:
        """From `gradient_function`. An operator with several results passes them on to it."""
        out = self.function(*arrays, **keywords)
        return self.gradient_function(*arrays, *(out if isinstance(out, tuple) else ()), grad, **keywords)

    def result(self, *arrays: Any, **keywords: Any) -> Any:
        """The operator's differentiable result, which is the first if it has several."""
        out = self.function(*arrays, **keywords)
        return out[0] if isinstance(out, tuple) else out

    def samples(self, variant: str | None = None) -> list[Sample]:
        """Every layout with the keywords of one variant, by default the first."""
        keywords = self.variants[variant or next(iter(self.variants))]
        return [replace(one, keywords={**keywords, **one.keywords}) for one in self.layouts]

    def expected(self, arrays: Sequence[Floats], keywords: Keywords, upstream: Floats | None = None) -> Expected:
        return self.reference(arrays, upstream, **keywords)

    def dtypes(self, engine: str, framework: str = "torch") -> tuple[str, ...]:
        """The input types that an engine takes from a framework. "gpu" takes only tensors."""
        if framework not in self.frameworks or (engine == "gpu" and framework != "torch"):
            return ()
        return self.input_types
