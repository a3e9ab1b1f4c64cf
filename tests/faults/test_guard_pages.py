"""No kernel touches memory beyond its inputs, results or scratch: each lies against a page that kills the process.

Run as a script, this goes through every metric and type, and guards the kernels' own buffers too.
"""

import ctypes
import itertools
import math
import mmap
import sys
from contextlib import ExitStack, contextmanager
from unittest import mock

import numpy as np
import pytest
import torch

import nearfar as nf
from nearfar.engines.cpu import host, kernel, kernel_cache, memory, threads
from nearfar.engines.cpu.registers import INDEX
from nearfar.testing.metrics import FITTED_METRICS, METRICS

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="protects pages with mprotect")

# They reach every remainder, each forward method, rows cut into pieces, the tree, and the byte screen.
SIZES = [
    (1, 1, 1),
    (2, 35, 3),
    (37, 13, 7),
    (3, 301, 131),
    (101, 99, 33),
    (13, 17, 2101),
    (203, 3001, 2),
    (131, 4001, 17),
]


def guarded(shape, dtype, at_end, unused=0):
    """Filled with NaN or -1. The last `unused` bytes may lie on the guard page itself."""
    byte_count, page = math.prod(np.ravel(shape).tolist()) * np.dtype(dtype).itemsize, mmap.PAGESIZE
    whole = np.frombuffer(mmap.mmap(-1, (byte_count // page + 3) * page), np.uint8)
    whole.fill(255)
    for address in (whole.ctypes.data, whole[-page:].ctypes.data):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(address), ctypes.c_size_t(page), 0) == 0
    start = len(whole) - page - byte_count + unused if at_end else page
    return whole[start : start + byte_count].view(dtype).reshape(shape)


@contextmanager
def everywhere(original, replacement):
    with ExitStack() as patches:
        for name, module in list(sys.modules.items()):
            if name.startswith("nearfar.engines.cpu") and getattr(module, original.__name__, None) is original:
                patches.enter_context(mock.patch.object(module, original.__name__, replacement))
        yield


class GuardedNumPy:
    def __init__(self, at_end):
        self.at_end = at_end

    def __getattr__(self, name):
        return getattr(np, name)

    def empty(self, shape, dtype=float):
        return guarded(shape, dtype, self.at_end)

    def zeros(self, shape, dtype=float):
        fresh = self.empty(shape, dtype)
        fresh.fill(0)
        return fresh


@contextmanager
def guarding(at_end):
    """One thread does the tasks that were planned for three, so that its scratch is both the first and the last."""

    def scratch_array(team_size, byte_count):
        return guarded(byte_count + host.CACHE_LINE, np.uint8, at_end, unused=host.CACHE_LINE)

    run = threads.run
    with ExitStack() as patches:
        patches.enter_context(everywhere(kernel.scratch_array, scratch_array))
        patches.enter_context(mock.patch.object(threads, "run", lambda kernel, _, *rest: run(kernel, 1, *rest)))
        for name, module in list(sys.modules.items()):
            if name.startswith("nearfar.engines.cpu") and hasattr(module, "np"):
                patches.enter_context(mock.patch.object(module, "np", GuardedNumPy(at_end)))
        yield


def laid_out(values, layout, allocate):
    """A copy of a tensor whose first or last item is the first or last of its memory."""
    *rows, d = values.shape
    shape = {"dense": values.shape, "transposed": values.shape[::-1], "padded": (*rows, d + 3)}[layout]
    count = math.prod(shape) - 3 * (layout == "padded")
    flat = torch.from_numpy(allocate(count * values.itemsize, np.uint8)).view(values.dtype)
    strides = torch.empty(shape, device="meta").stride()
    return flat.as_strided(values.shape, strides[::-1] if layout == "transposed" else strides).copy_(values)


def reversed_rows(x):
    """PyTorch has no negative strides, and NumPy no bfloat16."""
    return x if x.dtype is torch.bfloat16 else x.detach().numpy()[::-1]


OPERATORS = {
    "paired": lambda x, y, **given: nf.paired(x[:1], y, **given),
    "paired reversed": lambda x, y, **given: nf.paired(reversed_rows(y), reversed_rows(y)[:1], **given),
    "cdist": nf.cdist,
    "cdist of one": lambda x, y, **given: nf.cdist(x, **given),
    "pdist": lambda x, y, **given: nf.pdist(x, **given),
    "knn": lambda x, y, **given: nf.knn(x, y, k=5, **given).values,
    "knn of many": lambda x, y, **given: nf.knn(reversed_rows(x), reversed_rows(y), k=71, **given).values,
    "index": lambda x, y, **given: nf.Index(y, **given).knn(x[:2], k=1).values,
    "radius": lambda x, y, **given: nf.radius(x, y, r=nf.paired(x[0], y[0], **given).item(), **given).values,
    "logsumexp": lambda x, y, **given: nf.logsumexp(x, y, scale=-0.5, bias=y[:, 0].float(), **given),
}


def results(operator, inputs, keywords, layout, allocate):
    x, y = (laid_out(one, layout, allocate).requires_grad_(one.is_floating_point()) for one in inputs)
    out = operator(x, y, **keywords)
    if not getattr(out, "requires_grad", False) or not out.numel():
        return [out]
    grad = laid_out(torch.ones_like(out), "dense", allocate)
    return [out, *torch.autograd.grad(out, (x, y), grad, allow_unused=True)]


def check(names, keywords_for, dtype, layouts):
    random = torch.Generator().manual_seed(0)
    for (n, m, d), layout in zip(SIZES, itertools.cycle(layouts)):
        inputs = [(torch.rand(count, d, generator=random) * 9 + 1).to(dtype) for count in (n, m)]
        inputs[1][-1] = inputs[0][0]  # an equal pair is redone singly
        for name in names:
            call = OPERATORS[name], inputs, keywords_for(d), layout
            with mock.patch.object(threads, "team_size", return_value=3):
                expected = results(*call, np.empty)
                for at_end in (False, True):
                    with guarding(at_end):
                        found = results(*call, GuardedNumPy(at_end).empty)
                    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", OPERATORS)
def test_each_operator(name):
    check([name], lambda d: {"metric": "euclidean"}, torch.float32, ["dense", "padded", "transposed"])


def guard_the_kernels_own_buffers(at_end):
    """Each gets one fixed address, so kernels can be neither kept nor shared among threads."""
    kept, run = [], threads.run

    def on_stack(type_name, *shape):
        kept.append(guarded(math.prod(shape) * host.ITEM_BYTES[type_name], np.uint8, at_end))
        return memory.Pointer(INDEX(kept[-1].ctypes.data).inttoptr(memory.BYTE_POINTER), type_name)

    kernel_cache.file_name = lambda *_: None
    threads.run = lambda kernel, _, *rest: run(kernel, 1, *rest)
    return everywhere(memory.on_stack, on_stack)


if __name__ == "__main__":
    types = ["float32", "float64", "float16", "bfloat16", "uint8", "int64", "int16"]
    rows = {name: lambda d, row=row: row.keywords for name, row in METRICS.items()}
    rows |= {name: row.keywords_for for name, row in FITTED_METRICS.items() if name != "mahalanobis"}
    with guard_the_kernels_own_buffers(at_end=True):
        for index, name in enumerate(sys.argv[1:] or rows):
            type_name, layouts = types[index % len(types)], ["dense", "padded", "transposed"] * 2
            check(OPERATORS, rows[name], getattr(torch, type_name), layouts[index % 3 :][:3])
            print(name, type_name, flush=True)
