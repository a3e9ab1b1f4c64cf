"""Calls from several threads and forked processes, and the user's limit on threads."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import nearfar as nf
from nearfar.engines.cpu import threads

X, Y = np.random.default_rng(0).standard_normal((2, 500, 96), np.float32)


def values_and_gradients(_=None):
    x, y = (torch.tensor(one, requires_grad=True) for one in (X, Y))
    results = nf.cdist(x, y), nf.cosine_similarity(x, y), nf.vector_norm(x)
    return [*results, *torch.autograd.grad([one.sum() for one in results], (x, y))]


def test_concurrent_callers_get_the_same_bits():
    alone = values_and_gradients()
    with ThreadPoolExecutor(6, initializer=torch.set_num_threads, initargs=[torch.get_num_threads()]) as callers:
        for results in callers.map(values_and_gradients, range(30)):
            assert all(map(torch.equal, results, alone))


def test_a_call_releases_the_interpreter():
    x = np.ones((1500, 512), np.float32)
    nf.cdist(x[:2], x[:3])
    started, finished = threading.Event(), threading.Event()
    caller = threading.Thread(target=lambda: (started.set(), nf.cdist(x, x[::-1]), finished.set()))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(100)  # so that this thread runs only if the caller lets go
    try:
        caller.start()
        started.wait()
        ran_meanwhile = not finished.is_set()
        caller.join()
    finally:
        sys.setswitchinterval(interval)
    assert ran_meanwhile


class Distances(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return nf.cdist(X + index, Y), nf.cdist(torch.tensor(X + index), torch.tensor(Y)), threads.team_size(1e12)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning", "ignore:This DataLoader will create")
def test_forked_loader_workers_after_use():
    expected = [Distances()[index][0] for index in range(4)]
    loader = torch.utils.data.DataLoader(Distances(), None, num_workers=2, multiprocessing_context="fork", timeout=120)
    for wanted, (from_arrays, from_tensors, team_size) in zip(expected, loader, strict=True):
        np.testing.assert_allclose(from_arrays, wanted, rtol=2e-5)
        assert torch.equal(from_arrays, from_tensors)
        assert team_size == 1


@pytest.mark.parametrize("first", ["pass", "import torch; torch.ones(1 << 20).exp()"], ids=["own pool", "openmp"])
def test_a_forked_child_uses_threads_of_its_own(python, first):
    script = f"""
        import os, signal, threading
        {first}
        import numpy as np
        import nearfar as nf

        x = np.random.default_rng(0).standard_normal((900, 64), np.float32)
        expected = nf.cdist(x)
        if os.fork() == 0:
            signal.alarm(120)
            print((nf.cdist(x) == expected).all(), threading.active_count(), flush=True)
            os._exit(0)
        os.wait()
    """
    assert python(script, OMP_NUM_THREADS="2") == "True 2"


@pytest.mark.parametrize("limit", [1, 3])
def test_own_pool_keeps_to_omp_num_threads_with_several_callers(python, limit):
    script = """
        import threading
        from concurrent.futures import ThreadPoolExecutor
        import numpy as np
        import nearfar as nf

        x = np.random.default_rng(0).standard_normal((900, 64), np.float32)
        expected = nf.cdist(x)
        with ThreadPoolExecutor(4) as callers:
            assert all(callers.map(lambda _: (nf.cdist(x) == expected).all(), range(40)))
        print(1 + sum(thread.name == "nearfar" for thread in threading.enumerate()))
    """
    assert python(script, OMP_NUM_THREADS=str(limit)) == str(limit)


@pytest.mark.parametrize("limit", [1, 5])
def test_torch_set_num_threads_is_followed(limit, monkeypatch):
    sizes, run, before = [], threads.run, torch.get_num_threads()
    monkeypatch.setattr(threads, "run", lambda kernel, size, *rest: (sizes.append(size), run(kernel, size, *rest)))
    expected = values_and_gradients()
    sizes.clear()
    torch.set_num_threads(limit)
    try:
        torch.testing.assert_close(values_and_gradients(), expected, rtol=1e-4, atol=1e-3)
    finally:
        torch.set_num_threads(before)
    assert max(sizes) == limit
