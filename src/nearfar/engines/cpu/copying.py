"""Makes rows contiguous. For an array that lies column by column, as frames do, NumPy's copy misses the cache."""

from typing import NamedTuple

import numpy as np

from nearfar.engines.cpu import threads
from nearfar.engines.cpu.flow import blocks
from nearfar.engines.cpu.kernel import Call, compiled, encode_plan
from nearfar.engines.cpu.matrices import Rows, copy_transposed
from nearfar.engines.cpu.registers import Operand, least
from nearfar.engines.cpu.shares import ceiling
from nearfar.engines.job import Array
from nearfar.metrics.definition import Params

# Below this many items NumPy has finished before a kernel has started.
_LEAST_ITEMS = 1 << 16
# A task's rows, and the columns that it reads side by side: together they stay in the L2 cache.
_TASK_ROWS, _BLOCK_COLUMNS = 128, 1024
_CYCLES_PER_ITEM = 1


class _Shape(NamedTuple):
    """Of the source. Strides are in bytes."""

    rows: Operand
    columns: Operand
    batch_stride: Operand
    column_stride: Operand


def transpose(call: Call, moved_type: str) -> None:
    """Arrays: the source, whose columns are contiguous, and the dense target. Items are only moved."""
    (shape, _), (source, target) = call.fields(_Shape), (array.holding(moved_type) for array in call.arrays[:2])
    item_tasks = (shape.rows + _TASK_ROWS - 1) // _TASK_ROWS
    for task in call.tasks():
        batch, top = task // item_tasks, task % item_tasks * _TASK_ROWS
        columns = Rows(source.moved(batch * shape.batch_stride), shape.column_stride)
        rows = Rows(target + batch * shape.rows * shape.columns, shape.columns * target.item_bytes)
        for some in blocks(0, shape.columns, _BLOCK_COLUMNS):
            copy_transposed(columns, rows, some, (top, least(top + _TASK_ROWS, shape.rows)), lambda i, _: i >= 0)


def c_ordered(array: Array) -> Array:
    """The array, or a copy of it, in C order."""
    is_worthwhile = array.size >= _LEAST_ITEMS and array.ndim in (2, 3) and array.itemsize in (4, 8)
    if not is_worthwhile or array.strides[-2] != array.itemsize or array.flags.c_contiguous:
        return np.asarray(array, order="C")
    (*_, rows, columns), copy = array.shape, np.empty(array.shape, array.dtype)
    shape = _Shape(rows, columns, array.strides[0], array.strides[-1])
    plan = encode_plan(array.size // (rows * columns) * ceiling(rows, _TASK_ROWS), Params(), shape)
    kernel = compiled(transpose, f"float{8 * array.itemsize}")
    threads.run(kernel, threads.team_size(array.size * _CYCLES_PER_ITEM), 0, plan, array, copy, *[None] * 5)
    return copy
