"""Runs a metric's functions on an engine's own values.

Metrics use Python's operators (+, -, *, /, comparisons, &, |) and the namespace `ops`, which each
engine replaces with its own. They use no `if`, loop or keyword argument, so that Triton can
compile their source and the other engines can trace it.
"""

import builtins
import types
from collections.abc import Callable
from typing import Any, Protocol, cast

from nearfar.metrics.definition import Value


class Ops(Protocol):
    """What an engine provides. All but `where` give NaN for NaN. Any operand but the first of
    `maximum`, `minimum`, `divide` and `power`, and either branch of `where`, may be a Python float.
    """

    def abs(self, value: Value) -> Value: ...

    def sign(self, value: Value) -> Value:
        """-1, 0 or 1."""

    def sqrt(self, value: Value) -> Value:
        """Correctly rounded."""

    def divide(self, numerator: Value, denominator: Value) -> Value:
        """Correctly rounded, which `/` need not be."""

    def power(self, base: Value, exponent: Value) -> Value:
        """For base >= 0, inf included, and exponent != 0; within about 1e-6 (1e-14 in float64)."""

    def log(self, value: Value) -> Value:
        """Natural, for a finite value above 0; within a few roundings."""

    def maximum(self, first: Value, second: Value) -> Value: ...

    def minimum(self, first: Value, second: Value) -> Value: ...

    def where(self, condition: Value, chosen: Value, otherwise: Value) -> Value:
        """At least one branch is a value, which gives the result its type."""

    def constant(self, like: Value, single: float, double: float) -> Value:
        """`single` or `double`, as `like` is float32 or float64, in a form that broadcasts."""


ops = cast(Ops, None)  # a placeholder: only bound functions run


def bind(
    function: Callable[..., Any],
    names: dict[str, Any],
    wrap: Callable[[Any], Any] = lambda item: item,
) -> Any:
    """The same code with `names` (at least `ops`) as globals, and so for the helpers that it calls.

    `wrap` is applied to each bound function and each float constant. What the function closes over
    is also entered among its globals, where a compiler that reads source looks for it.
    """

    def bound(item: Any) -> Any:
        if isinstance(item, types.FunctionType):
            return bind(item, names, wrap)
        return wrap(item) if isinstance(item, float) else item

    code = function.__code__
    used = {name: function.__globals__[name] for name in code.co_names if name in function.__globals__}
    cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
    used |= {name: cell.cell_contents for name, cell in cells}
    scope = {name: bound(item) for name, item in used.items()} | names
    scope |= {"__name__": function.__module__, "__builtins__": vars(builtins)}
    closure = tuple(types.CellType(scope[name]) for name in code.co_freevars)
    return wrap(types.FunctionType(code, scope, closure=closure))
