"""How tensors lie in memory, in the few numbers that kernels take. No input is copied to suit a kernel."""

import math
from collections.abc import Sequence
from typing import TypeAlias

import torch

from nearfar.engines.gpu.programs import VECTOR_BYTES, Length, Stride
from nearfar.engines.job import Shape

# A tensor's strides, and whether it starts on a whole vector.
Layout: TypeAlias = tuple[Shape, bool]


def layout_of(tensor: torch.Tensor) -> Layout:
    return tensor.stride(), tensor.data_ptr() % VECTOR_BYTES == 0


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def rounded_up(count: int, unit: int) -> int:
    return ceil_div(count, unit) * unit


def covering(count: int, most: int, least: int = 1) -> int:
    """The least power of two that holds `count`, kept within the limits."""
    return max(least, min(most, 1 << max(count - 1, 0).bit_length()))


def contiguous_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def dense_strides(shape: Shape, strides: Shape) -> Shape:
    """Of a fresh array whose axes lie in memory in the same order as those with these strides."""
    order = sorted(range(len(shape)), key=lambda axis: -strides[axis] if strides[axis] else -math.inf)
    steps = dict(zip(order, contiguous_strides(tuple(shape[axis] for axis in order)), strict=True))
    return tuple(steps[axis] for axis in range(len(shape)))


def merged(shape: Shape, axes: Sequence[int], *strides: Shape) -> tuple[Shape, ...]:
    """These axes as few axes as every tensor allows, and at least one: their shape, then each tensor's strides."""
    groups: list[list[int]] = []
    for axis in (axis for axis in axes if shape[axis] != 1):
        steps = [each[axis] for each in strides]
        if groups and groups[-1][1:] == [step * shape[axis] for step in steps]:
            groups[-1] = [groups[-1][0] * shape[axis], *steps]
        else:
            groups.append([shape[axis], *steps])
    if not groups or any(group[0] == 0 for group in groups):
        groups = [[int(not groups), *(0 for _ in strides)]]
    lengths, *columns = zip(*groups, strict=True)
    return tuple(map(Length, lengths)), *(tuple(map(Stride, column)) for column in columns)
