"""A row's work in nearfar and in PyTorch, on any device, and its error."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

import nearfar as nf
from benchmarks.work import Work

Function = Callable[..., Any]

COSINES = ("cosine", "cosine_similarity")
_CHECKED_ROWS, _CHECKED_ITEMS = 16, 1 << 22


def formula(work: Work, x: torch.Tensor, y: torch.Tensor | None = None, axis: int = -1) -> torch.Tensor:
    """The metric as plain tensor arithmetic: the float64 reference, and what `torch.compile` is given."""
    if work.metric in COSINES:
        similarity = (x * y).sum(axis) / ((x * x).sum(axis) * (y * y).sum(axis)).sqrt()
        return 1 - similarity if work.metric == "cosine" else similarity
    gap = x if y is None else x - y
    return (gap * gap).sum(axis) if work.metric == "sqeuclidean" else torch.linalg.vector_norm(gap, work.p, axis)


def all_pairs_formula(work: Work, x: torch.Tensor, y: torch.Tensor | None = None) -> torch.Tensor:
    return formula(work, x[..., :, None, :], (x if y is None else y)[..., None, :, :])


def _eager_cdist(work: Work, x: torch.Tensor, y: torch.Tensor | None = None) -> torch.Tensor:
    if x.itemsize == 2 and (x.is_cpu or work.metric not in COSINES):  # no half cdist; slow half products on a CPU
        x, y = x.float(), None if y is None else y.float()
    if work.metric in COSINES:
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
    if work.operator == "cdist" and work.metric in (*COSINES, "euclidean", "sqeuclidean"):
        peers["compiled product"] = torch.compile(eager, dynamic=False)
    return peers


def ours(work: Work) -> tuple[Any, dict[str, Any]]:
    keywords = {"p": work.p} if work.operator == "vector_norm" else {"metric": work.metric}
    if work.operator == "paired" and work.metric == "cosine_similarity":
        return nf.cosine_similarity, work.keywords
    return getattr(nf, work.operator), keywords | work.keywords


def error(work: Work, inputs: list[torch.Tensor], values: torch.Tensor) -> float:
    """The largest among the first rows: absolute for cosines and exact zeros, otherwise relative."""
    x, *others = (one.detach() for one in inputs)
    if work.operator == "cdist":
        y = (others or [x])[0]
        rows = min(_CHECKED_ROWS, _CHECKED_ITEMS // y.numel() + 1)
        exact, values = all_pairs_formula(work, x[..., :rows, :].double(), y.double()), values[..., :rows, :]
    elif work.operator == "pdist":
        exact, values = formula(work, x[:1].double(), x[1:].double()), values[: len(x) - 1]
    else:
        first = slice(_CHECKED_ROWS if x.ndim > 1 else None)
        exact = formula(work, *(one[first].double() for one in (x, *others)), axis=work.keywords.get("axis", -1))
        values = values[first] if values.ndim else values
    scale = 1.0 if work.metric in COSINES else torch.where(exact == 0, 1.0, exact.abs())
    return ((values.detach() - exact).abs() / scale).max().item()


def with_backward(function: Any, upstream: torch.Tensor, *leaves: torch.Tensor) -> torch.Tensor:
    out = function(*leaves)
    torch.autograd.grad(out, leaves, upstream.to(out.dtype))
    return out


def least_work(work: Work, arrays: list[Any]) -> tuple[int, int]:
    """The flops and the bytes moved that the row cannot do without."""
    function, keywords = ours(work)
    cost = nf.schema(function).cost(*arrays, **keywords)
    flops, moved = cost.flops, cost.bytes_read + cost.bytes_written
    if work.operator in ("cdist", "pdist") and work.metric.endswith("euclidean"):
        flops = flops * 2 // 3  # a product needs no subtraction
    if work.backward:  # the inputs and the result's gradient are read, and a gradient written for each input
        flops, moved = 3 * flops, 2 * moved + cost.bytes_read
    return flops, moved
