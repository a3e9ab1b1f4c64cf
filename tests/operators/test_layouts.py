"""Any layout in memory gives the result of a clean array, and no input is written to."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import nearfar as nf
from nearfar.testing import OPERATORS, about, cases, to_float64
from nearfar.testing.records import sample

pytestmark = pytest.mark.usefixtures("poisoned")

SHAPE = (37, 21)


def inside_nans(backend, values, rows, columns, margins=(2, 2)):
    """A view of a larger array, so that a read outside the view spoils the result."""
    whole = np.full([margin * length + 3 for margin, length in zip(margins, values.shape, strict=True)], np.nan)
    view = tuple(slice(1, 1 + step * length, step) for step, length in zip((rows, columns), values.shape, strict=True))
    whole[view] = values
    return backend.array(whole)[view]


def layouts(backend, values, folder):
    yield "padded rows", inside_nans(backend, values, 1, 1)
    yield "every other row", inside_nans(backend, values, 2, 1)
    yield "every other column", inside_nans(backend, values, 1, 2)
    yield "transposed", inside_nans(backend, values.T, 1, 1).T
    clean = backend.array(values)
    if backend.framework == "torch":
        yield "a parameter", torch.nn.Parameter(clean)
        yield "lazily negated", torch.complex(clean, -clean).conj().imag
        return
    yield "reversed rows", clean[::-1].copy()[::-1]
    yield "reversed columns", clean[:, ::-1].copy()[:, ::-1]
    yield "read-only", np.frombuffer(clean.tobytes(), np.float32).reshape(clean.shape)
    yield "unaligned", np.frombuffer(b"\0" + clean.tobytes(), np.float32, offset=1).reshape(clean.shape)
    yield "byte-swapped", clean.astype(clean.dtype.newbyteorder())
    records = np.zeros(clean.shape, [("tag", "u1"), ("value", "f4")])
    records["value"] = clean
    yield "a field of packed records", records["value"]
    path = folder / f"{len(list(folder.iterdir()))}.npy"
    np.save(path, clean)
    yield "memory-mapped", np.load(path, mmap_mode="r")


def arrays_for(case):
    return sample(*[SHAPE] * len(case.operator.layouts[0].shapes)).arrays(case.dtype)


CASES = cases(OPERATORS.values(), ["float32"], variants=["cosine"])


@pytest.mark.parametrize("case", CASES, ids=str)
def test_layouts(case, tmp_path):
    arrays = arrays_for(case)
    expected = case.operator.expected(arrays, case.keywords)
    for position, values in enumerate(arrays):
        for name, given in layouts(case.backend, values, tmp_path):
            inputs = [case.backend.array(array) for array in arrays]
            inputs[position] = given
            with about(f"argument {position}, {name}"):
                case.backend.check_inputs(case.operator, inputs, case.keywords, expected)
                for after, before in zip(inputs, arrays, strict=True):
                    assert_array_equal(to_float64(after), before)


# Repeating a column makes all rows parallel, so which is nearest by cosine would be a matter of rounding.
@pytest.mark.parametrize("case", [c for c in CASES if (c.operator.name, c.variant) != ("knn", "cosine")], ids=str)
def test_repeated_rows_and_columns_with_no_stride(case):
    module = torch if case.backend.framework == "torch" else np
    for part in (np.s_[:1], np.s_[:, :1]):
        arrays = arrays_for(case)
        arrays[-1] = np.broadcast_to(arrays[-1][part], SHAPE)
        inputs = [case.backend.array(array) for array in arrays]
        inputs[-1] = module.broadcast_to(inputs[-1][part], SHAPE)
        case.backend.check_inputs(case.operator, inputs, case.keywords, case.operator.expected(arrays, case.keywords))


@pytest.mark.parametrize("case", [case for case in CASES if case.backend.has_gradients], ids=str)
def test_upstream_gradients_of_any_layout(case):
    arrays = arrays_for(case)
    drawn = case.operator.expected(arrays, case.keywords).upstream
    reversed_and_spread = case.backend.array(np.stack([drawn.T, np.nan * drawn.T], -1))[..., 0]
    for grad in (
        reversed_and_spread.permute(tuple(reversed(range(drawn.ndim)))),
        case.backend.array(3).expand(drawn.shape),
    ):
        leaves = [case.backend.array(array).requires_grad_() for array in arrays]
        before = to_float64(grad)
        case.backend.call(case.operator, *leaves, **case.keywords).backward(grad)
        for leaf, wanted in zip(leaves, case.operator.expected(arrays, case.keywords, before).gradients, strict=True):
            wanted.check(to_float64(leaf.grad), case.dtype)
        assert_array_equal(to_float64(grad), before)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_result_is_the_callers_own(case):
    inputs = [case.backend.array(array) for array in arrays_for(case)]
    first = case.backend.call(case.operator, *inputs, **case.keywords)
    before = to_float64(first)
    second = case.backend.call(case.operator, *inputs, **case.keywords)
    second *= 0
    assert_array_equal(to_float64(first), before)


class Frame:
    """What a data frame shows to NumPy."""

    def __array__(self, dtype=None, copy=None):
        return np.array([[0.0, 0.0], [3.0, 4.0]], order="F")


@pytest.mark.parametrize(
    "rows",
    [
        [[0, 0], [3, 4]],
        ((0.0, 0.0), (3.0, 4.0)),
        [np.zeros(2), np.array([3.0, 4.0])],
        np.array([[0.0, 0.0], [3.0, 4.0]]).view(np.matrix),
        Frame(),
    ],
    ids=["list", "tuple", "arrays", "matrix", "frame"],
)
def test_whatever_converts_counts_as_numpy(rows):
    results = nf.cdist(rows), nf.pdist(rows), nf.vector_norm(rows, axis=[1]), nf.paired(rows, np.zeros(2))
    for out, wanted in zip(results, ([[0, 5], [5, 0]], [5], [0, 5], [0, 5]), strict=True):
        assert type(out) is np.ndarray
        np.testing.assert_allclose(out, np.array(wanted, np.float64), rtol=1e-12, strict=True)


@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        ([[1, 2], [3]], ValueError, "x must be a rectangular array"),
        ([["a", "b"]], TypeError, "x must hold real numbers"),
        (None, TypeError, "x must be a dense array of numbers, got NoneType"),
        (np.ma.masked_invalid([[1.0, np.nan]]), TypeError, "x must be a plain array, got a masked one"),
        (torch.ones(1, 2), TypeError, "x and y must be arrays of one framework"),
    ],
    ids=["ragged", "text", "none", "masked", "two frameworks"],
)
def test_what_does_not_convert_is_named(x, error, message):
    for function in (nf.cdist, nf.paired):
        with pytest.raises(error, match=message):
            function(x, np.ones((1, 2)))


def test_a_metric_in_place_of_the_second_array_is_named(backend):
    x = backend.array(np.ones((3, 2)))
    for name, call in (("y", nf.cdist), ("y", nf.paired), ("corpus", lambda *given: nf.knn(*given, k=1))):
        with pytest.raises(TypeError, match=f"{name} must be an array, got 'cosine'.*metric='cosine'"):
            call(x, "cosine")
