"""The README's chart of speed and error: python -m benchmarks.chart. It needs matplotlib."""

from functools import partial
from pathlib import Path

import faiss
import numpy as np
import torch
from matplotlib import pyplot
from scipy.spatial import distance
from sklearn.metrics import pairwise_distances
from sklearn.neighbors import NearestNeighbors

import nearfar as nf
from benchmarks.harness import duration, race

PICTURE = Path(__file__).parents[1] / "docs" / "speed_and_error.png"
# Measurements seldom centre on 0. At 100 from it, float32 still holds five digits of each gap.
OFFSET, K, CHECKED_ROWS = 100, 10, 64
_FAISS = {"euclidean": faiss.METRIC_L2, "cityblock": faiss.METRIC_L1}


def _faiss_pairs(x, y, metric):
    out = faiss.pairwise_distances(x, y, _FAISS[metric])
    return np.sqrt(np.maximum(out, 0, out=out), out=out) if metric == "euclidean" else out


def _torch_pairs(x, y, metric):
    return torch.cdist(torch.from_numpy(x), torch.from_numpy(y), 2 if metric == "euclidean" else 1)


def _torch_nearest(x, y, metric):
    return torch.cat([_torch_pairs(part, y, metric).topk(K, largest=False).values for part in np.array_split(x, 8)])


ALL_PAIRS = {
    "nearfar": nf.cdist,
    "faiss": _faiss_pairs,
    "PyTorch": _torch_pairs,
    "scikit-learn": pairwise_distances,
    "SciPy": distance.cdist,
}
NEAREST = {
    "nearfar": lambda x, y, metric: nf.knn(x, y, metric, k=K).values,
    "faiss": lambda x, y, metric: np.sqrt(faiss.knn(x, y, K, _FAISS[metric])[0]),
    "PyTorch": _torch_nearest,
    "scikit-learn": lambda x, y, metric: NearestNeighbors(n_neighbors=K, metric=metric).fit(y).kneighbors(x)[0],
}
PANELS = (
    ("Euclidean, all pairs", ALL_PAIRS, "euclidean", 2048, 2048),
    ("Cityblock, all pairs", ALL_PAIRS, "cityblock", 2048, 2048),
    (f"{K} nearest neighbours", NEAREST, "euclidean", 1000, 100_000),
)


def _measured(libraries, metric, n, m):
    """Each library's seconds and largest relative error."""
    random = np.random.default_rng(0)
    x, y = (random.standard_normal((count, 128), np.float32) + np.float32(OFFSET) for count in (n, m))
    exact = distance.cdist(x[:CHECKED_ROWS].astype(np.longdouble), y.astype(np.longdouble), metric)
    exact = np.sort(exact)[:, :K] if libraries is NEAREST else exact
    calls = {name: partial(function, x, y, metric=metric) for name, function in libraries.items()}
    errors = {name: np.abs(np.asarray(call())[:CHECKED_ROWS] / exact - 1).max() for name, call in calls.items()}
    return {name: (seconds, float(errors[name])) for name, seconds in race(calls).items()}


def _draw(axes, results):
    names = sorted(results, key=results.get, reverse=True)
    colours = ["#d9480f" if name == "nearfar" else "#868e96" for name in names]
    for side, (one, label) in enumerate(zip(axes, (duration, "{:.0e}".format), strict=True)):
        values = [results[name][side] for name in names]
        one.bar_label(one.barh(names, np.maximum(values, 1e-17), color=colours), [*map(label, values)], padding=3)
        one.set(xticks=[], xmargin=0.3)
        one.spines[["top", "right", "bottom"]].set_visible(False)
    axes[1].set(xscale="log", xlim=(1e-17, 1e3), xticks=[])


if __name__ == "__main__":
    figure, grid = pyplot.subplots(2, len(PANELS), figsize=(11, 3.8), layout="constrained")
    for axes, (title, *work) in zip(grid.T, PANELS, strict=True):
        results = _measured(*work)
        print(title, results)
        _draw(axes, results)
        axes[0].set_title(f"{title}\n{work[2]:,} x {work[3]:,} x 128", fontsize=11)
    grid[0, 0].set_ylabel("Time")
    grid[1, 0].set_ylabel("Largest error\n(log scale)")
    figure.savefig(PICTURE, dpi=90)
