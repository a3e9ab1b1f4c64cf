"""Whatever belongs to no other framework, as a NumPy array."""

from typing import Any

import numpy as np

from nearfar.engines.job import Array


def adopt(value: Any, name: str) -> Array:
    if type(value) is not np.ndarray:
        if isinstance(value, np.ma.MaskedArray):
            raise TypeError(f"{name} must be a plain array, got a masked one: fill or drop its masked entries")
        try:
            array = np.asarray(value)
        except ValueError as error:
            raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from error
        if array.dtype == object and array.ndim == 0:
            raise TypeError(f"{name} must be a dense array of numbers, got {type(value).__name__}")
        value = array
    return value if value.dtype.isnative else value.astype(value.dtype.newbyteorder())
