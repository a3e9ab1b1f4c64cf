"""The contract holds however the work is cut up."""

import numpy as np
import pytest
import torch
from torch import func

import nearfar as nf
from nearfar.engines.portable import numpy_arrays, torch_arrays, triangles
from nearfar.testing import OPERATORS, available_backends

BACKENDS = [backend for backend in available_backends() if backend.engine == "portable"]
CALLS = {
    "paired": ("paired", [(2, 3, 11), (3, 11)], {}),
    "paired on inner axes": ("paired", [(3, 2, 5), (3, 2, 5)], {"axis": (0, 2)}),
    "two sets": ("cdist", [(2, 3, 2), (2, 5, 2)], {}),
    "long rows": ("cdist", [(2, 19), (3, 19)], {}),
    "one set": ("cdist", [(7, 2)], {}),
    "condensed": ("pdist", [(2, 7, 2)], {}),
}


def use_tiny_tiles(monkeypatch):
    for arrays in (numpy_arrays, torch_arrays):
        monkeypatch.setattr(arrays, "tile_size", lambda like: 8)


@pytest.mark.parametrize("backend", BACKENDS, ids=str)
@pytest.mark.parametrize("metric", ["euclidean", "chebyshev", "cosine"])
@pytest.mark.parametrize("call", CALLS)
def test_values_and_gradients(backend, metric, call, monkeypatch):
    use_tiny_tiles(monkeypatch)
    name, shapes, keywords = CALLS[call]
    random = np.random.default_rng(0)
    backend.check(
        OPERATORS[name], *(random.integers(-2, 3, shape) * 1e25 for shape in shapes), metric=metric, **keywords
    )


@pytest.mark.parametrize("call", CALLS)
def test_tangents_and_second_derivatives(call, monkeypatch):
    name, shapes, keywords = CALLS[call]
    random = np.random.default_rng(0)
    inputs, tangents = (tuple(torch.from_numpy(random.normal(size=shape)) for shape in shapes) for _ in range(2))

    def loss(*inputs):
        return OPERATORS[name].result(*inputs, **keywords).sin().sum()

    with nf.engine("portable"):
        whole = func.jvp(func.grad_and_value(loss), inputs, tangents)
        use_tiny_tiles(monkeypatch)
        torch.testing.assert_close(func.jvp(func.grad_and_value(loss), inputs, tangents), whole)


def test_smallest_gap_across_tiles(monkeypatch):
    use_tiny_tiles(monkeypatch)
    with nf.engine("portable"):
        assert nf.vector_norm(np.abs(np.arange(-13.0, 20.0)) + 2, -np.inf) == 2


@pytest.mark.parametrize("n", [2, 3, 1000, 46_342, 3_000_001])
def test_condensed_order_for_many_rows(n):
    rows, columns = np.divmod(triangles.places_above_diagonal(numpy_arrays, None, 2, n), n)
    np.testing.assert_array_equal(rows, np.repeat([0, 1], [n - 1, n - 2]))
    np.testing.assert_array_equal(columns, np.concatenate([np.arange(1, n), np.arange(2, n)]))
