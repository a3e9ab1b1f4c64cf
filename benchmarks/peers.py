"""Each array library's best way to do a row's work on the CPU, as functions of the row's arrays."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import faiss
import numkong
import numpy as np
import simsimd
import torch
from scipy.spatial import distance
from sklearn import metrics

from benchmarks.tensors import COSINES, Function
from benchmarks.work import Work

_NUMKONG = {"euclidean": "euclidean", "sqeuclidean": "sqeuclidean", **dict.fromkeys(COSINES, "angular")}
_FAISS = {
    **dict.fromkeys(("euclidean", "sqeuclidean"), faiss.METRIC_L2),
    "cityblock": faiss.METRIC_L1,
    "chebyshev": faiss.METRIC_Linf,
    "minkowski": faiss.METRIC_Lp,
}
_THREADS = torch.get_num_threads()
_pool = ThreadPoolExecutor(_THREADS)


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
    simsimd_name = "cosine" if work.metric in COSINES else work.metric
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
