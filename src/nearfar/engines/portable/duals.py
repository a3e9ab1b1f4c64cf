"""Arrays that carry a tangent, so that the first derivative's own code yields the second.

A framework's autograd would keep every tile's temporaries, and would let the NaN of a branch that
`where` discards into the result. Carrying tangents forward does neither.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, cast

from nearfar.engines.job import Array, Shape
from nearfar.engines.portable.arrays import Arrays, arrays_for


def value_of(item: Any) -> Array:
    return item.value if isinstance(item, Dual) else item


def dual(value: Array, *tangents: Array | None) -> Array:
    """The value with the sum of the tangents; a plain array, which is a constant, if all are None."""
    present = [tangent for tangent in tangents if tangent is not None]
    if not present:
        return value
    total = sum(present[1:], present[0])
    return Dual(value, arrays_for(value.__class__).broadcast(total, value.shape))


def tangent_of(item: Any, rule: Callable[[Array], Array] = lambda tangent: tangent) -> Array | None:
    """The rule applied to the item's tangent, if it has one."""
    return rule(item.tangent) if isinstance(item, Dual) else None


def _add(first: Any, second: Any) -> Any:
    return dual(value_of(first) + value_of(second), tangent_of(first), tangent_of(second))


def _multiply(first: Any, second: Any) -> Any:
    left, right = value_of(first), value_of(second)
    return dual(left * right, tangent_of(first, lambda t: t * right), tangent_of(second, lambda t: t * left))


def _divide(numerator: Any, denominator: Any) -> Any:
    below = value_of(denominator)
    ratio = value_of(numerator) / below
    return dual(
        ratio, tangent_of(numerator, lambda t: t / below), tangent_of(denominator, lambda t: t / below * -ratio)
    )


def _comparison(name: str) -> Any:
    return lambda first, second: getattr(first.value, name)(value_of(second))


class Dual:
    """A value and its derivative in one direction, both of one shape."""

    __array_ufunc__ = None  # makes NumPy's operators defer to those here

    def __init__(self, value: Array, tangent: Array) -> None:
        self.value = value
        self.tangent = tangent
        self.shape = value.shape

    def reshape(self, shape: Shape) -> "Dual":
        return Dual(self.value.reshape(shape), self.tangent.reshape(shape))

    def __neg__(self) -> "Dual":
        return Dual(-self.value, -self.tangent)

    def __sub__(self, other: Any) -> Any:
        return _add(self, -other)

    def __rsub__(self, other: Any) -> Any:
        return _add(other, -self)

    def __rtruediv__(self, other: Any) -> Any:
        return _divide(other, self)

    __add__ = __radd__ = _add
    __mul__ = __rmul__ = _multiply
    __truediv__ = _divide
    __eq__, __ne__, __lt__, __le__, __gt__, __ge__ = map(
        _comparison, ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__")
    )


_LINEAR = ("cast", "permute", "broadcast", "contiguous", "narrow", "take", "sum")
_CONSTANT = ("constant", "sign", "detach", "full", "arange")


def _linear(function: Callable[..., Array]) -> Callable[..., Array]:
    return lambda item, *rest: dual(function(value_of(item), *rest), tangent_of(item, lambda t: function(t, *rest)))


def _constant(function: Callable[..., Array]) -> Callable[..., Array]:
    return lambda item, *rest: function(value_of(item), *rest)


class _DualArrays:
    """`Arrays` for any mixture of duals and plain arrays, but for the extremes, which only find scales."""

    divide = staticmethod(_divide)

    def __init__(self, plain: Arrays) -> None:
        self.plain = plain
        self.quiet = plain.quiet
        vars(self).update({name: _linear(getattr(plain, name)) for name in _LINEAR})
        vars(self).update({name: _constant(getattr(plain, name)) for name in _CONSTANT})

    def abs(self, item: Any) -> Any:
        value = value_of(item)
        return dual(self.plain.abs(value), tangent_of(item, lambda t: t * self.plain.sign(value)))

    def exp(self, item: Any) -> Any:
        result = self.plain.exp(value_of(item))
        return dual(result, tangent_of(item, lambda t: t * result))

    def log(self, item: Any) -> Any:
        value = value_of(item)
        return dual(self.plain.log(value), tangent_of(item, lambda t: t / value))

    def sqrt(self, item: Any) -> Any:
        return self._power(item, 0.5, self.plain.sqrt(value_of(item)))

    def power(self, base: Any, exponent: float) -> Any:
        return self._power(base, exponent, self.plain.power(value_of(base), exponent))

    def _power(self, base: Any, exponent: float, result: Array) -> Any:
        if not isinstance(base, Dual):
            return result
        is_zero = base.value == 0.0
        divisor = self.plain.where(is_zero, 1.0, base.value)
        finite = self.plain.where(is_zero, 0.0, result)
        # In these orders a quotient overflows only if the tangent does.
        tangent = finite / divisor * base.tangent if exponent > 0 else base.tangent / divisor * finite
        return dual(result, tangent * exponent)

    def where(self, condition: Array, chosen: Any, otherwise: Any) -> Any:
        value = self.plain.where(condition, value_of(chosen), value_of(otherwise))
        if not isinstance(chosen, Dual) and not isinstance(otherwise, Dual):
            return value
        tangents = (item.tangent if isinstance(item, Dual) else 0.0 for item in (chosen, otherwise))
        return dual(value, self.plain.where(condition, *tangents))

    def maximum(self, first: Any, second: Any) -> Any:
        return self.where((first < second) | (second != second), second, first)

    def minimum(self, first: Any, second: Any) -> Any:
        return self.where((first > second) | (second != second), second, first)

    def concatenate(self, parts: list[Any], axis: int) -> Any:
        value = self.plain.concatenate([value_of(part) for part in parts], axis)
        if not any(isinstance(part, Dual) for part in parts):
            return value
        tangents = [
            part.tangent if isinstance(part, Dual) else self.plain.full(part, part.shape, 0.0) for part in parts
        ]
        return Dual(value, self.plain.concatenate(tangents, axis))


@cache
def with_duals(plain: Arrays) -> Arrays:
    return cast(Arrays, _DualArrays(plain))
