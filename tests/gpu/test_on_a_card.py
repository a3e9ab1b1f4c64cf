"""What only a card can show: its rounding, streams, graphs, memory, and results beyond 32-bit indices."""

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

import nearfar as nf
from nearfar.engines import bounds
from nearfar.engines.gpu import programs

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def normal(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, device="cuda", generator=torch.Generator("cuda").manual_seed(seed)).to(dtype)


def with_gradients(function, *inputs, upstream=None, **keywords):
    leaves = [one.detach().requires_grad_() for one in inputs]
    out = function(*leaves, **keywords)
    return out.detach(), *torch.autograd.grad(out, leaves, out.detach().sin() if upstream is None else upstream)


def with_peak_bytes(function, *inputs, **keywords):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    return function(*inputs, **keywords), torch.cuda.max_memory_allocated() - before


def clusters(n, d, seed, count=10):
    return 100 * normal(count, d)[torch.arange(n) % count] + normal(n, d, seed=seed)


@triton.jit
def one_instruction(x, y, total):
    rows, k = tl.arange(0, 64)[:, None], tl.arange(0, 16)
    places = total + rows * 64 + tl.arange(0, 64)
    product = tl.dot(tl.load(x + rows * 16 + k), tl.load(y + k[:, None] * 64 + tl.arange(0, 64)), tl.load(places))
    tl.store(places, product)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("is_total_largest", [False, True])
