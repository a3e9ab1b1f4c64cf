"""A random call, and its data."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from benchmarks.drop_ins import PAIRS, Pair
from benchmarks.work import Work

MATCHED = ("paired", "vector_norm")
_OPERATORS = {
    "paired": 3,
    "vector_norm": 2,
    "cdist": 5,
    "pdist": 1,
    "knn": 3,
    "radius": 1,
    "chamfer": 1,
    "logsumexp": 1,
}
_INTERFACES = {"NumPy": 3, "PyTorch": 3, "JAX": 2, "drop-in": 2}
_METRICS = {"euclidean": 6, "sqeuclidean": 2, "cosine": 4, "dot": 1, "cityblock": 2, "chebyshev": 1, "minkowski": 2}
_RARER_METRICS = ("correlation", "canberra", "braycurtis", "hamming")
_ORDERS = {2: 6, 1: 2, math.inf: 1, 0.5: 1, 1.7: 1, 3: 1}
_TYPES = {"float32": 6, "float64": 3, "float16": 1}
_LAYOUTS = {"contiguous": 6, "transposed": 2, "sliced": 1}
_DATA = {"normal": 5, "shifted": 2, "clusters": 1, "duplicates": 1}
# Data that defeats a guard has a limit of its own, so it is timed but left out of the totals.
ADVERSE_DATA = ("clusters", "duplicates")
# The most items in an input or a result, and the most coordinates of pairs that a fast peer is given.
_MOST_ITEMS, _MOST_WORK = 1 << 25, 1 << 31
# What a peer that broadcasts, or that takes powers, can do in about a second.
MOST_SLOW_WORK = 1 << 26
_FAST_METRICS = ("euclidean", "sqeuclidean", "cosine", "dot")


@dataclass(frozen=True)
class Draw:
    interface: str
    operator: str
    metric: str
    p: float
    dtype: str
    layout: str
    data: str
    backward: bool
    batch: tuple[int, ...]
    n: int
    m: int
    d: int
    k: int
    drop_in: Pair | None

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        x = (*self.batch, self.n, self.d)
        if self.drop_in and "padding" in self.drop_in.name:
            return (self.n, 2 * self.d), x
        if self.operator in ("vector_norm", "pdist"):
            return (x,)
        return x, x if self.operator == "paired" else (*self.batch, self.m, self.d)

    @property
    def pairs(self) -> int:
        return math.prod(self.batch) * self.n * (1 if self.operator in MATCHED else self.m)

    @property
    def is_affordable(self) -> bool:
        kept = self.pairs // self.m * self.k if self.operator in ("knn", "radius") else self.pairs
        most_work = _MOST_WORK if self.metric in _FAST_METRICS else MOST_SLOW_WORK
        return max(kept, *map(math.prod, self.shapes)) <= _MOST_ITEMS and self.pairs * max(self.d, 16) <= most_work

    def __str__(self) -> str:
        what = self.drop_in.name if self.drop_in else f"{self.operator} {self.metric}"
        notes = [f"p={self.p}"] * (self.metric == "minkowski" and not self.drop_in)
        notes += [f"k={self.k}"] * (self.operator in ("knn", "radius"))
        notes += [
            note for note in (self.dtype, self.layout, self.data) if note not in ("float32", "contiguous", "normal")
        ]
        shapes = ", ".join("x".join(map(str, shape)) for shape in self.shapes)
        return " ".join([self.interface, what, shapes, *notes, *["with backward"] * self.backward])

    def tensors(self, device: str) -> list[torch.Tensor]:
        flat = tuple((math.prod(shape[:-1]), shape[-1]) for shape in self.shapes)
        data = self.data if flat[0][1] == flat[-1][1] else "normal"
        arrays = Work("", "", flat, data=data, dtype=self.dtype).arrays()
        dense = [
            torch.from_numpy(one).to(device).reshape(shape) for one, shape in zip(arrays, self.shapes, strict=True)
        ]
        if self.layout == "transposed":
            return [one.mT.contiguous().mT for one in dense]
        return [torch.cat([one, one], -1)[..., : one.shape[-1]] for one in dense] if self.layout == "sliced" else dense


def _operator_of(drop_in: Pair) -> str:
    name = drop_in.name.split()[0]
    return name if name in ("cdist", "pdist") else "paired" if len(drop_in.sizes[0]) == 2 else "vector_norm"


def draw(seed: int, number: int, interfaces: tuple[str, ...] = tuple(_INTERFACES)) -> Draw:
    random = np.random.default_rng([seed, number])

    def pick(weights: dict) -> str:
        return list(weights)[random.choice(len(weights), p=np.array([*weights.values()]) / sum(weights.values()))]

    def size(most: float) -> int:
        return int(np.exp(random.uniform(0, np.log(most + 1))))

    interface = pick({name: _INTERFACES[name] for name in interfaces})
    drop_in = PAIRS[random.integers(len(PAIRS))] if interface == "drop-in" else None
    operator = _operator_of(drop_in) if drop_in else pick(_OPERATORS)
    metric, p = pick(_METRICS | dict.fromkeys(_RARER_METRICS, 0.5)), pick(_ORDERS)
    if drop_in or operator == "vector_norm":
        metric = "minkowski" if not drop_in or "p=1" in drop_in.name else "euclidean"
    elif operator == "chamfer" and metric == "dot":
        metric = "sqeuclidean"
    if operator == "radius" and interface == "JAX":  # it has no form under jit
        interface = "NumPy"
    # PyTorch's own cdist and pdist take no half type on a CPU.
    dtype = pick(_TYPES | ({"float16": 0} if drop_in and operator not in MATCHED else {}))
    backward = interface != "NumPy" and operator != "radius" and random.random() < 0.4
    fixed = interface, operator, metric, p, dtype, pick(_LAYOUTS), pick(_DATA), backward
    is_batched = not drop_in and operator != "radius" and random.random() < 0.25
    while True:
        most_rows = 4e6 if operator in MATCHED else 2e5
        n, m, d = size(most_rows), size(most_rows), size(4096)
        n, m = (n + 1, n + 1) if operator == "pdist" else (n, m)
        one = Draw(*fixed, (size(4096),) * is_batched, n, m, d, min(size(100), m), drop_in)
        if one.is_affordable:
            return one
