"""Where results are written. A caller that has memory of its own for them offers it as `into`.

An offer may be passed over, or hold the result in another order, so what is returned is what counts.
"""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from nearfar.engines.job import Array, Shape

Into: TypeAlias = Sequence[Array | None]  # for the first results in turn, None or a C-contiguous array


def result_array(into: Into, place: int, shape: Shape, dtype: Any) -> Array:
    offered = into[place] if place < len(into) else None
    if offered is not None and offered.size == math.prod(shape) and offered.dtype == dtype:
        return offered.reshape(shape)
    return np.empty(shape, dtype)
