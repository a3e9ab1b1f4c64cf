"""A metric compiled by Triton, as one constant that a kernel takes."""

import hashlib
import types
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import triton.language as tl

from nearfar.engines.gpu import arithmetic
from nearfar.engines.gpu.language import TYPES, jit
from nearfar.metrics.binding import bind
from nearfar.metrics.definition import Fold, Metric, Params, Product

# A kernel may read only modules from its globals, so the second set of operations is one as well.
_quick_arithmetic = types.ModuleType("quick_arithmetic")
vars(_quick_arithmetic).update(vars(arithmetic), sqrt=arithmetic.quick_sqrt, power=arithmetic.quick_power)


@cache
def bound(function: Callable[..., Any], is_quick: bool = False) -> Any:
    """A function of `metrics` for use in kernels. Quick roots and powers are a few roundings further off."""

    def wrap(item: Any) -> Any:
        if isinstance(item, float):
            return tl.constexpr(item)
        # Triton tells the functions of one kernel apart by name.
        item.__qualname__ += "_quick" if is_quick else ""
        return jit(item)

    annotations = {"Value": tl.tensor, "Values": tl.tuple, "Params": tl.tuple}
    return bind(function, {"ops": _quick_arithmetic if is_quick else arithmetic, "tl": tl, **annotations}, wrap)


def _is_costly(metric: Metric) -> bool:
    """Whether a term costs tens of instructions, found by running it on operations that take notes."""
    costly: list[bool] = []
    scale = float("1")  # an object of its own

    def note(name: str, *operands: Any) -> float:
        # A division by a scale is compiled away.
        costly.append(name in ("power", "log") or (name == "divide" and operands[1] is not scale))
        return 1.0

    class Recorder:
        def __getattr__(self, name: str) -> Callable[..., float]:
            return partial(note, name)

    coordinate = 1.0 if metric.width == 1 else (1.0,) * metric.width
    bind(metric.terms, {"ops": Recorder()})(coordinate, coordinate, (scale,) * metric.scale_count, Params())
    return any(costly)


class Formula:
    """A metric's functions and declarations, for one working type."""

    def __init__(self, metric: Metric, working_type: str, is_quick: bool) -> None:
        self.label = f"{metric.name}_{working_type}_{is_quick}"
        self.dtype = TYPES[working_type]
        self.total_count = metric.total_count
        self.scale_count = metric.scale_count
        self.width = metric.width
        self.degree = metric.degree
        self.is_costly = _is_costly(metric)
        # Whether a pair takes so many registers or instructions that a thread should hold few.
        self.is_heavy = self.is_costly or metric.total_count > 1 or metric.width > 1
        self.reads_state = metric.derivative_reads_state
        self.is_gap = metric.product is Product.SQUARED_GAP
        self.is_sum_of_squares = self.is_gap and metric.degree == 2
        self.is_angle = metric.product is Product.ANGLE
        self.can_recover = metric.recover is not None
        # These two run once for each coordinate, and their roundings drown in those of the sum.
        self.terms = bound(metric.terms, True)
        self.slopes = bound(metric.slopes, True)
        self.finish = bound(metric.finish, is_quick)
        self.weights = bound(metric.weights, is_quick)
        self.recover = metric.recover and bound(metric.recover, is_quick)
        scaling = metric.scaling
        self.sizes = scaling and bound(scaling.sizes)
        self.scales = scaling and bound(scaling.scales)
        self.suspect = scaling and scaling.suspect and bound(scaling.suspect)
        self.no_size = scaling and scaling.fold.start
        self.is_extreme = scaling is not None and scaling.suspect is None
        self.folds_smallest = scaling is not None and scaling.fold is Fold.SMALLEST

    def __repr__(self) -> str:
        return self.label

    @property
    def cache_key(self) -> str:
        """Triton's disk cache asks for this, so that it notices a change in the metric's source."""
        parts = [getattr(item, "cache_key", str(item)) for item in vars(self).values()]
        return hashlib.sha256(" ".join(parts).encode()).hexdigest()


@cache
def formula(metric: Metric, working_type: str, is_quick: bool = False) -> Formula:
    return Formula(metric, working_type, is_quick)
