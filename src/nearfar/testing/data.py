"""Kinds of data that normal random numbers do not stand for. Each draws one array per shape."""

from collections.abc import Sequence

import numpy as np
from numpy.random import Generator

from nearfar.testing.dtypes import Floats
from nearfar.testing.records import Shape, normal


def far(random: Generator, shapes: Sequence[Shape]) -> list[Floats]:
    """Far from the origin, where |x|^2 + |y|^2 - 2 x.y cancels."""
    return [array + 1000 for array in normal(random, shapes)]


def clustered(random: Generator, shapes: Sequence[Shape]) -> list[Floats]:
    """Tight clusters far from each other, where centring does not help."""
    centres = 100 * random.standard_normal((4, shapes[0][-1]))
    return [centres[random.integers(4, size=shape[:-1])] + 0.01 * random.standard_normal(shape) for shape in shapes]


def identical(random: Generator, shapes: Sequence[Shape]) -> list[Floats]:
    """Equal arrays, of equal shapes."""
    return normal(random, shapes[:1]) * len(shapes)


def tied(random: Generator, shapes: Sequence[Shape]) -> list[Floats]:
    """Few distinct values: equal coordinates, tied gaps and, if vectors are short, equal and zero ones."""
    return [random.integers(-1, 2, shape).astype(np.float64) for shape in shapes]


def vanishing(random: Generator, shapes: Sequence[Shape]) -> list[Floats]:
    """Rows of sizes from 1 down to 1e-14, on both sides of the drop-ins' floors, and a zero row."""
    sizes = np.append(np.logspace(0, -14, shapes[0][0] - 1), 0.0)[:, None]
    return [array * sizes for array in normal(random, shapes)]
