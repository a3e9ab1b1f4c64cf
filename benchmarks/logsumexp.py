"""`nearfar.logsumexp` beside PyTorch, SciPy and, where it is installed, PyKeOps: `python -m benchmarks.logsumexp`."""

import argparse
import importlib.util
import re
from dataclasses import dataclass
from functools import partial

import torch
from scipy import special
from scipy.spatial import distance

import nearfar as nf
from benchmarks.harness import duration, peak_bytes, print_table, race
from benchmarks.tensors import with_backward

_CHECKED_ROWS = 64
# Beyond this d, peers that take differences coordinate by coordinate are far behind those with a matrix product.
_SHORT_ROWS = 16


@dataclass(frozen=True)
class Row:
    metric: str
    n: int
    m: int
    d: int
    scale: float
    target: str = ""
    backward: bool = True
    dtype: str = "float32"
    numpy: bool = False

    def __str__(self):
        notes = [self.dtype] * (self.dtype != "float32") + ["NumPy"] * self.numpy + ["with backward"] * self.backward
        return " ".join([self.metric, f"{self.n}x{self.m}x{self.d}", *notes])

    def tensors(self):
        """Normal points if rows are short, and otherwise embeddings of unit length."""
        torch.manual_seed(0)
        sides = torch.randn(self.n, self.d), torch.randn(self.m, self.d)
        sides = sides if self.d <= _SHORT_ROWS else map(torch.nn.functional.normalize, sides)
        return [side.to(getattr(torch, self.dtype)).requires_grad_(self.backward) for side in sides]


ROWS = [
    Row("sqeuclidean", 8192, 8192, 3, -10, "3x"),
    Row("sqeuclidean", 8192, 8192, 3, -10, backward=False),
    Row("sqeuclidean", 8192, 8192, 512, -10, "1.5x"),
    Row("dot", 8192, 8192, 512, 20, "1.5x"),
    Row("dot", 375, 90_000, 512, 20, dtype="bfloat16"),
    Row("dot", 256, 256, 128, 20),
    Row("sqeuclidean", 32, 32, 3, -10),
    Row("sqeuclidean", 32, 32, 3, -10, backward=False),
    Row("dot", 4, 200_000, 128, 20),
    Row("sqeuclidean", 500_000, 8, 3, -10),
    Row("sqeuclidean", 4096, 4096, 3, -10, backward=False, dtype="float64", numpy=True),
    Row("sqeuclidean", 2048, 2048, 64, -10, backward=False, dtype="float64", numpy=True),
    Row("sqeuclidean", 32, 32, 3, -10, backward=False, dtype="float64", numpy=True),
]


def by_product(row, x, y):
    if x.itemsize == 2:  # without instructions for them, half products are far slower
        x, y = x.float(), y.float()
    if row.metric == "dot":
        return (row.scale * x @ y.T).logsumexp(1)
    x_square, y_square = (row.scale * side.square().sum(1) for side in (x, y))
    return torch.addmm(y_square, x, y.T, alpha=-2 * row.scale).logsumexp(1) + x_square


def by_coordinates(row, x, y):
    terms = x[:, None] * y if row.metric == "dot" else (x[:, None] - y).square()
    return (row.scale * terms.sum(2)).logsumexp(1)


def by_keops(row, x, y):
    from pykeops.torch import LazyTensor

    x, y = LazyTensor(x[:, None]), LazyTensor(y[None])
    return (row.scale * (x | y if row.metric == "dot" else x.sqdist(y))).logsumexp(1)[:, 0]


def by_scipy(row, x, y):
    return special.logsumexp(row.scale * distance.cdist(x, y, row.metric), 1)


def peers(row):
    if row.numpy:
        return {"SciPy": partial(by_scipy, row)}
    torch.compiler.reset()
    found = {"PyTorch": partial(by_product, row)}
    found["compiled product"] = torch.compile(found["PyTorch"], dynamic=False)
    if row.d <= _SHORT_ROWS:
        found["compiled"] = torch.compile(partial(by_coordinates, row), dynamic=False)
        if importlib.util.find_spec("pykeops"):
            found["PyKeOps"] = partial(by_keops, row)
    return found


def measure(row, alone):
    tensors = row.tensors()
    x, y = (tensor.detach().double() for tensor in tensors)
    exact = by_product(row, x[:_CHECKED_ROWS], y).numpy()
    inputs = [tensor.numpy() for tensor in tensors] if row.numpy else tensors
    functions = {"nearfar": partial(nf.logsumexp, metric=row.metric, scale=row.scale)} | ({} if alone else peers(row))
    if row.backward:
        functions = {name: partial(with_backward, one, torch.ones(row.n)) for name, one in functions.items()}
    calls = {name: partial(function, *inputs) for name, function in functions.items()}
    errors = {name: abs(call()[:_CHECKED_ROWS].tolist() - exact).max() for name, call in calls.items()}
    seconds = race(calls)
    ours = seconds.pop("nearfar")
    best = min(seconds, key=seconds.get, default="nearfar")
    others = ", ".join(f"{name} {duration(time)}" for name, time in sorted(seconds.items(), key=lambda one: one[1]))
    memory = " / ".join(f"{peak_bytes(calls[name]) / 2**20:.0f}" for name in ("nearfar", best))
    ratio = f"{seconds.get(best, ours) / ours:.1f}x"
    return row, duration(ours), others, ratio, row.target, f"{errors['nearfar']:.0e} / {errors[best]:.0e}", memory


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--match", default="", help="only the rows in whose names this regular expression is found")
    parser.add_argument("--alone", action="store_true", help="leave the peers out")
    options = parser.parse_args()
    print_table(
        ["Work", "nearfar", "Peers", "Speed-up", "Target", "Error: ours / fastest peer's", "Peak MiB: likewise"],
        (measure(row, options.alone) for row in ROWS if re.search(options.match, str(row))),
    )
