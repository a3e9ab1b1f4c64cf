"""Kinds of queries and corpora that defeat a careless search. Each draws (n, d) queries and an (m, d) corpus."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.random import Generator

from nearfar.testing.data import clustered, far, tied
from nearfar.testing.dtypes import Floats
from nearfar.testing.records import Shape, normal


def _some(random: Generator, rows: Floats, share: float) -> Floats:
    return random.random(rows.shape[:-1]) < share


def duplicated(random: Generator, shapes: Sequence[Shape]) -> list[Floats]:
    """A fifth of the corpus, and half of the queries, are copies of a few of its rows."""
    arrays = normal(random, shapes)
    originals = arrays[1][:7].copy()
    for rows, share in zip(arrays, (0.5, 0.2), strict=True):
        chosen = _some(random, rows, share)
        rows[chosen] = random.choice(originals, chosen.sum())
    return arrays


def all_equal(random: Generator, shapes: Sequence[Shape]) -> list[Floats]:
    """One row, many times. It is also the first query."""
    queries = random.standard_normal(shapes[0])
    return [queries, np.tile(queries[0], (shapes[1][0], 1))]


def outlier(random: Generator, shapes: Sequence[Shape]) -> list[Floats]:
    """One huge row and one huge coordinate on each side, which would swamp a shared scale."""
    arrays = normal(random, shapes)
    for rows in arrays:
        rows[len(rows) // 2] *= 1e15
        rows[-1, 0] = 1e6
    return arrays


def improving(random: Generator, shapes: Sequence[Shape]) -> list[Floats]:
    """Every row beats the last, by distance, by angle and by dot product."""
    target, away = np.zeros((2, shapes[0][-1]))
    target[0], away[1:] = 1, random.standard_normal(len(away) - 1)
    steps = np.linspace(1, 0.01, shapes[1][0])[:, None]
    return [target + 1e-3 * random.standard_normal(shapes[0]), target * (1 - steps) + away * steps]


def not_finite(random: Generator, shapes: Sequence[Shape]) -> list[Floats]:
    """Rows with a NaN or an infinity, the corpus's first among them, and zero rows."""
    arrays = normal(random, shapes)
    for rows in arrays:
        rows[_some(random, rows, 0.05)] = 0
        for bad in (np.nan, np.inf, -np.inf):
            rows[_some(random, rows, 0.05), random.integers(rows.shape[-1])] = bad
    arrays[0][1, 0] = arrays[1][0, -1] = np.nan
    return arrays


def extreme(random: Generator, shapes: Sequence[Shape]) -> list[Floats]:
    """Rows whose squares overflow or underflow float32, among ordinary ones."""
    return [
        rows * random.choice([1e-25, 1.0, 1e25], (len(rows), 1), p=[0.2, 0.7, 0.1]) for rows in normal(random, shapes)
    ]


def shell(random: Generator, shapes: Sequence[Shape]) -> list[Floats]:
    """Every row is almost equally near to every query, so only the last bits decide."""
    queries, corpus = normal(random, shapes)
    corpus[:, 0] = 0
    corpus /= np.maximum(np.linalg.norm(corpus, axis=1, keepdims=True), 1e-9)
    queries *= 1e-6
    queries[:, 0] = corpus[:, 0] = 1
    return [queries, corpus]


KINDS: dict[str, Callable[[Generator, Sequence[Shape]], list[Floats]]] = {
    draw.__name__: draw
    for draw in (normal, far, clustered, tied, duplicated, all_equal, outlier, improving, not_finite, extreme, shell)
}


def drawn(kind: str, n: int, m: int, d: int, seed: int = 0) -> list[Floats]:
    return KINDS[kind](np.random.default_rng([n, m, d, seed]), [(n, d), (m, d)])
