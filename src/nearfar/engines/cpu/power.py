"""A vectorised logarithm, and a power function as 2^(exponent * log2(base)) with two short polynomials."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from nearfar.engines.cpu.flow import Variable, either
from nearfar.engines.cpu.registers import FLOATS, Register, where


class _Format(NamedTuple):
    fraction_bits: int
    largest_exponent: int
    # The least degrees whose error is a few roundings.
    log_degree: int
    exp_degree: int


_SINGLE, _DOUBLE = _Format(23, 128, 2, 4), _Format(52, 1024, 6, 10)


def _log_series(square: Any) -> Any:
    """log2((1 + s) / (1 - s)) / s, as a function of s^2."""
    return 2 * np.arctanh(np.sqrt(square)) / np.sqrt(square) / math.log(2)


def _exp_series(fraction: Any) -> Any:
    """(2^f - 1) / f, as a sum that needs no care at 0."""
    return sum(math.log(2) ** (k + 1) * fraction**k / math.factorial(k + 1) for k in reversed(range(20)))


@cache
def _fit(function: Callable[[Any], Any], degree: int, low: float, high: float) -> list[float]:
    series = np.polynomial.Chebyshev.interpolate(function, degree, [low, high])
    return [float(coefficient) for coefficient in series.convert(kind=np.polynomial.Polynomial).coef]


def _polynomial(coefficients: list[float], x: Register) -> Register:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def _log2(base: Register, form: _Format) -> tuple[Register, Register]:
    """The logarithm of a normal number as a whole number, and the rest, which is at most 1/2 in size."""
    power_of_two = (base.bits() - base.like(math.sqrt(0.5)).bits()) >> form.fraction_bits
    mantissa = (base.bits() - (power_of_two << form.fraction_bits)).cast("bitcast", base.element)
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    widest = ((math.sqrt(2) - 1) / (math.sqrt(2) + 1)) ** 2
    rest = ratio * _polynomial(_fit(_log_series, form.log_degree, 0.0, widest), ratio * ratio)
    return _small_integer_as_float(power_of_two, base, form), rest


def _any_log2(base: Register, form: _Format) -> tuple[Register, Register]:
    is_subnormal = base < 2.0 ** (2 - form.largest_exponent)
    whole, rest = _log2(where(is_subnormal, base * 2.0**form.fraction_bits, base), form)
    whole -= where(is_subnormal, base.like(form.fraction_bits), 0.0)
    return where(base == 0.0, -math.inf, where(base < math.inf, whole, base)), rest


def _rounder(like: Register, form: _Format) -> Register:
    """Adding this rounds a float to a whole number, which then stands in the sum's low bits."""
    return like.like(1.5 * 2.0**form.fraction_bits)


def _small_integer_as_float(integer: Register, like: Register, form: _Format) -> Register:
    if form is _SINGLE:
        return integer.cast("sitofp", like.element)
    rounder = _rounder(like, form)  # AVX2 cannot convert 64-bit integers
    result: Register = (integer + rounder.bits()).cast("bitcast", like.element) - rounder
    return result


def _exp2(exponent: Register, whole: Register, rest: Register, form: _Format) -> tuple[Register, Register, Register]:
    """exponent * (whole + rest); a whole number near it, in low bits; and 2 to the power of what is left."""
    logarithm, rounder = exponent * (whole + rest), _rounder(whole, form)
    rounded = logarithm + rounder
    # Subtracting the large part first keeps the error independent of the result's size.
    fraction = (exponent * whole - (rounded - rounder)) + exponent * rest
    return (
        logarithm,
        rounded.bits(),
        1.0 + fraction * _polynomial(_fit(_exp_series, form.exp_degree, -0.5, 0.5), fraction),
    )


def _format_of(base: Register) -> _Format:
    return _SINGLE if base.element == FLOATS["float32"] else _DOUBLE


def _shifted(mantissa: Register, places: Register, form: _Format) -> Register:
    result: Register = (mantissa.bits() + (places << form.fraction_bits)).cast("bitcast", mantissa.element)
    return result


def log(value: Register) -> Register:
    whole, rest = _any_log2(value, _format_of(value))
    natural: Register = (whole + rest) * math.log(2)
    return natural


def power(base: Register, exponent: Register) -> Register:
    """For base >= 0 and a scalar exponent != 0."""
    form = _format_of(base)
    logarithm, places, mantissa = _exp2(exponent, *_any_log2(base, form), form)
    # In two steps, so that the result may be subnormal, or overflow.
    result = _shifted(mantissa, places >> 1, form) * _shifted(base.like(1.0), places - (places >> 1), form)
    result = where(logarithm < 1.5 * form.largest_exponent, result, logarithm + math.inf)
    return where(logarithm < -1.5 * form.largest_exponent, 0.0, result)


def term_power(base: Register, exponent: Register) -> Register:
    """`power`, but with an exponent of 1 or more a subnormal result is 0, which a scaled sum can spare."""
    form, result = _format_of(base), Variable(base)
    with either(exponent >= 1.0) as (quickly, in_full):
        with quickly:
            # Read as normal numbers, 0 is tiny and infinity and NaN are huge, and such a power keeps them so.
            logarithm, places, mantissa = _exp2(exponent, *_log2(base, form), form)
            finite = where(logarithm < 2.0 - form.largest_exponent, 0.0, _shifted(mantissa, places, form))
            result.value = where(logarithm < float(form.largest_exponent), finite, base + math.inf)
        with in_full:
            result.value = power(base, exponent)
    value: Register = result.value
    return value


def least_exponent(like: Register) -> float:
    """The logarithm of the least normal number."""
    return (2 - _format_of(like).largest_exponent) * math.log(2)


def normal_exp(value: Register) -> Register:
    """e^value from `least_exponent` to 0, and NaN for NaN. The error grows by a rounding for each unit of size."""
    form = _format_of(value)
    rounder = _rounder(value, form) + (form.largest_exponent - 1)  # with the bias of a float's exponent
    rounded = value * math.log2(math.e) + rounder
    fraction = value * math.log2(math.e) + (rounder - rounded)
    mantissa = _polynomial([1.0, *_fit(_exp_series, form.exp_degree, -0.5, 0.5)], fraction)
    result: Register = mantissa * (rounded.bits() << form.fraction_bits).cast("bitcast", value.element)
    return result


def small_exp(value: Register) -> Register:
    """`normal_exp` for any value up to 0. Less than half of the least normal number is 0."""
    lowest = least_exponent(value) - math.log(2)
    return normal_exp(where(value < lowest, lowest, value))
