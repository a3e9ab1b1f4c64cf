"""Times each row through NumPy and PyTorch beside its peers, with errors against float64."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

import nearfar as nf
from benchmarks import limits, peers
from benchmarks.harness import duration, peak_bytes, print_table, race
from benchmarks.work import Work

COLUMNS = (
    "Work",
    "NumPy",
    "PyTorch",
    "Fastest peer",
    "Ratio",
    "To eager",
    "Target",
    "Of limit",
    "Error",
    "Peer's error",
    "Peak MiB",
)
_CHECKED_ROWS = 16
_OURS = ("nearfar on arrays", "nearfar on tensors")
# Past this many pairs times coordinates, the backward pass of a broadcast formula does not fit in memory.
_LARGEST_BROADCAST = 1 << 30


def _ours(work: Work) -> tuple[Any, dict[str, Any]]:
    keywords = {"p": work.p} if work.operator == "vector_norm" else {"metric": work.metric}
    if work.operator == "paired" and work.metric == "cosine_similarity":
        return nf.cosine_similarity, work.keywords
    return getattr(nf, work.operator), keywords | work.keywords


def _error(work: Work, arrays: list[np.ndarray], values: np.ndarray) -> float:
    """The largest among the first rows: absolute for cosines and exact zeros, otherwise relative."""
    x, *others = (torch.from_numpy(array) for array in arrays)
    if work.operator == "cdist":
        exact = peers.all_pairs_formula(
            work,
            x[..., :_CHECKED_ROWS, :].double()[..., : 2**22 // arrays[-1].size + 1, :],
            (others or [x])[0].double(),
        )
        values = values[..., : exact.shape[-2], :]
    elif work.operator == "pdist":
        exact, values = peers.formula(work, x[:1].double(), x[1:].double()), values[: len(x) - 1]
    else:
        rows = slice(_CHECKED_ROWS if x.ndim > 1 else None)
        exact = peers.formula(work, *(one[rows].double() for one in (x, *others)), axis=work.keywords.get("axis", -1))
        values = values[rows] if values.ndim else values
    expected = exact.numpy()
    scale = 1.0 if "cosine" in work.metric else np.where(expected == 0, 1.0, expected)
    return float(np.max(np.abs(values - expected) / scale))


def _with_backward(function: Any, upstream: torch.Tensor, *leaves: torch.Tensor) -> torch.Tensor:
    out = function(*leaves)
    torch.autograd.grad(out, leaves, upstream.to(out.dtype))
    return out


def _calls(work: Work, arrays: list[np.ndarray], alone: bool) -> dict[str, Any]:
    function, keywords = _ours(work)
    tensors = [torch.from_numpy(array).requires_grad_(work.backward) for array in arrays]
    on_tensors = {_OURS[1]: partial(function, **keywords)} | ({} if alone else peers.on_tensors(work))
    if work.backward:
        upstream = torch.randn(function(*arrays, **keywords).shape)
        if upstream.numel() * work.shapes[0][-1] > _LARGEST_BROADCAST:
            on_tensors.pop("compiled", None)
        return {name: partial(_with_backward, one, upstream, *tensors) for name, one in on_tensors.items()}
    on_arrays = {_OURS[0]: partial(function, **keywords)} | ({} if alone else peers.on_arrays(work))
    calls = {name: partial(one, *arrays) for name, one in on_arrays.items()}
    return calls | {name: partial(one, *tensors) for name, one in on_tensors.items()}


def _least_seconds(work: Work, arrays: list[np.ndarray]) -> float:
    function, keywords = _ours(work)
    cost = nf.schema(function).cost(*arrays, **keywords)
    flops, moved = cost.flops, cost.bytes_read + cost.bytes_written
    if work.operator in ("cdist", "pdist") and work.metric.endswith("euclidean"):
        flops = flops * 2 // 3  # a product needs no subtraction
    if work.backward:  # the inputs and the result's gradient are read, and a gradient written for each input
        flops, moved = 3 * flops, 2 * moved + cost.bytes_read
    return limits.least_seconds(flops, moved, work.dtype)


def _row(work: Work, alone: bool, everyone: bool) -> Iterator[list[str]]:
    arrays = work.arrays()
    calls = _calls(work, arrays, alone)
    errors = {name: _error(work, arrays, peers.finished(work, name, call())) for name, call in calls.items()}
    if work.operator == "cdist" and "product" in work.target and not work.backward:
        x, y = arrays
        calls["NumPy product"] = partial(np.matmul, x, y.T)
        calls["PyTorch product"] = partial(torch.matmul, torch.from_numpy(x), torch.from_numpy(y).T)
    seconds = race(calls)
    ours = [name for name in _OURS if name in calls]
    rivals = sorted(errors.keys() - set(ours), key=seconds.get)
    product = min((seconds[name] for name in seconds.keys() - errors.keys()), default=None)
    share = f"{_least_seconds(work, arrays) / seconds[ours[0]]:.0%}"
    yield [
        str(work),
        *(duration(seconds[name]) if name in ours else "" for name in _OURS),
        f"{duration(seconds[rivals[0]])} {rivals[0]}" if rivals else "",
        " / ".join(f"{seconds[rivals[0]] / seconds[name]:.2f}x" for name in ours) if rivals else "",
        f"{seconds['PyTorch'] / seconds[_OURS[1]]:.1f}x" if rivals else "",
        work.target,
        f"{share}; {seconds[ours[0]] / product:.2f}x a product" if product else share,
        f"{max(errors[name] for name in ours):.0e}",
        f"{errors[rivals[0]]:.0e}" if rivals else "",
        " / ".join(f"{peak_bytes(calls[name]) / 2**20:.0f}" for name in (ours[-1], *rivals[:1])),
    ]
    for name in rivals[1:] if everyone else ():
        yield ["", "", "", f"{duration(seconds[name])} {name}", *[""] * 5, f"{errors[name]:.0e}", ""]


def report(works: list[Work], alone: bool, everyone: bool) -> None:
    print(
        f"{torch.get_num_threads()} threads; memory is read at {limits.bytes_per_second() / 1e9:.1f} GB/s, "
        f"and float32 arithmetic peaks at {limits.flops_per_second() / 1e9:.0f} GFLOP/s.\n"
    )
    print_table(COLUMNS, (line for work in works for line in _row(work, alone, everyone)))
