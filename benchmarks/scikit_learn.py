"""`fit_transform` of each transformer beside scikit-learn's own, with the faster of its two uses of the cores.

python -m benchmarks.scikit_learn
"""

from functools import partial

import numpy as np
from sklearn import neighbors

from benchmarks.harness import duration, print_table, race
from nearfar.compat import sklearn as transformers

NEIGHBOURS = 15
# Rows, features, type and metric. scikit-learn takes a tree up to 15 features, and compares all pairs beyond.
DATA = (
    (200, 8, "float64", "euclidean"),
    (50_000, 3, "float64", "euclidean"),
    (10_000, 10, "float64", "euclidean"),
    (10_000, 50, "float64", "euclidean"),
    (10_000, 50, "float32", "euclidean"),
    (4_000, 50, "float64", "manhattan"),
    (4_000, 384, "float32", "cosine"),
)


def row(n, d, dtype, metric):
    rows = np.random.default_rng(0).standard_normal((n, d)).astype(dtype)
    farthest = transformers.KNeighborsTransformer(metric=metric).fit(rows).kneighbors(rows[:200], NEIGHBOURS)[0][:, -1]
    cells = [f"{n:,} x {d}, {dtype}, {metric}"]
    for name, params in (
        ("KNeighborsTransformer", {"n_neighbors": NEIGHBOURS}),
        ("RadiusNeighborsTransformer", {"radius": float(np.median(farthest))}),
    ):
        ours, theirs = (partial(getattr(module, name), metric=metric, **params) for module in (transformers, neighbors))
        made = {"ours": ours(), "default": theirs(), "every core": theirs(n_jobs=-1)}
        times = race({key: partial(one.fit_transform, rows) for key, one in made.items()})
        best = min(times["default"], times["every core"])
        cells += [duration(times["ours"]), f"{best / times['ours']:.1f}x"]
    return cells


if __name__ == "__main__":
    print_table(["Data", "k nearest", "Speed-up", "Radius", "Speed-up"], (row(*data) for data in DATA))
