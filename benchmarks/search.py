"""Neighbour search on the CPU beside its peers, each with its share of wrong rows. Preparation is timed too."""

import argparse
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import faiss
import numpy as np
import torch
from scipy.spatial import cKDTree
from scipy.spatial.distance import cdist
from sklearn.neighbors import NearestNeighbors

import nearfar as nf
from benchmarks import sentences
from benchmarks.harness import duration, peak_bytes, print_table, race
from benchmarks.work import SearchWork, Work

COLUMNS = (
    "Work",
    "NumPy",
    "PyTorch",
    "Ratio",
    "Target",
    "Wrong",
    "Peak MiB",
    "Peers, fastest first, with their wrong rows",
)
_CHECKED_ROWS = 64
# A row is wrong if a neighbour is farther than the true k-th by more than the contract allows both.
_TOLERANCE = 2e-5
# Pairs in one of PyTorch's chunks, and the most that a peer without a tree is given.
_CHUNK_PAIRS, _MOST_PAIRS = 1 << 24, 2e9


class Row(SearchWork):
    def __str__(self) -> str:
        shape = f"{self.n} x {self.m} x {self.d}"
        notes = [note for note in (self.metric, self.data) if note not in ("euclidean", "normal")]
        return " ".join([self.kind, f"{self.batch} x ({shape})" if self.batch > 1 else shape, f"k={self.k}", *notes])

    def arrays(self) -> list[np.ndarray]:
        """Each of shape (batch, rows, d)."""
        if self.data == "sentences":
            return [part[None] for part in np.split(sentences.sentence_embeddings()[: self.n + self.m], [self.n])]
        if self.data == "far to near":
            x, y = replace(self, data="normal").arrays()
            return [x / 100, y[:, np.argsort(-np.linalg.norm(y[0], axis=1))].copy()]
        shapes = (self.batch * self.n, self.d), (self.batch * self.m, self.d)
        return [part.reshape(self.batch, -1, self.d) for part in Work("", "", shapes, data=self.data).arrays()]


_USUAL = Row(1000, 100_000, 128, target="8x")
GROUPS = {
    "targets": [
        _USUAL,
        Row(1000, 50_000, 768, target="6x"),
        Row(1, 200_000, 384),
        Row(1, 200_000, 384, kind="Index.knn", target="5x"),
        Row(100_000, 100_000, 3),
        Row(1_000_000, 1_000_000, 3),
        Row(1024, 512, 256, 1),
        Row(1024, 8192, 32, 1, batch=8),
        Row(450_000, 20, 3, 1),
        Row(1000, 100_000, 128, kind="radius"),
        Row(100_000, 100_000, 3, kind="radius"),
    ],
    "k": [replace(_USUAL, k=k, target="2x") for k in (1, 100, 1000)],
    "uses": [
        Row(100, 500_000, 384, metric="cosine"),
        Row(1000, 19_000, 384, metric="cosine", data="sentences"),
        Row(1000, 19_000, 384, 100, metric="cosine", data="sentences"),
        Row(784, 21_952, 1536, 1),
        Row(1024, 1024, 3, 20, batch=32),
        Row(1024, 1024, 64, 20, batch=32),
        Row(1000, 100_000, 128, metric="cityblock"),
        Row(1000, 1_000_000, 128, target="8x"),
    ],
    "data": [
        replace(_USUAL, data=data, target="8x" if data == "shifted" else "")
        for data in ("shifted", "clusters", "duplicates", "far to near")
    ],
}


def _unit(x: np.ndarray) -> np.ndarray:
    x = x.copy()
    faiss.normalize_L2(x)
    return x


