"""What a user would write without nearfar, in the operations that NumPy, PyTorch and JAX share."""

from functools import partial
from typing import Any

import jax
import numpy as np
import scipy.special
import torch
import torch.nn.functional as F

from benchmarks.sweep.draws import MOST_SLOW_WORK, Draw

SCALE = -0.5  # of a log-sum-exp
_TORCH_ORDERS = {"euclidean": 2, "sqeuclidean": 2, "cityblock": 1, "chebyshev": np.inf}
# Pairs in one chunk of a search.
_CHUNK_PAIRS = 1 << 24


def _norm(xp: Any, x: Any, p: float) -> Any:
    return xp.linalg.vector_norm(x, ord=p, axis=-1)


def _centred(one: Draw, x: Any) -> Any:
    return x - x.mean(-1)[..., None] if one.metric == "correlation" else x


def matched(xp: Any, one: Draw, x: Any, y: Any = None) -> Any:
    if y is None:
        return _norm(xp, x, one.p)
    match one.metric:
        case "dot":
            return (x * y).sum(-1)
        case "cosine" | "correlation":
            x, y = _centred(one, x), _centred(one, y)
            return 1 - (x * y).sum(-1) / (_norm(xp, x, 2) * _norm(xp, y, 2))
        case "sqeuclidean":
            return xp.square(x - y).sum(-1)
        case "canberra":
            return (abs(x - y) / (abs(x) + abs(y))).sum(-1)
        case "braycurtis":
            return abs(x - y).sum(-1) / abs(x + y).sum(-1)
        case "hamming":
            return abs(xp.sign(x - y)).mean(-1)
    return _norm(xp, x - y, _TORCH_ORDERS.get(one.metric, one.p))


def _all_pairs(xp: Any, one: Draw, x: Any, y: Any) -> Any:
    if x.dtype == xp.float16:  # half products are slow on a CPU, and PyTorch's cdist has none
        x, y = (side.float() if xp is torch else side.astype(xp.float32) for side in (x, y))
    if one.metric == "dot":
        return x @ y.mT
    if one.metric in ("cosine", "correlation"):
        x, y = (side / _norm(xp, side, 2)[..., None] for side in map(partial(_centred, one), (x, y)))
        return 1 - x @ y.mT
    if xp is torch and one.metric in (*_TORCH_ORDERS, "minkowski"):
        out = torch.cdist(x, y, _TORCH_ORDERS.get(one.metric, one.p))
        return out.square() if one.metric == "sqeuclidean" else out
    if one.metric in ("euclidean", "sqeuclidean") and one.d > 4:
        squares = xp.maximum((x * x).sum(-1)[..., None] + (y * y).sum(-1)[..., None, :] - 2 * x @ y.mT, 1e-30)
        return squares if one.metric == "sqeuclidean" else xp.sqrt(squares)
    if one.pairs * one.d > MOST_SLOW_WORK and xp is not jax.numpy:
        raise NotImplementedError("the broadcast would not fit in memory")
    return matched(xp, one, x[..., :, None, :], y[..., None, :, :])


def _nearest(xp: Any, one: Draw, x: Any, y: Any) -> Any:
    costs = _all_pairs(xp, one, x, y)
    costs = -costs if one.metric == "dot" else costs
    if xp is torch:
        values = (costs.min(-1, keepdim=True) if one.k == 1 else costs.topk(one.k, largest=False)).values
    elif xp is np:
        values = np.sort(np.take_along_axis(costs, costs.argpartition(one.k - 1)[..., : one.k], -1))
    else:
        values = -jax.lax.top_k(-costs, one.k)[0]
    return -values if one.metric == "dot" else values


def plain(xp: Any, one: Draw, x: Any, y: Any = None) -> Any:
    """The draw's values. Raises `NotImplementedError` where there is no plain way to them."""
    match one.operator:
        case "paired" if xp is torch and one.metric == "cosine":
            return 1 - F.cosine_similarity(x, y, -1)
        case "paired" | "vector_norm":
            return matched(xp, one, x, y)
        case "cdist":
            return _all_pairs(xp, one, x, y)
        case "pdist" if xp is torch and x.ndim == 2 and x.itemsize > 2 and one.metric in ("euclidean", "minkowski"):
            return F.pdist(x, _TORCH_ORDERS.get(one.metric, one.p))
        case "pdist":
            upper = torch.triu_indices(one.n, one.n, 1) if xp is torch else np.triu_indices(one.n, 1)
            return _all_pairs(xp, one, x, x)[..., upper[0], upper[1]]
        case "knn":
            step = max(_CHUNK_PAIRS * one.n // one.pairs, 1)
            chunks = [_nearest(xp, one, x[..., top : top + step, :], y) for top in range(0, one.n, step)]
            return xp.concatenate(chunks, axis=-2) if len(chunks) > 1 else chunks[0]
        case "chamfer":
            distances = _all_pairs(xp, one, x, y)
            return xp.amin(distances, -1).mean(-1) + xp.amin(distances, -2).mean(-1)
        case "logsumexp":
            logsumexp = {torch: torch.logsumexp, np: scipy.special.logsumexp}.get(xp, jax.nn.logsumexp)
            return logsumexp(SCALE * _all_pairs(xp, one, x, y), -1)
    raise NotImplementedError(one.operator)


def within(one: Draw, r: float, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """`radius` in PyTorch, unsorted."""
    found = []
    for chunk in x.split(max(_CHUNK_PAIRS // one.m, 1)):
        values = _all_pairs(torch, one, chunk, y)
        found.append((values >= r if one.metric == "dot" else values <= r).nonzero())
    return torch.cat(found)
