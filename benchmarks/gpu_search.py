"""Times neighbour search on a CUDA device beside its peers: `python -m benchmarks.gpu_search`.

Preparation is timed too. FlashLib and PyKeOps take part where they are installed.
"""

import argparse
import importlib.util
import multiprocessing
import os
import re
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F

import nearfar as nf
from benchmarks.gpu import inputs_of, print_card, seconds, with_extra_bytes
from benchmarks.harness import Call, duration, print_table
from benchmarks.sentences import sentence_embeddings
from benchmarks.tensors import with_backward
from benchmarks.work import SearchWork, Work

COLUMNS = ("Work", "nearfar", "Ratio", "Target", "Wrong", "Extra MiB", "Peers, fastest first, with their wrong rows")
_CHECKED_ROWS = 128
# Pairs in one of PyTorch's chunks, and the most that a peer is given.
_CHUNK_PAIRS, _MOST_PAIRS = 1 << 30, 2e10
_BANDWIDTH = "85% of bandwidth"

_TOLERANCE = 2e-5


class Row(SearchWork):
    def __str__(self) -> str:
        shape = " x ".join(f"{size:,}" for size in (*[self.batch] * (self.batch > 1), self.n, self.m, self.d))
        return f"{self.kind} {self.metric} {shape} k={self.k} {self.data}".removesuffix(" normal")


_USUAL = Row(10_240, 2**20, 128)
_SMALLER = Row(4096, 2**18, 128, target="")
GROUPS = {
    "targets": [
        _USUAL,
        Row(10_240, 2**20, 768, target="8x"),
        Row(8192, 65_536, 256, 16),
        Row(5000, 100_000, 384, 100, target="4x"),
        Row(1, 2**20, 768, target=_BANDWIDTH),
        Row(100_000, 100_000, 3, 16, target="4x"),
    ],
    "k": [replace(_SMALLER, k=k) for k in (1, 10, 100, 1000)],
    "uses": [
        Row(1, 2**20, 768, kind="Index.knn", target=""),
        Row(100, 500_000, 384, metric="cosine", target=""),
        Row(1024, 512, 256, 1),
        Row(1024, 8192, 32, 1, batch=8),
        Row(450_000, 20, 3, 1),
        Row(784, 21_952, 1536, 1, target=""),
        Row(1024, 1024, 3, 20, batch=32, target=""),
        Row(1024, 1024, 64, 20, batch=32, target=""),
        Row(1000, 100_000, 128, metric="cityblock", target=""),
        Row(1_000_000, 1_000_000, 3, target=""),
        Row(10_240, 10 * 2**20, 128, target=""),
        Row(4096, 2**18, 128, kind="radius"),
        Row(100, 500_000, 384, 100, metric="cosine", kind="radius"),
        Row(100_000, 100_000, 3, 16, kind="radius"),
        Row(10_000, 50_000_000, 3, target=""),
    ],
    "data": [replace(_SMALLER, data=data) for data in ("shifted", "clusters", "duplicates")],
    "sentences": [Row(1000, 19_000, 384, k, "", metric="cosine", data="sentences") for k in (10, 100)],
}


def _inputs(row: Row) -> list[torch.Tensor]:
    """Each of shape (batch, rows, d)."""
    if row.data == "sentences":
        return list(torch.from_numpy(sentence_embeddings()).cuda()[None].split([row.n, row.m], 1))
    work = Work("knn", row.metric, ((row.batch * row.n, row.d), (row.batch * row.m, row.d)), data=row.data)
    return [one.view(row.batch, -1, row.d) for one in inputs_of(work)]


