"""The kernels of log-sum-exp against the float64 reference, on sizes that are not whole tiles."""

import numpy as np
import pytest
import torch

import nearfar as nf
from nearfar.engines.gpu import exponentials, logsumexp, product_backward
from nearfar.engines.gpu.programs import Program
from nearfar.testing import FITTED_METRICS, to_float64
from nearfar.testing.logsumexp import LOGSUMEXP, LOGSUMEXP_OF_FOUR
from nearfar.testing.metrics import METRICS
from nearfar.testing.records import sample


def inputs(n, m, d, batch=(), scale=-0.75):
    x, y, bias = sample((*batch, n, d), (*batch, m, d), (*batch, m)).arrays()
    return x, y, np.array(scale), bias


@pytest.fixture
def short_steps(monkeypatch):
    """So that a few dozen rows take several splits, each with several carries."""
    monkeypatch.setattr(logsumexp, "LEAST_STEPS", 3)
    monkeypatch.setattr(exponentials, "SUM_STEPS", 2)
    monkeypatch.setattr(exponentials, "SHARE_STEPS", 2)


@pytest.mark.parametrize(
    "name", ["euclidean", "sqeuclidean", "chebyshev", "cosine", "dot", "braycurtis", "hamming", "p0.3", "p150"]
)
def test_every_kind_of_metric(gpu, name):
    x, y, scale, bias = inputs(2, 3, 2)
    y[0] = x[0]
    gpu.check(LOGSUMEXP_OF_FOUR, x, y, scale, bias, **METRICS[name].keywords)


@pytest.mark.parametrize(("name", "d"), [("seuclidean", 3), ("jensenshannon", 2), ("weighted_cityblock", 9)])
def test_coordinates_of_two_items(gpu, name, d):
    row, (x, y, *others) = FITTED_METRICS[name], inputs(2, 3, d)
    gpu.check(LOGSUMEXP_OF_FOUR, row.domain(x), row.domain(y), *others, **row.keywords_for(d))


@pytest.mark.parametrize(
    ("sizes", "dtype"),
    [((270, 9, 1), "float32"), ((1, 1700, 1), "float16"), ((3, 2, 5, (2,)), "float64"), ((3, 2, 0), "float32")],
    ids=str,
)
def test_fused_tiles(gpu, launched, short_steps, sizes, dtype):
    x, y, *_ = inputs(*sizes)
    gpu.check(LOGSUMEXP, x, y, dtype=dtype, metric="sqeuclidean", scale=-2)
    assert launched <= {"sum_exponentials", "merge_sums", "spread_shares", "sum_partials"}


@pytest.mark.parametrize(("name", "dtype"), [("dot", "bfloat16"), ("euclidean", "float32"), ("cosine", "float64")])
def test_long_rows_take_the_product(gpu, launched, name, dtype):
    x, y, *_ = inputs(33, 35, 19)
    gpu.check(LOGSUMEXP, x, y, dtype=dtype, metric=name, scale=-3)
    assert launched >= {"product_pairs", "product_slopes"}


def test_long_rows_in_several_blocks(gpu, monkeypatch):
    monkeypatch.setattr(logsumexp, "BLOCK_BYTES", 4 * 64)
    monkeypatch.setattr(logsumexp, "LONGEST_FUSED_ROW", 1)
    x, y, scale, bias = inputs(9, 10, 2, batch=(2,))
    bias[0, :8] = -np.inf
    gpu.check(LOGSUMEXP_OF_FOUR, x, y, scale, bias, metric="cityblock")


@pytest.fixture(params=["fused", "blocks"])
def route(request, monkeypatch):
    if request.param == "blocks":
        monkeypatch.setattr(logsumexp, "LONGEST_FUSED_ROW", 1)


def test_masked_rows_and_rows_that_are_not_finite(gpu, route):
    x, y, scale, bias = inputs(3, 4, 2, batch=(2,))
    y[0, 1], y[0, 2, 0], x[:, 1, 1] = np.nan, np.inf, np.nan
    bias[0, 1] = bias[1] = -np.inf
    upstream = np.array([[1.0, 0.0, -2.0], [1.0, 1.0, 1.0]])
    out = gpu.check(LOGSUMEXP_OF_FOUR, x, y, scale, bias, upstream=upstream, metric="sqeuclidean")
    assert (out[1] == -np.inf).all()


def test_a_far_query_gets_the_slope_of_its_nearest_row(gpu, route):
    x, y = gpu.array([[3e15, 4e15]]), gpu.array([[0, 0], [-3e14, 0], [0, -4e14]])
    out, (dx, dy) = gpu.differentiate(LOGSUMEXP, (x, y), {"metric": "euclidean", "scale": -2})
    assert out.item() == pytest.approx(-1e16, rel=1e-6)
    np.testing.assert_allclose(to_float64(torch.cat([dx, dy])), [[-1.2, -1.6], [1.2, 1.6], [0, 0], [0, 0]], rtol=1e-5)


def test_values_out_of_range_for_their_squares(gpu):
    for size in (1e25, 1e-25):
        x, y, _, bias = inputs(2, 3, 2)
        gpu.check(LOGSUMEXP_OF_FOUR, x * size, y * size, np.array(-1 / size), bias, metric="euclidean")


@pytest.mark.parametrize("wanted", [2, 3], ids=["scale", "bias"])
def test_one_gradient_alone(gpu, route, wanted):
    arrays = inputs(2, 3, 2)
    tensors = [gpu.array(one).requires_grad_(place == wanted) for place, one in enumerate(arrays)]
    gpu.call(LOGSUMEXP_OF_FOUR, *tensors, metric="dot").sum().backward()
    expected = LOGSUMEXP_OF_FOUR.expected(list(map(to_float64, tensors)), {"metric": "dot"}, np.ones(2))
    expected.gradients[wanted].check(to_float64(tensors[wanted].grad), "float32", "float32")


def test_a_batch_of_gradients_measures_each_pair_once(gpu, monkeypatch):
    jobs, forward = [], logsumexp.all_pairs.forward
    monkeypatch.setattr(logsumexp.all_pairs, "forward", lambda job, *rest: jobs.append(job) or forward(job, *rest))
    x, y = map(gpu.array, inputs(2, 3, 17)[:2])
    with nf.engine("gpu"):
        jacobian = torch.func.jacrev(lambda x: nf.logsumexp(x, y, "dot", scale=0.5))(x)
    torch.testing.assert_close(jacobian, torch.func.jacrev(lambda x: (0.5 * x @ y.T).logsumexp(1))(x))
    assert [np.prod(job.out_shape) for job in jobs] == [6, 6]


def test_a_sharp_softmax_stays_on_the_tensor_cores(gpu, monkeypatch):
    marked, run = [], Program.run

    def counting_run(program, tensors):
        run(program, tensors)
        for launch in program.launches:
            if launch.kernel is product_backward.product_slopes:
                marks = launch.buffers[launch.kernel.arg_names.index("marks")]
                marked.append(tensors[0][marks.offset : marks.after(32).offset].count_nonzero().item())

    monkeypatch.setattr(Program, "run", counting_run)
    gpu.check(LOGSUMEXP, *inputs(32, 32, 17)[:2], metric="dot", scale=10)
    assert marked == [0, 0]


@pytest.mark.parametrize("sizes", [(0, 3, 2), (3, 0, 2), (2, 3, 20, (0,))], ids=str)
def test_empty_inputs(gpu, sizes):
    gpu.check(LOGSUMEXP_OF_FOUR, *inputs(*sizes), metric="dot")
