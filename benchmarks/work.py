"""The rows of the CPU benchmark, and their data."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from sklearn.datasets import load_digits


@dataclass(frozen=True)
class Work:
    operator: str  # paired, vector_norm, cdist or pdist
    metric: str
    shapes: tuple[tuple[int, ...], ...]
    target: str = "2x"
    backward: bool = False
    dtype: str = "float32"
    data: str = "normal"
    keywords: dict[str, Any] = field(default_factory=dict)  # p and axis

    @property
    def p(self) -> float | None:
        return self.keywords.get("p", {"euclidean": 2, "cityblock": 1, "chebyshev": np.inf}.get(self.metric))

    def __str__(self) -> str:
        shapes = ", ".join("x".join(map(str, shape)) for shape in self.shapes)
        notes = [f"{name}={value}" for name, value in self.keywords.items()]
        notes += [note for note in (self.dtype, self.data) if note not in ("float32", "normal")]
        return " ".join([self.operator, self.metric, shapes, *notes, *["with backward"] * self.backward])

    def arrays(self) -> list[np.ndarray]:
        random = np.random.default_rng(0)
        arrays = [random.standard_normal(shape, np.float32) for shape in self.shapes]
        centres = 100 * random.standard_normal((10, self.shapes[0][-1]), np.float32)
        for array in arrays:
            if self.data == "shifted":
                array += 1000
            elif self.data == "clusters":
                array += centres[random.integers(10, size=len(array))]
            elif self.data == "duplicates":
                array[random.random(len(array)) < 0.2] = arrays[0][0]
            elif self.data == "digits":
                array[:] = random.permutation(load_digits().data)
        return [array.astype(self.dtype) for array in arrays]


@dataclass(frozen=True)
class SearchWork:
    """A row of either search benchmark."""

    n: int
    m: int
    d: int
    k: int = 10
    target: str = "2x"
    batch: int = 1
    metric: str = "euclidean"
    data: str = "normal"
    kind: str = "knn"  # or "Index.knn", or "radius", whose r gives about k matches a query


def _paired(metric: str, *shape: int, **details: Any) -> Work:
    return Work("paired", metric, (shape, shape), **details)


def _cdist(metric: str, n: int, m: int, d: int, batch: tuple[int, ...] = (), **details: Any) -> Work:
    return Work("cdist", metric, ((*batch, n, d), (*batch, m, d)), **details)


_COSINE = "cosine_similarity"
_AT_PEAK = "2x, or 1.25x a product's time"

GROUPS = {
    "targets": [
        _paired(_COSINE, 4096, 768, target="1.7x"),
        _paired(_COSINE, 65536, 768, target="90% of limit"),
        _paired(_COSINE, 1_000_000, 3),
        _paired(_COSINE, 65536, 768, backward=True),
        _paired(_COSINE, 1, 768, target="3 µs; eager"),
        _cdist("euclidean", 2048, 2048, 3),
        _cdist("euclidean", 2048, 2048, 128, target=_AT_PEAK),
        _cdist("euclidean", 2048, 2048, 768, target=_AT_PEAK),
        _cdist("euclidean", 2048, 2048, 128, backward=True, target=_AT_PEAK),
        _cdist("cityblock", 2048, 2048, 128),
        _cdist("cityblock", 2048, 2048, 128, backward=True, target="2x; 8x eager"),
        _cdist("minkowski", 2048, 2048, 128, keywords={"p": 1.5}, target="2x; 10x eager"),
        _cdist("minkowski", 2048, 2048, 128, keywords={"p": 1.7}, target="2x; 10x eager"),
    ],
    "uses": [
        Work("cdist", _COSINE, ((256, 128),), backward=True),
        Work("cdist", "euclidean", ((256, 128),), backward=True),
        Work("cdist", "euclidean", ((256, 128),), backward=True, dtype="float16"),
        Work("paired", _COSINE, ((128, 1, 768), (1, 128, 768))),
        _paired(_COSINE, 32, 256, 56, 56, keywords={"axis": 1}),
        Work("vector_norm", "euclidean", ((32, 256, 56, 56),), keywords={"axis": 1}),
        Work("vector_norm", "euclidean", ((50_000_000,),)),
        _cdist("sqeuclidean", 1024, 512, 256),
        _cdist("sqeuclidean", 450_000, 20, 3),
        _cdist("cityblock", 100, 20, 4, batch=(64,)),
        _cdist("cityblock", 1000, 14505, 50, backward=True),
        _paired("cityblock", 1000, 50),
        _cdist("euclidean", 1, 100_000, 1536),
        _cdist("sqeuclidean", 2048, 2048, 3, batch=(8,), backward=True),
        _cdist("chebyshev", 1000, 1000, 64),
        _cdist("sqeuclidean", 2000, 2000, 18, dtype="float64"),
        Work("pdist", "euclidean", ((5000, 100),), dtype="float64"),
    ],
    "data": [
        *(
            _cdist(metric, 2048, 2048, 128, data=data, target=_AT_PEAK)
            for metric in ("euclidean", "cosine")
            for data in ("normal", "shifted", "clusters", "duplicates")
        ),
        _cdist("euclidean", 1797, 1797, 64, data="digits", target=_AT_PEAK),
        _cdist("cosine", 1797, 1797, 64, data="digits", target=_AT_PEAK),
    ],
}
