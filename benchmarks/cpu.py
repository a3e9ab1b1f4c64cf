"""Times each row through NumPy and PyTorch beside its peers, with errors against float64."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from benchmarks import limits, peers, tensors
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
_OURS = ("nearfar on arrays", "nearfar on tensors")
# Past this many pairs times coordinates, the backward pass of a broadcast formula does not fit in memory.
_LARGEST_BROADCAST = 1 << 30


def _calls(work: Work, arrays: list[np.ndarray], alone: bool) -> dict[str, Any]:
    function, keywords = tensors.ours(work)
    leaves = [torch.from_numpy(array).requires_grad_(work.backward) for array in arrays]
    on_tensors = {_OURS[1]: partial(function, **keywords)} | ({} if alone else tensors.on_tensors(work))
    if work.backward:
        upstream = torch.randn(function(*arrays, **keywords).shape)
        if upstream.numel() * work.shapes[0][-1] > _LARGEST_BROADCAST:
            on_tensors.pop("compiled", None)
        return {name: partial(tensors.with_backward, one, upstream, *leaves) for name, one in on_tensors.items()}
    on_arrays = {_OURS[0]: partial(function, **keywords)} | ({} if alone else peers.on_arrays(work))
    calls = {name: partial(one, *arrays) for name, one in on_arrays.items()}
    return calls | {name: partial(one, *leaves) for name, one in on_tensors.items()}


def _row(work: Work, alone: bool, everyone: bool) -> Iterator[list[str]]:
    arrays = work.arrays()
    calls, inputs = _calls(work, arrays, alone), [torch.from_numpy(array) for array in arrays]
    errors = {
        name: tensors.error(work, inputs, torch.as_tensor(peers.finished(work, name, call())))
        for name, call in calls.items()
    }
    if work.operator == "cdist" and "product" in work.target and not work.backward:
        x, y = arrays
        calls["NumPy product"] = partial(np.matmul, x, y.T)
        calls["PyTorch product"] = partial(torch.matmul, torch.from_numpy(x), torch.from_numpy(y).T)
    seconds = race(calls)
    ours = [name for name in _OURS if name in calls]
    rivals = sorted(errors.keys() - set(ours), key=seconds.get)
    product = min((seconds[name] for name in seconds.keys() - errors.keys()), default=None)
    share = f"{limits.least_seconds(*tensors.least_work(work, arrays), work.dtype) / seconds[ours[0]]:.0%}"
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
