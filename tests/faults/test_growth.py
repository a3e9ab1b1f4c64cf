"""Memory does not grow with the number of calls. Run as a script, this makes over 100,000 of each kind."""

import ctypes
import gc
import itertools
import platform
import sys

import numpy as np
import pytest
import torch

import nearfar as nf
from nearfar.frameworks.caching import REMEMBERED_CALLS

VALUES = np.random.default_rng(0).standard_normal((2, 64, 64), np.float32)


def backward(operator):
    return lambda x, y, p: operator(torch.tensor(x, requires_grad=True), torch.tensor(y), p=p).sum().backward()


CALLS = [
    lambda x, y, p: nf.paired(x, y, p=p),
    lambda x, y, p: nf.cdist(x, y, p=p),
    lambda x, y, p: nf.knn(x, y, p=p, k=2),
    lambda x, y, p: nf.radius(x, y, p=p, r=1),
    backward(nf.paired),
    backward(nf.cdist),
]
# In this many changing calls, each cache of plans is filled afresh a whole number of times.
PERIOD = len(CALLS) * REMEMBERED_CALLS


class MallocCounts(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in "a b c d mapped e f in_use g h".split()]  # noqa: SIM905


def in_use():
    """Python's small objects, and the bytes from `malloc`, where arrays, tensors and kernels get theirs."""
    getattr(sys, "_clear_internal_caches", sys._clear_type_cache)()  # they fill slowly with attributes' names
    gc.collect()
    counts = ctypes.CFUNCTYPE(MallocCounts)(("mallinfo2", ctypes.CDLL(None)))()
    return np.array([sys.getallocatedblocks(), counts.mapped + counts.in_use])


def growth(arguments, warming, count):
    def run(count):
        for call, (n, d, p) in zip(itertools.islice(itertools.cycle(CALLS), count), arguments, strict=False):
            call(*VALUES[:, :n, :d], p)
        return in_use()

    before = run(warming)
    return run(count) - before


def fixed():
    return itertools.repeat((7, 5, 1.7))


def changing():
    return ((6 + i % 11, 3 + i % 13, 1.7 + i * 1e-6) for i in itertools.count())


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="asks glibc's allocator")
@pytest.mark.parametrize(("arguments", "warming"), [(fixed, 600), (changing, 2 * PERIOD)])
def test_memory_stays_level(arguments, warming):
    """One object, or one least allocation, lost by one kind of call would be 1000 objects or 32,000 bytes."""
    objects, byte_count = growth(arguments(), warming, PERIOD)
    assert objects < 500
    assert byte_count < 30_000


if __name__ == "__main__":
    for arguments in (fixed, changing):
        print(arguments.__name__, "objects and bytes gained:", growth(arguments(), 3 * PERIOD, 17 * PERIOD))
