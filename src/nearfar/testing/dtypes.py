"""Number types by name, bfloat16 included, for which NumPy has none."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[Any]

HALVES = ("float16", "bfloat16")
FLOATS = (*HALVES, "float32", "float64")
NARROW_INTEGERS = ("bool", "int8", "uint8", "int16", "uint16")
WIDE_INTEGERS = ("int32", "uint32", "int64", "uint64")
INTEGERS = NARROW_INTEGERS + WIDE_INTEGERS
REALS = FLOATS + INTEGERS


class Limits(NamedTuple):
    rounding: float  # the relative error of one rounding
    least: float  # the least normal number
    most: float


LIMITS = {
    "float16": Limits(2.0**-11, 2.0**-14, 65504.0),
    "bfloat16": Limits(2.0**-8, 2.0**-126, (2 - 2.0**-7) * 2.0**127),
    "float32": Limits(2.0**-24, 2.0**-126, float(np.finfo(np.float32).max)),
    "float64": Limits(2.0**-53, 2.0**-1022, float(np.finfo(np.float64).max)),
}


def rounded(values: Any, dtype: str) -> Floats:
    """The nearest values that a floating type holds, in float64."""
    values = np.asarray(values, np.float64)
    if dtype != "bfloat16":
        return np.asarray(values.astype(dtype), np.float64)
    step = np.ldexp(LIMITS[dtype].rounding, np.frexp(np.maximum(np.abs(values), LIMITS[dtype].least))[1])
    return np.asarray(np.round(values / step) * step)


def as_values_of(values: Floats, dtype: str) -> Floats:
    """Data of about unit size as float64 values that the type holds. Integers spread far enough to wrap in int8."""
    if dtype in FLOATS:
        return rounded(values, dtype)
    if dtype == "bool":
        return np.asarray(values > 0, np.float64)
    limits = np.iinfo(dtype)
    spread = np.round(values * 60) + (128 if limits.min == 0 else 0)
    return np.asarray(np.clip(spread, limits.min, limits.max))


def working_type(dtypes: tuple[str, ...], widest: str = "float64") -> str:
    """`result_type(inputs, float32)` under NumPy's rules, on a device whose widest type is given."""
    promoted = np.result_type(*(dtype for dtype in dtypes if dtype != "bfloat16"), np.float32)
    return widest if promoted == np.float64 else "float32"
