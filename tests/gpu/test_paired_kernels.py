"""Every paired kernel and layout against the float64 reference, on sizes that are not whole tiles."""

import math

import numpy as np
import pytest

from nearfar.testing import OPERATORS
from nearfar.testing.metrics import METRICS, NORM_ORDERS
from nearfar.testing.records import sample

PAIRED, NORM = OPERATORS["paired"], OPERATORS["vector_norm"]


def awkward_rows(d, largest=1e25):
    """Ordinary rows, and among them equal, zero, tied, huge and tiny ones."""
    x, y = sample((7, d), (7, d)).arrays()
    y[1] = x[1]
    x[2] = 0
    x[3], y[3] = np.sign(x[3]), np.sign(y[3])
    for array in (x, y):
        array[4] *= largest
        array[5] /= largest
    return x, y


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", METRICS)
def test_every_metric(gpu, name, dtype):
    largest = (1e25 if dtype == "float32" else 1e200) ** (0.5 if name in ("dot", "sqeuclidean") else 1)
    gpu.check(PAIRED, *awkward_rows(37, largest), dtype=dtype, **METRICS[name].keywords)


def test_unit_vectors(gpu):
    gpu.check(OPERATORS["compat.torch.normalize"], awkward_rows(37)[0])


@pytest.mark.parametrize("p", [p for p in NORM_ORDERS if p < 0])
def test_negative_orders(gpu, p):
    gpu.check(NORM, awkward_rows(37)[0], p=p, axis=1)


@pytest.mark.parametrize(
    ("x_shape", "y_shape", "axis"),
    [
        ((3, 5), (3, 5), 1),
        ((301, 3), (301, 3), 1),
        ((45, 131), (45, 131), 1),
        ((36, 264), (36, 264), 1),
        ((3, 21, 44), (3, 21, 44), 1),
        ((3, 5, 7, 9), (3, 5, 7, 9), (0, 2)),
        ((150, 37), (1, 37), 1),
        ((3, 1, 37), (3, 5, 37), 2),
        ((2, 3), (3,), 1),
        ((0, 9), (1, 9), 1),
        ((9, 0), (9, 0), 1),
    ],
    ids=str,
)
def test_every_layout(gpu, x_shape, y_shape, axis):
    gpu.check(PAIRED, *sample(x_shape, y_shape).arrays(), metric="cosine", axis=axis)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_types(gpu, dtype):
    gpu.check(PAIRED, *sample((45, 136), (1, 136)).arrays(), dtype=dtype)


@pytest.mark.parametrize("name", ["euclidean", "cityblock", "chebyshev", "cosine"])
def test_long_rows_in_segments(gpu, launched, name):
    x, y = (array[3:] for array in awkward_rows(15_001))
    gpu.check(PAIRED, x, y, **METRICS[name].keywords)
    assert {"reduce_segments", "merge_segments"} <= launched


@pytest.mark.parametrize("p", [2, -2, -math.inf])
def test_long_columns_in_segments(gpu, launched, p):
    gpu.check(NORM, awkward_rows(2001)[0].T.copy(), p=p, axis=0)
    assert "reduce_segments" in launched


def test_a_long_sum_carries_its_roundings(gpu, monkeypatch):
    monkeypatch.setattr("nearfar.engines.gpu.paired.MOST_STEPS_ALONE", math.inf)
    monkeypatch.setattr("nearfar.engines.gpu.paired.SHORT_ROW", math.inf)
    # Added one by one in float32, every term after the first would be lost.
    x = np.array([[2.0**24] + [0.99] * 400])
    assert gpu.call(NORM, gpu.array(x), p=1, axis=1).item() == pytest.approx(x.sum(), rel=1e-5)


def test_a_gradient_follows_the_memory_order_of_its_input(gpu):
    x, y = (array.transpose(0, 3, 1, 2) for array in sample((2, 5, 7, 19), (1, 5, 7, 19)).arrays())
    gpu.check(PAIRED, x, y, axis=1)
    inputs = gpu.array(x), gpu.array(y)
    assert gpu.differentiate(PAIRED, inputs, {"axis": 1})[1][0].stride() == inputs[0].stride()


@pytest.mark.parametrize("shape", [(3, 70), (70, 300), (2, 15_001)], ids=str)
def test_equal_rows_in_different_layouts_are_at_cosine_distance_zero(gpu, shape):
    (x,) = sample(shape).arrays()
    assert not gpu.call(PAIRED, gpu.array(x), gpu.array(np.asfortranarray(x)), metric="cosine").any()