def _costs(row: Row, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """Of unit rows, for a cosine."""
    return 1 - x @ y.mT if row.metric == "cosine" else torch.cdist(x, y, 1 if row.metric == "cityblock" else 2)


def _eager(row: Row, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    costs = (_costs(row, chunk, y) for chunk in x.split(max(_CHUNK_PAIRS // (row.batch * row.m), 1), 1))
    return torch.cat(
        [one.argmin(2, True) if row.k == 1 else one.topk(row.k, largest=False).indices for one in costs], 1
    )


def _eager_radius(r: float, row: Row, x: torch.Tensor, y: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Of one batch item. Its rows are in the order of the indices, which spares it a sort."""
    found = []
    for chunk in x[0].split(max(_CHUNK_PAIRS // row.m, 1)):
        costs = _costs(row, chunk, y[0])
        queries, indices = (costs <= r).nonzero(as_tuple=True)
        found.append((costs[queries, indices], indices, queries.bincount(minlength=len(chunk))))
    values, indices, counts = map(torch.cat, zip(*found, strict=True))
    return values, indices, F.pad(counts.cumsum(0), (1, 0))


def _flashlib(row: Row, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    from flashlib import flash_knn

    return flash_knn(x, y, row.k)[1]


def _pykeops(row: Row, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    from pykeops.torch import LazyTensor

    # Without batch axes it takes its faster scheme.
    x, y = (x[0], y[0]) if row.batch == 1 else (x, y)
    costs = LazyTensor(x.unsqueeze(-2)).sqdist(LazyTensor(y.unsqueeze(-3)))
    return costs.argKmin(row.k, dim=x.ndim - 1).view(row.batch, row.n, row.k)


def _for_metric(peer, row: Row, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return peer(row, *((F.normalize(x, dim=2), F.normalize(y, dim=2)) if row.metric == "cosine" else (x, y)))


def _peers(row: Row, r: float, x: torch.Tensor, y: torch.Tensor) -> dict[str, Call]:
    if row.batch * row.n * row.m > _MOST_PAIRS:
        return {}
    if row.kind == "radius":
        return {"PyTorch": partial(_for_metric, partial(_eager_radius, r), row, x, y)}
    peers = {"PyTorch": _eager}
    # Both keep their k best in registers, and PyKeOps a whole row too.
    if row.metric != "cityblock" and row.k <= 32 and importlib.util.find_spec("flashlib"):
        peers["FlashLib"] = _flashlib
    if row.d <= 16 and importlib.util.find_spec("pykeops"):
        peers["PyKeOps"] = _pykeops
    return {name: partial(_for_metric, peer, row, x, y) for name, peer in peers.items()}


def _exact(row: Row, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """In float64, where a product of centred rows is accurate enough."""
    x, y = x[:1, : min(_CHECKED_ROWS, 2 * _CHUNK_PAIRS // row.m)].double(), y[:1].double()
    return _for_metric(_costs, row, *((x, y) if row.metric == "cosine" else (x - y[:, :1], y - y[:, :1])))[0]


def _wrong_share(row: Row, limits: torch.Tensor, exact: torch.Tensor, found) -> str:
    """A row is wrong if it holds one beyond its limit or lacks one within it, by more than the contract allows."""
    is_found = torch.zeros_like(exact, dtype=torch.bool)
    for flags, indices in zip(is_found, found, strict=False):
        flags[indices.long()] = True
    slack = _TOLERANCE * (1 if row.metric == "cosine" else limits)
    return f"{torch.where(is_found, exact > limits + slack, exact < limits - slack).any(1).float().mean():.1%}"


def _ours(row: Row, r: float, x: torch.Tensor, y: torch.Tensor) -> Call:
    search = (
        nf.Index(y, row.metric).knn
        if row.kind == "Index.knn"
        else partial(getattr(nf, row.kind), corpus=y, metric=row.metric)
    )
    return partial(search, x, **({"r": r} if row.kind == "radius" else {"k": row.k}))


def _found(row: Row, result) -> torch.Tensor | tuple[torch.Tensor, ...]:
    """The first item's indices for each query. A peer's k nearest are bare indices."""
    if row.kind == "radius":
        return result[1].tensor_split(result[2][1:-1].cpu())
    return (result if isinstance(result, torch.Tensor) else result.indices)[0]


def _line(row: Row, bytes_per_second: float) -> list[str]:
    x, y = _inputs(row)
    exact = _exact(row, x, y)
    limits = exact.topk(row.k, largest=False).values[:, -1:]
    r = limits.median().item()
    if row.kind == "radius":
        limits.fill_(r)
    ours, peers = _ours(row, r, x, y), _peers(row, r, x, y)
    result, extra = with_extra_bytes(ours)
    wrong = {name: _wrong_share(row, limits, exact, _found(row, call())) for name, call in peers.items()}
    time, times = seconds(ours), {name: seconds(call) for name, call in peers.items()}
    return [
        str(row),
        duration(time),
        f"{min(times.values()) / time:.1f}x" if times else "",
        row.target + (f" (is {y.nbytes / time / bytes_per_second:.0%})" if row.target == _BANDWIDTH else ""),
        _wrong_share(row, limits, exact, _found(row, result)),
        f"{extra / 2**20:.0f}",
        "; ".join(f"{name} {duration(times[name])} ({wrong[name]})" for name in sorted(times, key=times.get)),
    ]


def _eager_chamfer(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    distances = torch.cdist(x, y)
    return sum(distances.min(axis).values.square().mean(1) for axis in (1, 2))


def _chamfer_calls() -> list[Call]:
    clouds = [one.requires_grad_() for one in _inputs(Row(2048, 2048, 3, batch=32))]
    return [partial(with_backward, loss, clouds[0].new_ones(32), *clouds) for loss in (nf.chamfer, _eager_chamfer)]


def _chamfer_line() -> list[str]:
    ours, eager = map(seconds, _chamfer_calls())
    name = "chamfer 32 x (2048 x 2048 x 3) with backward"
    return [name, duration(ours), f"{eager / ours:.1f}x", "10x", "", "", f"PyTorch {duration(eager)}"]


def _warm_up(row: Row | None) -> None:
    """Fills the compilers' disk caches."""
    if row is None:
        _chamfer_calls()[0]()
    else:
        x, y = _inputs(replace(row, data="normal"))
        _ours(row, 1.0, x, y)()
        _peers(row, 1.0, x, y).get("FlashLib", int)()
        del x, y
    torch.cuda.empty_cache()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_search", description=__doc__)
    parser.add_argument("--group", choices=GROUPS, action="append", help="only these groups of rows")
    parser.add_argument("--match", default="", help="only the rows in whose names this regular expression is found")
    options = parser.parse_args()
    groups = options.group or [name for name in GROUPS if name != "sentences"]  # those need a model
    rows = [row for name in groups for row in GROUPS[name] if re.search(options.match, str(row))]
    has_chamfer = "uses" in groups and re.search(options.match, "chamfer")

    with multiprocessing.get_context("fork").Pool(min(os.cpu_count(), 16)) as pool:
        pool.map(_warm_up, [*rows, *([None] if has_chamfer else [])], chunksize=1)
    bytes_per_second = print_card()

    def lines():
        yield from (_line(row, bytes_per_second) for row in rows)
        if has_chamfer:
            yield _chamfer_line()

    print_table(COLUMNS, lines())


if __name__ == "__main__":
    main()
