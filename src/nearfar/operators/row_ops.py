"""The operations in which a metric prepares rows, for one framework, device and working type."""

import math
from typing import Any

from nearfar.engines.job import Array
from nearfar.engines.portable.tiles import fold_axis
from nearfar.frameworks.dispatch import Framework
from nearfar.metrics.catalogue import PLAIN
from nearfar.metrics.definition import Fold
from nearfar.operators.plans import plan_all_pairs

_SHORT_ROW = 64
_LARGEST_EXPONENT = {4: 126, 8: 1022}  # by item size: of a power of two whose reciprocal is normal too


class FrameworkRowOps:
    """`metrics.preparation.RowOps`. What is not here is the portable engine's."""

    def __init__(self, framework: Framework, like: Array, working_type: str) -> None:
        self._framework, self._arrays = framework, framework.arrays
        self._device = framework.device(like)
        self.working_type, self.widest_type = working_type, framework.widest_float(like)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._arrays, name)

    def adopted(self, array: Any) -> Array:
        xp = self._framework.xp
        return xp.asarray(array, dtype=getattr(xp, self.widest_type), device=self._device, copy=True)

    def binade(self, sizes: Array) -> Array:
        arrays, largest = self._arrays, 2.0 ** _LARGEST_EXPONENT[sizes.dtype.itemsize]
        usable = arrays.where((sizes > 0.0) & (sizes - sizes == 0.0), sizes, 1.0)
        return arrays.power_of_two(arrays.minimum(arrays.maximum(usable, 1 / largest), largest))

    def for_folding(self, rows: Array) -> Array:
        """Short rows lie column by column, so that each operation on them runs along one long vector."""
        is_short = self._framework.is_concrete(rows) and rows.ndim == 2 and rows.shape[1] <= _SHORT_ROW
        return self._framework.contiguous(rows.T).T if is_short else rows

    def total(self, values: Array) -> Array:
        return fold_axis(self._arrays, values, values.ndim - 1)

    def greatest(self, values: Array) -> Array:
        return fold_axis(self._arrays, values, values.ndim - 1, Fold.LARGEST)

    def joined(self, parts: list[Array]) -> Array:
        return self._arrays.concatenate(parts, parts[0].ndim - 1)

    def side_by_side(self, first: Array, second: Array) -> Array:
        both = self._framework.xp.stack([first, self._arrays.broadcast(second, first.shape)], -1)
        return both.reshape((*first.shape[:-1], 2 * first.shape[-1]))

    def products(self, rows: Array, others: Array) -> Array:
        """Ours, as a framework's matrix product may cut its operands' precision."""
        *kept, d = rows.shape
        flat = rows.reshape((math.prod(kept), d))
        sides = flat.shape, others.shape, flat.dtype, others.dtype
        plan = plan_all_pairs(self._framework, PLAIN["dot"], *sides, False, None, self.widest_type)
        return plan.run(self._framework, flat, others).reshape((*kept, len(others)))
