"""What an engine is asked to do, and the two functions with which each pattern does it."""

from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeAlias

from nearfar.metrics.definition import Metric, Params

Array: TypeAlias = Any
Shape: TypeAlias = tuple[int, ...]
Needs: TypeAlias = tuple[bool, ...]  # whether each of a job's inputs, x and y first, wants a gradient
Gradients: TypeAlias = tuple[Array | None, ...]


@dataclass(frozen=True, eq=False, slots=True)
class Job:
    """A checked call without its arrays. It hashes by identity, so engines can key their plans on it.

    `paired`: x and y broadcast against each other, and at least one of them has the whole
    broadcast shape. They are reduced over `axes`, on which their lengths match. Without y, it is
    the zero vector.

    `all_pairs`: x is (..., n, d) and y is (..., m, d), with equal batch axes. Without y, it is x:
    the result is exactly symmetric or, if `condensed`, the entries above its diagonal.

    `logsumexp`: x and y as for `all_pairs`, and two more inputs, which `engines.logsumexp` describes.

    Arrays may have any strides and any real type, and may be empty.
    """

    pattern: Literal["paired", "all_pairs", "logsumexp"]
    metric: Metric
    params: Params
    x_shape: Shape
    y_shape: Shape | None
    x_type: str  # as NumPy names types, and "bfloat16"
    y_type: str | None
    working_type: str  # "float32" or "float64": the type of the arithmetic and of the result
    out_shape: Shape  # for `paired`, the reduced axes are either left out or of length 1
    axes: tuple[int, ...] = ()  # of the broadcast shape, ascending from 0
    condensed: bool = False
    copied_item_bytes: int = 0  # what the caller's own copies of the result will take for each value

    @property
    def residual_shape(self) -> Shape | None:
        """What `forward` keeps: each pair's state for `paired`, the result itself for `all_pairs`."""
        if self.pattern == "logsumexp":
            return (2, *self.out_shape)
        if self.pattern == "all_pairs":
            return self.out_shape if self.metric.recover else None
        return (self.metric.state_count, *self.out_shape) if self.metric.derivative_reads_state else None


class Pattern(Protocol):
    """The module `engines.<engine>.<pattern>`. Everything that it returns is fresh and dense.

    Results and residuals are C-contiguous. A gradient may instead follow its input's memory order.
    """

    def forward(self, job: Job, x: Array, y: Array | None, keep: bool) -> tuple[Array, Array | None]:
        """The result and, if `keep` is set and the job has one, the residual, both of the working type."""

    def backward(
        self, job: Job, x: Array, y: Array | None, residual: Array | None, grad: Array, needs: Needs
    ) -> tuple[Array | None, Array | None]:
        """The gradients that `needs` asks for, each with its input's shape and type.

        `grad` has the result's shape and type, and any strides.
        """
