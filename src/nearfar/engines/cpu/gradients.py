"""Arrays for gradients, which have their input's type."""

import numpy as np

from nearfar.engines.cpu import host, paired_kernels
from nearfar.engines.cpu.kernel import compiled, encode_plan
from nearfar.engines.job import Array
from nearfar.metrics.definition import Params


def storage(type_name: str) -> str:
    """NumPy has no bfloat16, so its bits travel as integers."""
    return "uint16" if type_name == "bfloat16" else type_name


def narrowed(gradient: Array, type_name: str) -> Array:
    """A contiguous array of the working type, rounded to an input's."""
    if gradient.itemsize == host.ITEM_BYTES[type_name]:
        return gradient
    result = np.empty(gradient.shape, storage(type_name))
    kernel = compiled(paired_kernels.convert, gradient.dtype.name, type_name)
    kernel(None, encode_plan(1, Params(), [gradient.size]), gradient, result, None, None, None, None, None)
    return result