def _torch_knn(row: Row, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    queries, corpus = (torch.from_numpy(_unit(one) if row.metric == "cosine" else one) for one in (x, y))
    found = []
    for chunk in queries.split(max(_CHUNK_PAIRS // row.m, 1)):
        costs = (
            -chunk @ corpus.T if row.metric == "cosine" else torch.cdist(chunk, corpus, 1 + (row.metric == "euclidean"))
        )
        found.append(costs.argmin(1, keepdim=True) if row.k == 1 else costs.topk(row.k, largest=False).indices)
    return torch.cat(found).numpy()


def _faiss_knn(row: Row, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    if row.metric == "cosine":
        return faiss.knn(_unit(x), _unit(y), row.k, faiss.METRIC_INNER_PRODUCT)[1]
    return faiss.knn(x, y, row.k, faiss.METRIC_L2 if row.metric == "euclidean" else faiss.METRIC_L1)[1]


def _flat_index(y: np.ndarray) -> Any:
    index = faiss.IndexFlatL2(y.shape[1])
    index.add(y)
    return index


def _faiss_radius(r: float, x: np.ndarray, y: np.ndarray) -> list[np.ndarray]:
    offsets, _, indices = _flat_index(y).range_search(x, r * r)
    return np.split(indices, offsets[1 : _CHECKED_ROWS + 1].astype(int))


def _peers(row: Row, r: float, corpus: np.ndarray) -> dict[str, Callable[..., Any]]:
    """Functions of one batch item, which return each query's indices."""
    has_tree, has_time = row.d <= 16, row.n * row.m <= _MOST_PAIRS
    if row.kind == "Index.knn":
        index = _flat_index(corpus)
        return {"faiss": lambda x, _: index.search(x, row.k)[1]}
    if row.kind == "radius":
        if has_tree:
            return {"cKDTree": lambda x, y: cKDTree(y).query_ball_point(x, r, workers=-1)}
        return {"faiss": partial(_faiss_radius, r)}
    model = NearestNeighbors(n_neighbors=row.k, metric=row.metric, n_jobs=-1 if has_tree else None)
    peers = {"scikit-learn": lambda x, y: model.fit(y).kneighbors(x, return_distance=False)}
    if has_tree:
        peers["cKDTree"] = lambda x, y: cKDTree(y).query(x, row.k, workers=-1)[1].reshape(row.n, -1)
    return peers | ({"faiss": partial(_faiss_knn, row), "PyTorch": partial(_torch_knn, row)} if has_time else {})


def _ours(row: Row, r: float, x: Any, y: Any) -> Callable[[], Any]:
    if row.kind == "radius":
        return partial(nf.radius, x, y, row.metric, r=r)
    if row.kind == "Index.knn":
        return partial(nf.Index(y, row.metric).knn, x, k=row.k)
    return partial(nf.knn, x, y, row.metric, k=row.k)


def _wrong_share(row: Row, r: float, exact: np.ndarray, found: Any) -> str:
    slack = np.abs(exact) * _TOLERANCE if row.metric != "cosine" else np.full_like(exact, _TOLERANCE)
    wrong = 0
    for distances, allowed, indices in zip(exact, slack, found, strict=False):
        limit = r if row.kind == "radius" else np.partition(distances, row.k - 1)[row.k - 1]
        is_found = np.isin(np.arange(row.m), indices)
        wrong += np.any(np.where(is_found, distances - allowed > limit, distances + allowed < limit))
    return f"{wrong / len(exact):.0%}"


def _each_item(peer: Callable[..., Any], x: np.ndarray, y: np.ndarray) -> list[Any]:
    return [peer(*item) for item in zip(x, y, strict=True)]


def _line(row: Row) -> list[str]:
    x, y = row.arrays()
    exact = cdist(x[0, :_CHECKED_ROWS], y[0], row.metric)
    r = float(np.quantile(exact, row.k / row.m))
    ours = {"arrays": _ours(row, r, x, y), "tensors": _ours(row, r, torch.from_numpy(x), torch.from_numpy(y))}
    peers = {name: partial(_each_item, peer, x, y) for name, peer in _peers(row, r, y[0]).items()}
    wrong = {name: _wrong_share(row, r, exact, call()[0]) for name, call in peers.items()}
    result = ours["arrays"]()
    found = (
        np.split(result.indices, result.offsets[1 : _CHECKED_ROWS + 1]) if row.kind == "radius" else result.indices[0]
    )
    seconds = race(ours | peers)
    rivals = sorted(peers, key=seconds.get)
    return [
        str(row),
        *(duration(seconds[name]) for name in ours),
        " / ".join(f"{seconds[rivals[0]] / seconds[name]:.1f}x" for name in ours),
        row.target,
        _wrong_share(row, r, exact, found),
        f"{peak_bytes(ours['arrays']) / 2**20:.0f}",
        "; ".join(f"{name} {duration(seconds[name])} ({wrong[name]})" for name in rivals),
    ]


def _eager_chamfer(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    distances = torch.cdist(x, y)
    return distances.min(-1).values.square().mean(-1) + distances.min(-2).values.square().mean(-1)


def _gradients(loss: Callable[..., torch.Tensor], *clouds: torch.Tensor) -> Any:
    return torch.autograd.grad(loss(*clouds).sum(), clouds)


def _chamfer_line() -> list[str]:
    clouds = [torch.from_numpy(one).requires_grad_() for one in Row(2048, 2048, 3, batch=32).arrays()]
    calls = {
        name: partial(_gradients, loss, *clouds) for name, loss in (("ours", nf.chamfer), ("eager", _eager_chamfer))
    }
    torch.testing.assert_close(nf.chamfer(*clouds), _eager_chamfer(*clouds), rtol=1e-3, atol=0)
    calls["ours"]()
    ours, eager = race(calls).values()
    name, peak = "chamfer 32 x (2048 x 2048 x 3) with backward", peak_bytes(calls["ours"])
    return [
        name,
        "",
        duration(ours),
        f"{eager / ours:.1f}x",
        "10x",
        "",
        f"{peak / 2**20:.0f}",
        f"PyTorch {duration(eager)}",
    ]


def _lines(groups: list[str], match: str) -> Iterator[list[str]]:
    for group in groups:
        yield from (_line(row) for row in GROUPS[group] if re.search(match, str(row)))
        if group == "targets" and re.search(match, "chamfer"):
            yield _chamfer_line()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.search", description=__doc__)
    parser.add_argument("--group", choices=GROUPS, action="append", help="only these groups of rows")
    parser.add_argument("--match", default="", help="only the rows in whose names this regular expression is found")
    options = parser.parse_args()
    print_table(COLUMNS, _lines(options.group or list(GROUPS), options.match))
