"""Metrics whose coordinates are two items, in every kernel that loads a row or stores a slope."""

import numpy as np
import pytest

from nearfar.testing import FITTED_METRICS, OPERATORS
from nearfar.testing.records import sample

PAIRED, CDIST, PDIST = (OPERATORS[name] for name in ("paired", "cdist", "pdist"))


def check(gpu, operator, name, *arrays, dtype="float32"):
    row = FITTED_METRICS[name]
    gpu.check(operator, *map(row.domain, arrays), dtype=dtype, **row.keywords_for(arrays[0].shape[-1]))


@pytest.mark.parametrize("name", FITTED_METRICS)
def test_every_metric(gpu, name):
    x, y = sample((4, 7), (4, 7)).arrays()
    y[1] = x[1] * (1 + 1e-6 * y[1])
    x[2] *= 1e15
    check(gpu, PAIRED, name, x, y)


@pytest.mark.parametrize(
    ("operator", "name", "dtype", "shapes"),
    [
        (PAIRED, "seuclidean", "float32", ((41, 2), (41, 2))),
        (PAIRED, "jensenshannon", "float64", ((37, 21), (1, 21))),
        (PAIRED, "weighted_braycurtis", "float32", ((1, 7201), (1, 7201))),
        (CDIST, "mahalanobis", "float32", ((3, 5), (4, 5))),
        (CDIST, "weighted_hamming", "float32", ((13, 2), (11, 2))),
        (CDIST, "jensenshannon", "float32", ((17, 5), (19, 5))),
        (CDIST, "weighted_cityblock", "float64", ((2, 37), (11, 37))),
        (PDIST, "weighted_braycurtis", "float32", ((18, 6),)),
    ],
    ids=lambda value: getattr(value, "name", str(value)),
)
def test_every_layout(gpu, operator, name, dtype, shapes):
    check(gpu, operator, name, *sample(*shapes).arrays(), dtype=dtype)


def test_a_subnormal_share_has_a_logarithm(gpu):
    check(gpu, PAIRED, "jensenshannon", np.array([[1.0, 2.0**-130, 0.5]]), np.array([[0.5, 1.0, 0.0]]))
