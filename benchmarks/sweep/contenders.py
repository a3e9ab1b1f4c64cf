"""Our call for a draw, and each peer's, ready to be timed."""

from collections.abc import Callable
from functools import partial
from typing import Any

import faiss
import jax
import numpy as np
import torch
from scipy.spatial import cKDTree, distance
from sklearn.neighbors import NearestNeighbors

import nearfar as nf
from benchmarks import peers
from benchmarks.drop_ins import first
from benchmarks.harness import Call
from benchmarks.sweep import formulas
from benchmarks.sweep.draws import MOST_SLOW_WORK, Draw
from benchmarks.work import Work

OURS = "nearfar"
# The framework's own way, for each interface. For arrays that is the faster of two.
OWN = {"NumPy": ("NumPy", "SciPy"), "PyTorch": ("PyTorch",), "drop-in": ("PyTorch",), "JAX": ("JAX",)}
_TREE_ORDERS = {"euclidean": 2, "cityblock": 1, "chebyshev": np.inf}


def _keywords(one: Draw) -> dict[str, Any]:
    return {"metric": one.metric} | ({"p": one.p} if one.metric == "minkowski" else {})


def _ours(one: Draw, r: float) -> Callable[..., Any]:
    if one.drop_in:
        return one.drop_in.ours
    own = {"knn": {"k": one.k}, "radius": {"r": r}, "logsumexp": {"scale": formulas.SCALE}}.get(one.operator, {})
    keywords = {"p": one.p, "axis": -1} if one.operator == "vector_norm" else _keywords(one) | own
    return partial(getattr(nf, one.operator), **keywords)


def _on_tensors(function: Callable[..., Any], tensors: list[torch.Tensor], backward: bool) -> Call:
    leaves = [one.detach().requires_grad_(backward) for one in tensors]
    call = partial(function, *leaves)
    if backward:
        upstream = torch.randn_like(first(call()))

        def call() -> Any:
            out = first(function(*leaves))
            torch.autograd.grad(out, leaves, upstream)
            return out

    return (lambda: (first(call()), torch.cuda.synchronize())) if leaves[0].is_cuda else call


def _on_jax_arrays(function: Callable[..., Any], arrays: list[np.ndarray], backward: bool) -> Call:
    def both_passes(upstream: Any, *inputs: Any) -> Any:
        out, pull_back = jax.vjp(lambda *sides: first(function(*sides)), *inputs)
        return out, pull_back(upstream)

    inputs, jitted = [jax.numpy.array(one) for one in arrays], jax.jit(both_passes if backward else function)
    if backward:
        out = first(jax.eval_shape(function, *inputs))
        inputs.insert(0, jax.numpy.ones(out.shape, out.dtype))
    return lambda: jax.block_until_ready(jitted(*inputs))


def _faiss(one: Draw, r: float, x: np.ndarray, y: np.ndarray) -> Any:
    x, y = (np.array(side, np.float32, order="C", copy=one.metric == "cosine" or None) for side in (x, y))
    for side in (x, y) if one.metric == "cosine" else ():
        faiss.normalize_L2(side)
    kind = faiss.METRIC_INNER_PRODUCT if one.metric in ("cosine", "dot") else faiss.METRIC_L2
    if one.operator == "knn":
        return faiss.knn(x, y, one.k, kind)
    index = faiss.IndexFlat(one.d, kind)
    index.add(y)
    return index.range_search(x, {"cosine": 1 - r, "euclidean": r * r}.get(one.metric, r))


def _searchers(one: Draw, r: float) -> dict[str, Callable[..., Any]]:
    found, is_knn, p = {}, one.operator == "knn", _TREE_ORDERS.get(one.metric)
    if one.metric in ("euclidean", "sqeuclidean", "cosine", "dot") and one.dtype != "float64":
        found["faiss"] = partial(_faiss, one, r)
    if p and one.d <= 16:
        name, limit = ("query", one.k) if is_knn else ("query_ball_point", r)
        found["cKDTree"] = lambda x, y: getattr(cKDTree(y), name)(x, limit, p=p, workers=-1 if one.n > 500 else 1)
    if p and is_knn:
        model = NearestNeighbors(n_neighbors=one.k, metric=one.metric, algorithm="brute")
        found["scikit-learn"] = lambda x, y: model.fit(y).kneighbors(x)
    return found


def _libraries(one: Draw, r: float) -> dict[str, Callable[..., Any]]:
    """Those that take one batch item at a time."""
    if one.operator in ("knn", "radius"):
        return _searchers(one, r)
    found, is_short = {}, one.pairs * one.d <= 8 * MOST_SLOW_WORK
    if one.operator in ("cdist", "paired") and one.metric in ("euclidean", "sqeuclidean", "cosine", "cityblock"):
        work = Work(one.operator, one.metric, tuple(shape[-2:] for shape in one.shapes), dtype=one.dtype)
        found = peers.on_arrays(work) if one.operator == "cdist" or one.metric != "cityblock" else {}
        found = {name: function for name, function in found.items() if is_short or name not in ("SciPy", "SimSIMD")}
    if one.operator in ("cdist", "pdist") and one.metric != "dot" and is_short:
        found["SciPy"] = partial(getattr(distance, one.operator), **_keywords(one))
    return found


def _each_item(name: str, function: Callable[..., Any], arrays: list[np.ndarray]) -> Any:
    if name.startswith(("NumKong", "SimSIMD")):  # they take only contiguous rows
        arrays = [np.ascontiguousarray(one) for one in arrays]
    return function(*arrays) if arrays[0].ndim == 2 else [function(*item) for item in zip(*arrays, strict=True)]


def contenders(one: Draw, device: str, compiles: bool) -> dict[str, Call]:
    tensors, r = one.tensors(device), 0.0
    eager = one.drop_in.theirs if one.drop_in else partial(formulas.plain, torch, one)
    if one.operator == "radius":  # about k matches for each query
        r = nf.knn(tensors[0][:32], tensors[1], k=one.k, **_keywords(one)).values[:, -1].median().item()
        eager = partial(formulas.within, one, r)
    ours, calls = _ours(one, r), {}
    if one.interface in ("PyTorch", "drop-in"):
        calls[OURS] = _on_tensors(ours, tensors, one.backward)
    arrays = [tensor.cpu().numpy() for tensor in tensors]
    if one.interface == "NumPy":
        calls[OURS] = partial(ours, *arrays)
    elif one.interface == "JAX":
        calls[OURS] = _on_jax_arrays(ours, arrays, one.backward)
    calls["PyTorch"] = _on_tensors(eager, tensors, one.backward)
    if compiles:
        torch.compiler.reset()
        calls["compiled"] = _on_tensors(torch.compile(eager, dynamic=False), tensors, one.backward)
    if one.interface == "JAX":
        calls["JAX"] = _on_jax_arrays(partial(formulas.plain, jax.numpy, one), arrays, one.backward)
    if device == "cpu" and not one.backward and not one.drop_in:
        calls["NumPy"] = partial(formulas.plain, np, one, *arrays)
        calls |= {name: partial(_each_item, name, function, arrays) for name, function in _libraries(one, r).items()}
    return calls
