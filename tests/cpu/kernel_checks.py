"""Checks of the kernels themselves, which must hold for every vector width. Run as a script, it makes them all."""

import ctypes
import mmap

import numpy as np
from scipy.spatial.distance import cdist

import nearfar as nf
from nearfar.engines.cpu import all_pairs, gradients, host, logsumexp, paired
from nearfar.frameworks import numpy as framework
from nearfar.operators.logsumexp_plans import plan_logsumexp
from nearfar.operators.measures import named_measure
from nearfar.operators.plans import plan_all_pairs, plan_paired
from nearfar.testing import OPERATORS
from nearfar.testing.logsumexp import LOGSUMEXP_OF_FOUR


def against_guard_pages(values, at_end):
    """A copy that touches a page which cannot be read, so that reading beyond it kills the process."""
    pages = -(-values.nbytes // mmap.PAGESIZE) + 2
    memory = np.frombuffer(mmap.mmap(-1, pages * mmap.PAGESIZE), np.uint8)
    for page in (0, pages - 1):
        address = ctypes.c_void_p(memory.ctypes.data + page * mmap.PAGESIZE)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    inside = memory[mmap.PAGESIZE : -mmap.PAGESIZE]
    copy = (inside[-values.nbytes :] if at_end else inside[: values.nbytes]).view(values.dtype).reshape(values.shape)
    copy[...] = values
    return copy


def check_call(name, shapes, dtype, keywords, at_end):
    """Values and gradients against the reference, with every input between guard pages."""
    random = np.random.default_rng(0)
    arrays = [against_guard_pages(random.standard_normal(shape).astype(dtype), at_end) for shape in shapes]
    x, y, *_ = *arrays, None
    params = {key: value for key, value in keywords.items() if key == "p"}
    measure = named_measure(keywords["metric"], params)
    given = framework, measure, x.shape, None if y is None else y.shape, x.dtype, None if y is None else y.dtype
    if name == "paired":
        engine, job = paired, plan_paired(*given, keywords["axis"], False, None, "float64").job
    else:
        engine, job = all_pairs, plan_all_pairs(*given, name == "pdist", None, "float64").job
    expected = OPERATORS[name].expected([array.astype(np.float64) for array in arrays], keywords)
    out, residual = engine.forward(job, x, y, True)
    expected.values.check(out.astype(np.float64), job.working_type, job.working_type)
    residual = None if residual is None else against_guard_pages(residual, at_end)
    upstream = against_guard_pages(np.broadcast_to(expected.upstream, out.shape).astype(out.dtype), at_end)
    found = engine.backward(job, x, y, residual, upstream, (True, y is not None))
    for gradient, wanted in zip(found, expected.gradients, strict=False):
        wanted.check(gradient.astype(np.float64), job.working_type, dtype)


def check_ragged_sizes(dtype, **keywords):
    for index, (n, m, d) in enumerate(
        [(2, 1, 2), (9, 35, 3), (37, 13, 7), (3, 70, 131), (101, 67, 33), (29, 41, 2100)]
    ):
        for at_end in (False, True):
            check_call("paired", [(n, d), (n, d)], dtype, keywords | {"axis": index % 2}, at_end)
            check_call("paired", [(m, d), (m, d)], dtype, keywords | {"axis": 1}, at_end)
            check_call("cdist", [(n, d), (m, d)], dtype, keywords, at_end)
            check_call("cdist", [(n, d)], dtype, keywords, at_end)
            check_call("pdist", [(n, d)], dtype, keywords, at_end)


def check_every_half():
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    np.testing.assert_array_equal(nf.paired(halves[:, None], np.ones((1, 1), np.float16), "dot"), halves.astype("f4"))
    finite = np.sort(halves[np.isfinite(halves)]).astype(np.float32)
    ties = (finite[1:] + finite[:-1]) / 2
    singles = np.concatenate([finite, ties, np.nextafter(ties, 0), np.float32([65519, 65520, -np.inf, np.nan, 1e-30])])
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(gradients.narrowed(singles, "float16"), singles.astype(np.float16))


def check_search():
    """Sizes that reach the tree, the tiles, with bytes where the processor has them, and the stream."""
    random = np.random.default_rng(0)
    for n, m, d in [(203, 3001, 3), (201, 5003, 41), (2, 1001, 41)]:
        x, y = (against_guard_pages(random.standard_normal((rows, d), np.float32), at_end=True) for rows in (n, m))
        exact = cdist(x, y)
        values, indices = nf.knn(x, y, k=5)
        np.testing.assert_allclose(values, np.sort(exact)[:, :5], rtol=1e-5)
        np.testing.assert_allclose(values, np.take_along_axis(exact, indices, 1), rtol=1e-5)


def check_logsumexp():
    random = np.random.default_rng(0)
    for n, m, d in [(2, 1, 2), (37, 13, 7), (3, 2101, 3), (401, 419, 5)]:
        arrays = [np.asarray(random.standard_normal(shape), np.float32) for shape in ((n, d), (m, d), (), (m,))]
        forms = ((array.shape, array.dtype) for array in arrays)
        job = plan_logsumexp(framework, named_measure(None, {}), *forms, "float64").job
        expected = LOGSUMEXP_OF_FOUR.expected([array.astype(np.float64) for array in arrays], {})
        out, residual = logsumexp.forward(job, *arrays, True)
        found = logsumexp.backward(job, *arrays, residual, expected.upstream.astype(np.float32), (True,) * 4)
        for actual, wanted in zip((out, *found), (expected.values, *expected.gradients), strict=True):
            wanted.check(actual.astype(np.float64), "float32")


if __name__ == "__main__":
    check_ragged_sizes("float32", metric="euclidean")
    check_ragged_sizes("float16", metric="cosine")
    check_ragged_sizes("float64", metric="minkowski", p=1.7)
    check_every_half()
    check_search()
    check_logsumexp()
    print(host.VECTOR_BYTES)