@pytest.mark.parametrize("warps", [1, 4], ids=["one warp's instruction", "four warps' instruction"])
def test_tensor_cores_round_as_the_bound_assumes(dtype, is_total_largest, warps):
    """One term is 1, and the others fall just short of each bit near the end of float32."""
    x = ((1 - 2.0**-8) * 2.0 ** -(8 + torch.arange(64.0) % 6))[:, None].repeat(1, 16)
    y = (2.0**-13 * (1 + torch.arange(64.0) // 16)).repeat(16, 1)
    total = torch.full((64, 64), float(is_total_largest))
    if not is_total_largest:
        x[:, 0] = y[0] = 1
    x, y, total = x.to("cuda", dtype), y.to("cuda", dtype), total.cuda()
    exact = x.double() @ y.double() + total
    one_instruction[(1,)](x, y, total, num_warps=warps)
    worst = ((total - exact).abs() / exact).max().item()
    bound = bounds.tensor_core_step_error(programs.card(0).capability)
    assert bound / 4 < worst <= bound


def exact_rows(x, y, upstream, name):
    """The distances of x's rows, their gradient, and the summed sizes of its terms, in float64."""
    x, y = x.double().requires_grad_(), y.double()
    if name == "cosine":
        values = 1 - torch.nn.functional.normalize(x) @ torch.nn.functional.normalize(y).T
        sizes = upstream.abs().sum(1) / x.norm(dim=1)
    else:
        values = (x[:, None] - y).norm(dim=-1) ** (1 if name == "euclidean" else 2)
        sizes = (upstream.abs() * (1 if name == "euclidean" else 2 * values.sqrt())).sum(1)
    return values.detach(), torch.autograd.grad(values, x, upstream.double())[0], sizes.detach()


def on_a_line(n, d, seed):
    """Pairs at every distance from the guard's threshold, whose products all have one sign."""
    return normal(1, d).abs() * normal(n, 1, seed=seed) + 0.01 * normal(n, d, seed=seed)


def half_clustered(n, d, seed):
    return torch.cat([normal(n // 2, d, seed=seed), 50 + normal(n - n // 2, d, seed=seed + 9)])


@pytest.mark.parametrize("name", ["euclidean", "sqeuclidean", "cosine"])
@pytest.mark.parametrize(("n", "d"), [(4100, 264), (700, 4104)])
def test_large_products_keep_the_contract(name, n, d):
    for draw in (lambda *shape, seed: normal(*shape, seed=seed), clusters, on_a_line, half_clustered):
        x, y, upstream = draw(n, d, seed=1), draw(n + 8, d, seed=2), normal(n, n + 8).abs()
        out, dx, dy = with_gradients(nf.cdist, x, y, upstream=upstream, metric=name)
        rows = slice(0, None, 37)
        for own, other, values, grad, gradient in ((x, y, out, upstream, dx), (y, x, out.T, upstream.T, dy)):
            exact, exact_gradient, sizes = exact_rows(own[rows], other, grad[rows], name)
            assert ((values[rows] - exact).abs() <= 1e-5 * (1 if name == "cosine" else exact)).all()
            assert ((gradient[rows] - exact_gradient).norm(dim=1) <= 1e-4 * sizes).all()


@pytest.mark.parametrize("rows", [160, 31, 3], ids=["product", "wide tile", "deep tile"])
def test_long_sums_keep_terms_too_small_to_change_them(rows):
    x = torch.full((rows, 2**17), 0.99 * 2.0**-15, device="cuda")
    x[:, 0] = 1
    torch.testing.assert_close(nf.cdist(x, x.clone(), "dot").double(), x.double() @ x.double().T, rtol=1e-5, atol=0)


CALLS = {
    "product": lambda x, y: nf.cdist(x, y),
    "direct": lambda x, y: nf.cdist(x, y, p=1),
    "paired": lambda x, y: nf.cosine_similarity(x, y),
    "fused logsumexp": lambda x, y: nf.logsumexp(x[:, :3], y[:, :3], "sqeuclidean", scale=-1),
    "logsumexp in blocks": lambda x, y: nf.logsumexp(x, y, "sqeuclidean", scale=-1),
    "chamfer": lambda x, y: nf.chamfer(x[:, :3], y[:, :3]),
    "segments": lambda x, y: nf.paired(x, y, axis=None),
}


def assert_same_bits(first, second):
    for one, other in zip(first, second, strict=True):
        assert torch.equal(one, other)


@pytest.mark.parametrize("name", CALLS)
def test_a_graph_captures_both_passes_and_the_guard(name):
    x, y = normal(2048, 128, seed=1), normal(2048, 128, seed=2)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with_gradients(CALLS[name], x, y)
    # Capture refuses any synchronisation, and any launch on another stream.
    with torch.cuda.graph(graph, stream=stream):
        captured = with_gradients(CALLS[name], x, y)
    x.copy_(clusters(2048, 128, seed=3))
    y.copy_(clusters(2048, 128, seed=4))
    for _ in range(3):
        graph.replay()
        assert_same_bits(captured, with_gradients(CALLS[name], x, y))


def test_tf32_switches_change_no_bit(monkeypatch):
    x, y = normal(2048, 128, seed=1), normal(2048, 128, seed=2)
    before = with_gradients(nf.cdist, x, y)
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    assert_same_bits(before, with_gradients(nf.cdist, x, y))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_tensors_on_another_device_than_the_current_one():
    x = normal(300, 40)
    assert torch.equal(nf.cdist(x.to("cuda:1")).cpu(), nf.cdist(x).cpu())
    assert torch.cuda.current_device() == 0


def test_a_result_that_cannot_fit_leaves_the_process_usable():
    x = normal(1_000_000, 32)
    with pytest.raises(torch.OutOfMemoryError):
        nf.cdist(x)
    assert nf.cdist(x[:2], x[:2] + 0.5, p=1).diagonal().tolist() == pytest.approx([16, 16])


def test_new_sizes_compile_nothing():
    def call(n, m, d):
        with_gradients(nf.cdist, normal(n, d), normal(m, d))

    call(2048, 2048, 128)
    call(5, 7, 3)
    compiled = programs._compiled.cache_info().currsize
    for sizes in ((2056, 2400, 128), (2304, 2056, 120), (40, 33, 50), (1, 2, 1)):
        call(*sizes)
    assert programs._compiled.cache_info().currsize == compiled


@pytest.mark.parametrize("name", ["euclidean", "sqeuclidean", "cosine", "cityblock", "chebyshev"])
@pytest.mark.parametrize(("n", "m", "d", "dtype"), [(8192, 8192, 128, torch.float32), (40, 400_000, 512, torch.half)])
def test_extra_memory_is_bounded(name, n, m, d, dtype):
    x, y, upstream = normal(n, d, dtype=dtype), normal(m, d, dtype=dtype, seed=1), normal(n, m)
    results, peak = with_peak_bytes(with_gradients, nf.cdist, x, y, upstream=upstream, metric=name)
    outputs = sum(one.nbytes for one in results)
    assert peak - outputs <= 2 * (x.nbytes + y.nbytes + outputs) + 2**28


@pytest.mark.parametrize("name", ["sqeuclidean", "euclidean", "cosine", "dot", "braycurtis"])
@pytest.mark.parametrize(
    ("n", "m", "d", "dtype"),
    [(30_001, 30_003, 3, torch.float32), (9001, 9003, 40, torch.float32), (375, 90_000, 512, torch.bfloat16)],
)
def test_large_log_sums_are_accurate_in_bounded_memory(name, n, m, d, dtype):
    x, y = (normal(rows, d, dtype=dtype, seed=rows) * d**-0.5 for rows in (n, m))
    rows, upstream, scale = slice(None, None, n // 50), torch.zeros(n, device="cuda"), 9 if name == "dot" else -9
    upstream[rows] = 1
    results, peak = with_peak_bytes(with_gradients, nf.logsumexp, x, y, upstream=upstream, metric=name, scale=scale)
    outputs = sum(one.nbytes for one in results)
    assert peak - outputs <= 2 * (x.nbytes + y.nbytes + outputs) + 2**28

    def by_matrix(x, y):
        return (scale * nf.cdist(x, y, name)).logsumexp(1)

    exact = with_gradients(by_matrix, x[rows].double(), y.double(), upstream=upstream[rows].double())
    torch.testing.assert_close(results[0][rows].double(), exact[0], rtol=1e-5, atol=1e-4)
    for found, wanted in zip((results[1][rows], results[2]), exact[1:], strict=True):
        assert (found - wanted).norm() <= (1e-4 + torch.finfo(dtype).eps) * wanted.norm()


@pytest.mark.parametrize("name", ["sqeuclidean", "euclidean", "cosine", "dot"])
@pytest.mark.parametrize("d", [3, 8, 128])
def test_both_passes_of_a_log_sum_find_the_same_exponents(name, d):
    """At this scale, one rounding more or less in an exponent would make its share 0 or infinite."""
    x, y, bias = normal(3001, d, seed=1), normal(3003, d, seed=2), normal(3003)

    def total(bias):
        return nf.logsumexp(x, y, name, scale=-1e12, bias=bias)

    assert with_gradients(total, bias, upstream=torch.ones(3001, device="cuda"))[1].sum().item() == pytest.approx(
        3001, rel=1e-5
    )


@pytest.mark.huge
@pytest.mark.parametrize(("name", "d"), [("euclidean", 24), ("cityblock", 8)])
def test_more_than_2_to_the_31_results(name, d):
    x, y = normal(46_400, d, seed=1), normal(46_400, d, seed=2)
    out, dx, dy = with_gradients(
        nf.cdist, x, y, upstream=torch.ones((), device="cuda").expand(46_400, 46_400), metric=name
    )
    for own, other, values, gradient in ((x, y, out[-3:], dx), (y, x, out[:, -3:].T, dy)):
        rows = own[-3:].double().requires_grad_()
        exact = (rows[:, None] - other).norm(p=2 if name == "euclidean" else 1, dim=-1)
        torch.testing.assert_close(values.double(), exact, rtol=1e-5, atol=0)
        assert (gradient[-3:] - torch.autograd.grad(exact.sum(), rows)[0]).norm(dim=1).max() < 1e-4 * len(other)


@pytest.mark.huge
def test_more_than_2_to_the_31_coordinates():
    x = torch.ones(2**31 + 8, dtype=torch.half, device="cuda")
    x[-1] = 2.0**15
    out, gradient = with_gradients(nf.vector_norm, x, upstream=torch.ones((), device="cuda"))
    assert out.item() == pytest.approx(np.sqrt(2**31 + 7 + 2**30), rel=1e-5)
    assert gradient[-1].item() == pytest.approx(3**-0.5, rel=1e-3)
    assert nf.vector_norm(x.view(-1, 8), axis=1)[-1].item() == pytest.approx(2.0**15, rel=1e-5)
