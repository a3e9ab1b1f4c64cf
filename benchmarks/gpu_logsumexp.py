"""Times `logsumexp` on a CUDA device beside PyTorch and PyKeOps: `python -m benchmarks.gpu_logsumexp`."""

import argparse
import re
from functools import partial

import torch

import nearfar as nf
from benchmarks.gpu import print_card, seconds, with_extra_bytes
from benchmarks.harness import duration, print_table
from benchmarks.logsumexp import Row, by_product, peers
from benchmarks.tensors import with_backward

COLUMNS = ("Work", "nearfar", "Ratio", "Target", "Error", "Extra MiB", "Peers, fastest first, with their errors")
_CHECKED_ROWS = 64
# Beyond this many pairs, a peer that holds them all would not fit the card.
_MOST_HELD_PAIRS = 2**31

ROWS = [
    Row("sqeuclidean", 100_000, 100_000, 3, -10, "2x", backward=False),
    Row("sqeuclidean", 100_000, 100_000, 3, -10),
    Row("dot", 375, 90_000, 512, 20, dtype="bfloat16"),
    Row("dot", 8192, 8192, 512, 20),
    Row("dot", 32_768, 32_768, 512, 100),
    Row("sqeuclidean", 20_000, 20_000, 16, -10),
    Row("sqeuclidean", 500_000, 8, 3, -10),
    Row("dot", 256, 256, 128, 20),
]


def _as_stored(row: Row, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """Half rows go to the tensor cores as they are, and the logits are rounded to their type."""
    return (row.scale * (x @ y.T).float()).logsumexp(1)


def _peers(row: Row) -> dict:
    found = peers(row)
    if row.dtype == "bfloat16":
        found["PyTorch in bfloat16"] = partial(_as_stored, row)
    if row.n * row.m > _MOST_HELD_PAIRS:
        is_fused = {"PyKeOps": True, "compiled": not row.backward}
        found = {name: peer for name, peer in found.items() if is_fused.get(name)}
    return found


def _line(row: Row) -> list[str]:
    x, y = (one.detach().cuda().requires_grad_(row.backward) for one in row.tensors())
    exact = by_product(row, x.detach()[:_CHECKED_ROWS].double(), y.detach().double())
    functions = {"nearfar": partial(nf.logsumexp, metric=row.metric, scale=row.scale)} | _peers(row)
    if row.backward:
        upstream = torch.ones(row.n, device=x.device)
        functions = {name: partial(with_backward, one, upstream) for name, one in functions.items()}
    calls = {name: partial(one, x, y) for name, one in functions.items()}
    errors = {name: f"{(call().detach()[:_CHECKED_ROWS] - exact).abs().max():.0e}" for name, call in calls.items()}
    times = {name: seconds(call) for name, call in calls.items()}
    ours = times.pop("nearfar")
    extra = with_extra_bytes(calls["nearfar"])[1] - row.backward * (x.nbytes + y.nbytes)
    return [
        str(row),
        duration(ours),
        f"{min(times.values()) / ours:.1f}x" if times else "",
        row.target,
        errors["nearfar"],
        f"{extra / 2**20:.0f}",
        "; ".join(f"{name} {duration(times[name])} ({errors[name]})" for name in sorted(times, key=times.get)),
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_logsumexp", description=__doc__)
    parser.add_argument("--match", default="", help="only the rows in whose names this regular expression is found")
    options = parser.parse_args()
    print_card()
    print_table(COLUMNS, (_line(row) for row in ROWS if re.search(options.match, str(row))))
