"""The contract's identities and its rules for range, zeros, NaN and repeatability, for every metric."""

import numpy as np
import pytest

from nearfar.testing import METRICS, OPERATORS, about, cases, to_float64
from nearfar.testing.dtypes import rounded

pytestmark = pytest.mark.usefixtures("poisoned")

PAIRED, NORM, CDIST, PDIST = (OPERATORS[name] for name in ("paired", "vector_norm", "cdist", "pdist"))
PATTERNS = (PAIRED, NORM, CDIST, PDIST)
# Short rows share a SIMD register; long ones fill several and reach the matrix product.
WIDTHS = (3, 70)


def rows(count, width, seed=0):
    return np.random.default_rng(seed).standard_normal((count, width))


def calls(case, x, y):
    """The arrays and keywords that put the rows of x, and of y, through each form of the operator."""
    if case.operator is PAIRED:
        return [((x, y), {}), ((x.T.copy(), y.T.copy()), {"axis": 0})]
    if case.operator is NORM:
        return [((x,), {"axis": 1}), ((x.T.copy(),), {"axis": 0})]
    return [((x, y), {}), ((x,), {})] if case.operator is CDIST else [((x,), {})]


def check_calls(case, x, y):
    for arrays, keywords in calls(case, x, y):
        with about(f"{len(arrays)} arrays of shape {arrays[0].shape}"):
            case.check(*arrays, **keywords)


@pytest.mark.parametrize("case", [c for c in cases([PAIRED, CDIST, PDIST]) if METRICS[c.variant].is_distance], ids=str)
def test_equal_vectors_are_at_distance_zero(case):
    for width in (*WIDTHS, 300):
        x = rows(40, width) + 10
        first, second, both = (case.backend.array(array, case.dtype) for array in (x, x, np.vstack([x, x])))
        if case.operator is PDIST:
            row, column = np.triu_indices(80, 1)
            zeros = to_float64(case.backend.call(PDIST, both, **case.keywords))[column == row + 40]
        else:
            out = to_float64(case.backend.call(case.operator, first, second, **case.keywords))
            zeros = out if case.operator is PAIRED else out.diagonal()
        np.testing.assert_array_equal(zeros, np.zeros(40))


@pytest.mark.parametrize("case", cases([CDIST]), ids=str)
def test_one_set_is_exactly_symmetric(case):
    for count, width in ((270, 3), (75, 70)):
        x = case.backend.array(rows(count, width), case.dtype)
        out = to_float64(case.backend.call(CDIST, x, **case.keywords))
        assert np.isfinite(out).all()
        np.testing.assert_array_equal(out, out.T)
        assert not (METRICS[case.variant].is_distance and out.diagonal().any())


@pytest.mark.parametrize("case", cases(PATTERNS), ids=str)
def test_rows_of_extreme_size_keep_their_accuracy(case):
    # Squares of the first pair leave the range, and so do fourth powers of the second.
    sizes = {"float32": (1e25, 1e-25, 1e15, 1e-15), "float64": (1e200, 1e-200, 1e140, 1e-140)}[case.dtype]
    if case.variant == "dot":
        sizes = sizes[2:]  # beyond these the result itself is out of range
    for width in WIDTHS:
        x, y = rows(21, width), rows(21, width, seed=1)
        for row, size in enumerate(sizes):
            x[[row, row + 8]] *= size
            y[[row, row + 12]] *= size
        check_calls(case, x, y)


@pytest.mark.parametrize("case", cases(PATTERNS), ids=str)
def test_data_of_one_extreme_size_keeps_its_accuracy(case):
    largest = {"float32": 1e30, "float64": 1e290}[case.dtype] ** (0.5 if case.variant in ("dot", "sqeuclidean") else 1)
    for size in (largest, 1 / largest):
        check_calls(case, rows(19, 40) * size, rows(19, 40, seed=1) * size)


@pytest.mark.parametrize("case", cases(PATTERNS), ids=str)
def test_zero_and_equal_vectors(case):
    for width in WIDTHS:
        x, y = rows(21, width), rows(21, width, seed=1)
        x[[0, 5, 20]] = y[[0, 7]] = 0
        x[3] = x[17] = y[3]
        x[9, 1] = y[9, 1] = x[10, 1] = 0
        check_calls(case, x, y)


