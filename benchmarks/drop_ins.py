"""Each drop-in beside the PyTorch original, or beside the plain formula in PyTorch.

python -m benchmarks.drop_ins [words that a row's name must hold]
"""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F

from benchmarks.harness import duration, print_table, race
from nearfar.compat import caffe2, paddle
from nearfar.compat import torch as drop_ins

Shapes = tuple[tuple[int, ...], ...]

# Small, where the cost of a call is all there is; a training batch; and larger than the caches.
MATCHED = ((8, 16), (256, 128), (16384, 768))
SETS = ((8, 16), (256, 128), (2048, 128))
ONE, TWO = [(shape,) for shape in MATCHED], [(shape, shape) for shape in MATCHED]
HALF_WIDTH = [((n, d), (n, d // 2)) for n, d in MATCHED]


@dataclass(frozen=True)
class Pair:
    name: str
    ours: Callable
    theirs: Callable
    sizes: list[Shapes]
    gradient: Callable | None = None  # (x, y, grad) -> the call to time, for an operator that has its own
    plain_gradient: Callable | None = None


def same(name: str, original: Callable, sizes: list[Shapes], **keywords: float) -> Pair:
    label = " ".join([name, *(f"{key}={value}" for key, value in keywords.items() if key != "dim")])
    return Pair(label, partial(getattr(drop_ins, name), **keywords), partial(original, **keywords), sizes)


def plain_cos_sim(x, y, floor=None):
    x_norm, y_norm = x.norm(dim=1, keepdim=True), y.norm(dim=1, keepdim=True)
    if floor:
        x_norm, y_norm = x_norm.clamp_min(floor), y_norm.clamp_min(floor)
    return (x * y).sum(1, keepdim=True) / (x_norm * y_norm), x_norm, y_norm


def plain_cos_sim_grad(x, y, out, x_norm, y_norm, grad):
    across, along = grad / (x_norm * y_norm), grad * out
    return across * y - along / x_norm.square() * x, across * x - along / y_norm.square() * y


def opposed(slope):
    return slope, -slope


def padded(x, y):
    return F.pad(y, (0, x.shape[1] - y.shape[1]), value=0.5)


def row_pair(name: str, theirs: Callable, plain_gradient: Callable, sizes: list[Shapes] = TWO, **keywords) -> Pair:
    ours, gradient = (partial(getattr(caffe2, name + end), **keywords) for end in ("", "_gradient"))
    label = " ".join([f"caffe2.{name}", *keywords])
    return Pair(label, ours, theirs, sizes, partial(partial, gradient), partial(partial, plain_gradient))


PAIRS = [
    same("cosine_similarity", F.cosine_similarity, TWO),
    same("pairwise_distance", F.pairwise_distance, TWO),
    same("cdist", torch.cdist, [(shape, shape) for shape in SETS]),
    same("cdist", torch.cdist, [(shape, shape) for shape in SETS], p=1),
    same("pdist", F.pdist, [(shape,) for shape in SETS]),
    same("norm", torch.norm, ONE),
    same("vector_norm", torch.linalg.vector_norm, ONE, dim=1),
    same("normalize", F.normalize, ONE),
    same("normalize", F.normalize, ONE, p=1),
    row_pair(
        "squared_l2_distance",
        lambda x, y: (x - y).square().sum(1) / 2,
        lambda x, y, grad: opposed(grad[:, None] * (x - y)),
    ),
    row_pair(
        "l1_distance", lambda x, y: (x - y).abs().sum(1), lambda x, y, grad: opposed(grad[:, None] * (x - y).sign())
    ),
    row_pair("dot_product", lambda x, y: (x * y).sum(1), lambda x, y, grad: (grad[:, None] * y, grad[:, None] * x)),
    row_pair(
        "cosine_similarity",
        lambda x, y: plain_cos_sim(x, y, 1e-6)[0][:, 0],
        lambda x, y, grad: plain_cos_sim_grad(x, y, *plain_cos_sim(x, y, 1e-6), grad[:, None]),
    ),
    row_pair(
        "dot_product_with_padding",
        lambda x, y: (x * padded(x, y)).sum(1),
        lambda x, y, grad: (grad[:, None] * padded(x, y), grad[:, None] * x[:, : y.shape[1]]),
        HALF_WIDTH,
        pad_value=0.5,
    ),
    row_pair(
        "dot_product_with_padding",
        lambda x, y: (x * y.repeat(1, 2)).sum(1),
        lambda x, y, grad: (grad[:, None] * y.repeat(1, 2), grad[:, None] * x.unflatten(1, (2, -1)).sum(1)),
        HALF_WIDTH,
        replicate=True,
    ),
    Pair(
        "paddle.cos_sim",
        paddle.cos_sim,
        plain_cos_sim,
        TWO,
        lambda x, y, grad: partial(paddle.cos_sim_grad, x, y, *paddle.cos_sim(x, y), grad),
        lambda x, y, grad: partial(plain_cos_sim_grad, x, y, *plain_cos_sim(x, y), grad),
    ),
]


def first(result):
    return result[0] if isinstance(result, tuple) else result


def both_passes(function: Callable, leaves: list[torch.Tensor], grad: torch.Tensor):
    return torch.autograd.grad(first(function(*leaves)), leaves, grad)


def compared(ours: Callable, theirs: Callable) -> list[str]:
    for found, wanted in zip(*(r if isinstance(r, tuple) else (r,) for r in (ours(), theirs())), strict=True):
        assert (found - wanted).norm() <= 1e-2 * wanted.norm(), "the two sides must compute the same thing"
    # On a busy machine OpenMP's threads can share a core for a whole race, so each side gets its better of two.
    races = [race({"ours": ours, "theirs": theirs}, seconds=0.02) for _ in range(2)]
    our_time, their_time = (min(times[side] for times in races) for side in ("ours", "theirs"))
    return [f"{duration(our_time)} / {duration(their_time)}", f"{their_time / our_time:.2f}x"]


def rows(words: list[str]) -> Iterator[list[str]]:
    torch.manual_seed(0)
    for pair in PAIRS:
        for shapes in pair.sizes:
            name = f"`{pair.name}` {shapes[0][0]} x {shapes[0][1]}"
            if not all(word in name for word in words):
                continue
            inputs = [torch.randn(shape) for shape in shapes]
            leaves = [one.detach().requires_grad_() for one in inputs]
            grad = torch.randn_like(first(pair.theirs(*inputs)))
            row = [name, *compared(partial(pair.ours, *inputs), partial(pair.theirs, *inputs))]
            row += compared(*(partial(both_passes, function, leaves, grad) for function in (pair.ours, pair.theirs)))
            if pair.gradient:
                yield row + compared(pair.gradient(*inputs, grad), pair.plain_gradient(*inputs, grad))
            else:
                yield [*row, "", ""]


if __name__ == "__main__":
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, float32. Times are nearfar / PyTorch.\n")
    columns = ["Work", "Forward", "Gain", "With backward", "Gain", "Gradient function", "Gain"]
    print_table(columns, rows(sys.argv[1:]))
