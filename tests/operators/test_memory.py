"""Values and first derivatives take memory in proportion to inputs plus outputs."""

import itertools
import tracemalloc

import pytest
import torch

import nearfar as nf
from nearfar.testing import OPERATORS
from nearfar.testing.records import sample

MIB = 1 << 20


def peak_bytes(action):
    """What NumPy and Numba hold at most, plus what PyTorch holds at most, beyond what they held before."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        tracemalloc.start()
        try:
            result = action()
            numpy_peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return numpy_peak + max(itertools.accumulate(changes, initial=0)), result


def test_the_meter_sees_both_allocators(backend):
    shape = (1024, 1024)
    ones = backend.array(sample(shape).arrays()[0])
    peak, _ = peak_bytes(lambda: (ones + ones).shape)
    assert 4 * MIB <= peak < 5 * MIB


# The last column divides each length for the portable engine, which is too slow on a CPU for the full size.
# An array of n * m * d elements would then still take more than the allowance.
WORK = {
    "cityblock": ("cdist", [(2048, 1024), (2048, 1024)], {"metric": "cityblock"}, 5),
    "euclidean": ("cdist", [(1024, 512), (1024, 512)], {}, 3),
    "pdist": ("pdist", [(1200, 512)], {}, 3),
    "outer broadcast": ("cosine_similarity", [(3000, 1, 256), (1, 3000, 256)], {}, 4),
    "shared batch": ("cdist", [(2048, 512), (256, 2, 512)], {}, 2),
    "logsumexp": ("logsumexp", [(20_000, 3), (20_000, 3)], {"metric": "dot", "scale": 1}, 4),
    "logsumexp of shared queries": ("logsumexp", [(512, 512), (256, 2, 512)], {"metric": "dot", "scale": 1}, 2),
}


@pytest.mark.parametrize("work", WORK)
def test_extra_memory(torch_backend, work):
    name, shapes, keywords, divisor = WORK[work]
    if torch_backend.engine == "portable":
        shapes = [tuple(max(1, length // divisor) for length in shape) for shape in shapes]
    inputs = [torch_backend.array(array) for array in sample(*shapes).arrays()]

    def both_passes():
        return torch_backend.differentiate(OPERATORS[name], inputs, keywords)

    if torch_backend.engine != "portable":
        both_passes()  # compiling takes memory of its own
    peak, (out, gradients) = peak_bytes(both_passes)
    input_bytes, output_bytes = (sum(array.nbytes for array in group) for group in (inputs, (out, *gradients)))
    assert peak - output_bytes <= 2 * (input_bytes + output_bytes) + 64 * MIB


@pytest.mark.parametrize(("metric", "counts"), [("cosine", (1, 1)), ("cosine", (2,)), ("chebyshev", (2, 1))])
def test_backward_over_a_few_very_long_rows(metric, counts):
    random = torch.Generator().manual_seed(0)
    inputs = [torch.randn(count, 2_000_001, generator=random, requires_grad=True) for count in counts]

    def gradients(out):
        return torch.autograd.grad(out.sum(), inputs, retain_graph=True)

    out = nf.cdist(*inputs, metric=metric)
    gradients(out)
    peak, found = peak_bytes(lambda: gradients(out))
    assert peak <= 5 * sum(one.nbytes for one in inputs) + MIB
    x, y = inputs[0], inputs[-1]
    torch.testing.assert_close(found, gradients(sum(nf.paired(row, y, metric) for row in x)), rtol=1e-4, atol=1e-10)


@pytest.mark.parametrize("name", ["cosine_similarity", "cdist"])
def test_a_gradient_that_nobody_asked_for_takes_no_memory(torch_backend, name):
    query, corpus = (torch_backend.array(array) for array in sample((1, 256), (1 << 14, 256)).arrays())

    def peak_with(*leaves):
        for leaf in leaves:
            leaf.requires_grad_()
        out = torch_backend.call(OPERATORS[name], query, corpus).sum()
        return peak_bytes(lambda: torch.autograd.grad(out, leaves))[0]

    peak_with(query)
    assert peak_with(query) + corpus.nbytes / 2 < peak_with(query, corpus)


# With no n * m array, no n * k * d array and no repeated side, each is far within the allowance.
SEARCHES = {
    "many neighbours": ("knn", [(600, 512), (400, 512)], {"k": 300}, 4),
    "many pairs": ("knn", [(12_000, 3), (12_000, 3)], {"k": 1}, 3),
    "shared corpus": ("knn", [(200, 6, 64), (4000, 64)], {"k": 1}, 3),
    "shared queries": ("knn", [(1000, 256), (100, 6, 256)], {"k": 1}, 2),
    "radius": ("radius", [(600, 512), (400, 512)], {"r": 32}, 3),
    "chamfer": ("chamfer", [(8, 2048, 3), (8, 2048, 3)], {}, 4),
}


@pytest.mark.parametrize("work", SEARCHES)
def test_extra_memory_of_a_search(torch_backend, work):
    name, shapes, keywords, divisor = SEARCHES[work]
    divisor = divisor if torch_backend.engine == "portable" else 1
    inputs = [torch_backend.array(array[: len(array) // divisor]) for array in sample(*shapes).arrays()]

    def both_passes():
        return torch_backend.differentiate(OPERATORS[name], inputs, keywords)

    if torch_backend.engine != "portable":
        both_passes()
    peak, (out, gradients) = peak_bytes(both_passes)
    input_bytes = sum(array.nbytes for array in inputs)
    output_bytes = out.nbytes + 8 * out.numel() + sum(array.nbytes for array in gradients)
    fixed = 48 * MIB if torch_backend.device == "cpu" else 1024 * MIB
    assert peak - output_bytes <= input_bytes + 2 * output_bytes + fixed