@pytest.mark.parametrize("case", cases(PATTERNS), ids=str)
def test_nan_and_infinity_follow_the_direct_formula(case):
    for width in WIDTHS:
        x, y = rows(21, width), rows(21, width, seed=1)
        x[[1, 6], 1] = y[[3, 6], -1] = np.nan
        x[[8, 10, 12], 0] = y[10, 0] = y[14, 2] = np.inf
        y[12, 0] = -np.inf
        x[3] = y[1] = 0  # NaN outranks the rules for zero vectors
        check_calls(case, x, y)


@pytest.mark.parametrize("case", cases(PATTERNS, needs_gradients=True), ids=str)
def test_a_pair_with_no_upstream_gradient_adds_nothing(case):
    for width in WIDTHS:
        x, y = rows(21, width), rows(21, width, seed=1)
        x[1, 1], x[8, 0], y[3, -1], y[14, 2] = np.nan, np.inf, np.nan, -np.inf
        markers = [np.where(np.isfinite(side), 1.0, np.nan) for side in (x, y)]
        for (arrays, keywords), (marked, _) in zip(calls(case, x, y), calls(case, *markers), strict=True):
            upstream = 1.0 * ~np.isnan(case.operator.expected(marked, keywords).values.exact)
            expected = case.operator.expected(
                [rounded(a, case.dtype) for a in arrays], case.keywords | keywords, upstream
            )
            assert all(np.isfinite(gradient.exact).all() for gradient in expected.gradients)
            case.check(*arrays, upstream=upstream, **keywords)


@pytest.mark.parametrize("case", cases([PAIRED, CDIST], ["float32"], ["cosine"], needs_gradients=True), ids=str)
@pytest.mark.parametrize("wanted", [0, 1])
def test_either_gradient_alone(case, wanted):
    for width in WIDTHS:
        arrays = [rounded(rows(37, width, seed), case.dtype) for seed in (0, 1)]
        expected = case.operator.expected(arrays, case.keywords)
        inputs = [case.backend.array(array, case.dtype) for array in arrays]
        inputs[wanted].requires_grad_()
        case.backend.call(case.operator, *inputs, **case.keywords).backward(case.backend.array(expected.upstream))
        expected.gradients[wanted].check(to_float64(inputs[wanted].grad), case.dtype)


@pytest.mark.parametrize("case", cases([PAIRED, CDIST], ["float32"], ["cosine", "dot"], needs_gradients=True), ids=str)
def test_one_tensor_as_both_arguments_gets_both_gradients(case):
    x = rounded(rows(19, 6), case.dtype)
    one_set = CDIST.expected([x], case.keywords, np.eye(19) if case.operator is PAIRED else np.ones((19, 19)))
    leaf = case.backend.array(x).requires_grad_()
    case.backend.call(case.operator, leaf, leaf, **case.keywords).sum().backward()
    one_set.gradients[0].check(to_float64(leaf.grad), case.dtype)


@pytest.mark.parametrize("case", cases(PATTERNS, ["float32"], ["cityblock", "cosine"], needs_gradients=True), ids=str)
def test_the_same_call_gives_the_same_bits(case):
    count = 20_000 if case.operator in (PAIRED, NORM) else 300
    x, y = rows(count, 40), rows(count, 40, seed=1)
    shared_row = [((x, y[:1]), {})] if case.operator is PAIRED else []  # its gradient sums over threads
    for arrays, keywords in calls(case, x, y) + shared_row:
        inputs = [case.backend.array(array) for array in arrays]
        runs = [case.backend.differentiate(case.operator, inputs, case.keywords | keywords) for _ in range(3)]
        bits = {tuple(to_float64(array).tobytes() for array in (out, *gradients)) for out, gradients in runs}
        assert len(bits) == 1


@pytest.mark.parametrize("name", ["paired", "cdist"])
def test_a_gap_too_small_to_divide_by_the_distance_keeps_its_slope_near_p_1(torch_backend, name):
    torch_backend.check(OPERATORS[name], [[1e25, 1e-25], [-7.6e32, 8.1e-26]], [[0, 0], [0, 0]], p=1.01)
