"""Searches on a backend, held to the contract on any data."""

from typing import Any

import numpy as np

import nearfar
from nearfar.engines.choice import engine
from nearfar.engines.screens import without_screens
from nearfar.testing.backends import Backend, to_float64, type_of
from nearfar.testing.dtypes import FLOATS, Floats, rounded, working_type
from nearfar.testing.neighbours import Truth, rows_of
from nearfar.testing.search import expected_neighbours


def to_numpy(array: Any) -> Floats:
    return np.asarray(array.detach().cpu() if hasattr(array, "detach") else array)


def assert_same_bits(found: Any, expected: Any) -> None:
    """Of two tuples of arrays. Any NaN counts as any other."""
    for first, second in zip(map(to_numpy, found), map(to_numpy, expected), strict=True):
        np.testing.assert_array_equal(first, second, strict=True)
        assert (np.signbit(first) == np.signbit(second))[first == 0].all(), "zeros differ in sign"


def search(backend: Backend, *inputs: Any, **keywords: Any) -> Any:
    """`knn` if `k` is given, otherwise `radius`."""
    with engine(backend.engine):
        return (nearfar.knn if "k" in keywords else nearfar.radius)(*inputs, **keywords)


def check_screens(backend: Backend, *inputs: Any, **keywords: Any) -> Any:
    """Assert that neither the screens nor an `Index` change a bit. Returns the results."""
    found = search(backend, *inputs, **keywords)
    if backend.engine != "portable":
        with without_screens():
            assert_same_bits(found, search(backend, *inputs, **keywords))
    if len(inputs) == 2 and not any(name.endswith("lengths") for name in keywords):
        limit = {name: keywords.pop(name) for name in ("k", "r") if name in keywords}
        with engine(backend.engine):
            index = nearfar.Index(inputs[1], **keywords)
            assert_same_bits((index.knn if "k" in limit else index.radius)(inputs[0], **limit), found)
    return found


def check_search(
    backend: Backend, *arrays: Any, dtype: str = "float32", gradients: bool = False, **keywords: Any
) -> Any:
    """Assert all that the contract says of `search` on this data. Returns the results as NumPy arrays."""
    exact: Any = [rounded(array, dtype) if dtype in FLOATS else np.asarray(array, np.float64) for array in arrays]
    inputs, working = [backend.array(array, dtype) for array in exact], working_type((dtype,), backend.widest)
    found = check_screens(backend, *inputs, **keywords)
    assert [type_of(one) for one in found] == [working, "int64", "int64"][: len(found)]
    values, indices, *offsets = map(to_numpy, found)
    truth = Truth(*exact, **{name: value for name, value in keywords.items() if name not in ("k", "r")})
    if offsets:
        truth.check_radius(to_float64(values), indices, offsets[0], keywords["r"], working)
    else:
        truth.check_knn(to_float64(values), indices, keywords["k"], working)
    if gradients and backend.has_gradients:
        expected = truth.expected(rows_of(offsets[0]), indices) if offsets else expected_neighbours(truth, indices)
        moving = search(backend, *(one.requires_grad_() for one in inputs), **keywords)
        assert_same_bits(moving, found)
        moving.values.backward(backend.array(expected.upstream, working))
        for one, wanted in zip(inputs, expected.gradients, strict=True):
            wanted.check(to_float64(one.grad), working, dtype)
    return type(found)(values, indices, *offsets)
