"""The contract on drawn shapes, strides, scales and offsets. `--hypothesis-profile thorough` draws many more."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes

from nearfar.testing import OPERATORS, available_backends
from nearfar.testing.dtypes import rounded

pytestmark = [pytest.mark.usefixtures("poisoned"), pytest.mark.parametrize("backend", available_backends(), ids=str)]

widths = st.integers(0, 20) | st.sampled_from([31, 32, 33, 63, 64, 65, 127, 129, 257])
counts = st.integers(0, 20) | st.sampled_from([31, 33, 47, 49, 64, 65])


def strided(draw, backend, values, dtype):
    """The values with their axes in any order in memory, any step on each and NaN in the gaps."""
    order = draw(st.permutations(range(values.ndim)), label="axis order")
    choices = [1, 1, 2, -1] if backend.framework == "numpy" else [1, 1, 2]
    steps = [draw(st.sampled_from(choices), label="step") for _ in order]
    whole = np.full([values.shape[axis] * abs(steps[axis]) for axis in order], np.nan)
    back, view = tuple(int(axis) for axis in np.argsort(order)), tuple(slice(None, None, step) for step in steps)
    whole.transpose(back)[view] = values
    array = backend.array(whole, dtype)
    return (array.transpose(back) if backend.framework == "numpy" else array.permute(back))[view]


def check_drawn(draw, backend, name, shapes, **keywords):
    operator = OPERATORS[name]
    variant = draw(st.sampled_from(list(operator.variants)), label="variant")
    dtype = draw(st.sampled_from(sorted({"float32", backend.widest})), label="dtype")
    # Small enough that every metric's value fits: p = 0.3 multiplies by up to d^3.3, and `dot` squares.
    reach = {"float32": 24, "float64": 290}[dtype] // (3 if variant in ("dot", "sqeuclidean") else 1)
    scale = 10.0 ** draw(st.just(0) | st.integers(-reach, reach), label="scale")
    offset = draw(st.sampled_from([0, 1, 30, 1e4]), label="offset")
    random = np.random.default_rng(draw(st.integers(0, 99), label="seed"))
    arrays = [rounded((random.standard_normal(shape) + offset) * scale, dtype) for shape in shapes]
    inputs = [strided(draw, backend, array, dtype) for array in arrays]
    keywords |= operator.variants[variant]
    backend.check_inputs(operator, inputs, keywords, operator.expected(arrays, keywords))


@given(data=st.data(), kept=mutually_broadcastable_shapes(num_shapes=2, min_dims=0, max_dims=3, max_side=7), d=widths)
def test_paired(backend, data, kept, d):
    after = data.draw(st.integers(0, min(map(len, kept.input_shapes))), label="axes after the reduced one")
    shapes = [(*shape[: len(shape) - after], d, *shape[len(shape) - after :]) for shape in kept.input_shapes]
    check_drawn(
        data.draw, backend, "paired", shapes, axis=-1 - after, keepdims=data.draw(st.booleans(), label="keepdims")
    )


@given(data=st.data(), short=st.lists(st.integers(0, 6), max_size=3), d=widths, keepdims=st.booleans())
def test_vector_norm(backend, data, short, d, keepdims):
    shape = tuple(data.draw(st.permutations([*short, d]), label="shape"))
    axis = data.draw(st.none() | st.lists(st.sampled_from(range(len(shape))), unique=True).map(tuple), label="axis")
    check_drawn(data.draw, backend, "vector_norm", [shape], axis=axis, keepdims=keepdims)


@given(
    data=st.data(),
    batches=mutually_broadcastable_shapes(num_shapes=2, min_dims=0, max_dims=2, max_side=2),
    n=counts,
    m=counts,
    d=widths,
)
def test_two_sets(backend, data, batches, n, m, d):
    x_batch, y_batch = batches.input_shapes
    check_drawn(data.draw, backend, "cdist", [(*x_batch, n, d), (*y_batch, m, d)])


@given(data=st.data(), batch=st.lists(st.integers(0, 2), max_size=2), n=counts, d=widths, condensed=st.booleans())
def test_one_set(backend, data, batch, n, d, condensed):
    check_drawn(data.draw, backend, "pdist" if condensed else "cdist", [(*batch, n, d)])
