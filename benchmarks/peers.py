"""Each library's best way to do a row's work on the CPU, as functions of the row's arrays."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import faiss
import numkong
import numpy as np
import simsimd
import torch
import torch.nn.functional as F
from scipy.spatial import distance
from sklearn import metrics

from benchmarks.work import Work

Function = Callable[..., Any]

_COSINES = ("cosine", "cosine_similarity")
_NUMKONG = {"euclidean": "euclidean", "sqeuclidean": "sqeuclidean", **dict.fromkeys(_COSINES, "angular")}
_FAISS = {
    **dict.fromkeys(("euclidean", "sqeuclidean"), faiss.METRIC_L2),
    "cityblock": faiss.METRIC_L1,
    "chebyshev": faiss.METRIC_Linf,
    "minkowski": faiss.METRIC_Lp,
}
_THREADS = torch.get_num_threads()
_pool = ThreadPoolExecutor(_THREADS)


def formula(work: Work, x: torch.Tensor, y: torch.Tensor | None = None, axis: int = -1) -> torch.Tensor:
    """The metric as plain tensor arithmetic: the float64 reference, and what `torch.compile` is given."""
    if work.metric in _COSINES:
        similarity = (x * y).sum(axis) / ((x * x).sum(axis) * (y * y).sum(axis)).sqrt()
        return 1 - similarity if work.metric == "cosine" else similarity
    gap = x if y is None else x - y
    return (gap * gap).sum(axis) if work.metric == "sqeuclidean" else torch.linalg.vector_norm(gap, work.p, axis)


def all_pairs_formula(work: Work, x: torch.Tensor, y: torch.Tensor | None = None) -> torch.Tensor:
    return formula(work, x[..., :, None, :], (x if y is None else y)[..., None, :, :])


def _eager_cdist(work: Work, x: torch.Tensor, y: torch.Tensor | None = None) -> torch.Tensor:
    x = x.float() if x.dtype == torch.float16 else x  # PyTorch has no half cdist on the CPU
    if work.metric in _COSINES:
        units = F.normalize(x, dim=-1)
        similarity = units @ (units if y is None else F.normalize(y, dim=-1)).mT
        return 1 - similarity if work.metric == "cosine" else similarity
    out = torch.cdist(x, x if y is None else y, work.p or 2)
    return out.square() if work.metric == "sqeuclidean" else out


def on_tensors(work: Work) -> dict[str, Function]:
    axis = work.keywords.get("axis", -1)
    if work.operator == "pdist":
        return {"PyTorch": partial(F.pdist, p=work.p)}
    if work.operator == "cdist":
        eager, plain = partial(_eager_cdist, work), partial(all_pairs_formula, work)
    else:
        plain = partial(formula, work, axis=axis)
        eager = partial(F.cosine_similarity, dim=axis) if work.metric == "cosine_similarity" else plain
    torch.compiler.reset()
    peers = {"PyTorch": eager, "compiled": torch.compile(plain, dynamic=False)}
    if work.operator == "cdist" and work.metric in (*_COSINES, "euclidean", "sqeuclidean"):
        peers["compiled product"] = torch.compile(eager, dynamic=False)
    return peers


def _in_parts(function: Function, *arrays: np.ndarray) -> np.ndarray:
    """A library with no threads of its own, on all of ours."""
    parts = (np.array_split(array, _THREADS) for array in arrays)
    return np.concatenate([np.asarray(part) for part in _pool.map(function, *parts)])


def _numkong_packed(name: str, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    packed = numkong.dots_pack(y)
    return _in_parts(lambda part: getattr(numkong, f"{name}s_packed")(part, packed), x)


def _faiss(work: Work, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return faiss.pairwise_distances(x, y, _FAISS[work.metric], work.keywords.get("p", 0))


def on_arrays(work: Work) -> dict[str, Function]:
    """A peer is not charged for a last step that it leaves out: see `finished`."""
    shapes, params = work.shapes, {"p": work.p} if work.metric == "minkowski" else {}
    simsimd_name = "cosine" if work.metric in _COSINES else work.metric
    peers: dict[str, Function] = {}
    if work.operator == "vector_norm":
        peers["NumPy"] = partial(np.linalg.norm, ord=work.p, axis=work.keywords.get("axis"))
    elif work.operator == "pdist":
        peers["SciPy"] = partial(distance.pdist, metric=work.metric, **params)
    elif work.backward or len(shapes[0]) != 2:
        pass
    elif work.operator == "paired" and work.metric in _NUMKONG:
        for name, function in (
            ("NumKong", getattr(numkong, _NUMKONG[work.metric])),
            ("SimSIMD", getattr(simsimd, simsimd_name)),
        ):
            peers[name] = function
            if shapes[0][0] >= 1000:
                peers[f"{name} in threads"] = partial(_in_parts, function)
    elif work.operator == "paired":
        peers["scikit-learn"] = partial(metrics.pairwise.paired_distances, metric=work.metric)
    else:
        peers["SciPy"] = partial(distance.cdist, metric=work.metric, **params)
        if work.metric in ("euclidean", "cityblock", "cosine"):  # the rest it hands to SciPy
            peers["scikit-learn"] = partial(metrics.pairwise_distances, metric=work.metric)
        if work.metric in _FAISS and work.dtype == "float32":
            peers["faiss"] = partial(_faiss, work)
        if work.metric in _NUMKONG:
            peers["SimSIMD"] = partial(simsimd.cdist, metric=simsimd_name, threads=_THREADS, out_dtype=work.dtype)
        if work.metric in ("euclidean", "cosine"):
            peers["NumKong"] = partial(_numkong_packed, _NUMKONG[work.metric])
    return peers


def finished(work: Work, peer: str, result: Any) -> np.ndarray:
    """A peer's result as the row's metric."""
    values = np.asarray(result.detach() if torch.is_tensor(result) else result, np.float64)
    if peer == "faiss" and work.metric in ("euclidean", "minkowski"):
        return np.maximum(values, 0) ** (1 / work.p)
    return 1 - values if peer.startswith(("NumKong", "SimSIMD")) and work.metric == "cosine_similarity" else values
