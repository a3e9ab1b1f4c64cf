"""First calls from many threads, forks at awkward moments, small stacks, and threads that cannot start."""

import sys
import threading
import weakref
from pathlib import Path

import numpy as np
import pytest

import nearfar as nf
from nearfar.engines.cpu import kernel, numba_private, paired_kernels, threads

needs_fork = pytest.mark.skipif(sys.platform != "linux", reason="forks with threads running")


def test_eight_threads_make_their_first_call_at_once(python, tmp_path):
    script = """
        import sys, threading
        from concurrent.futures import ThreadPoolExecutor
        import numba.core.event
        import torch
        import nearfar as nf

        x, together = torch.ones(2000, 64), threading.Barrier(8)

        def first_call(index):
            together.wait()
            return float(nf.paired(*[x.numpy() if index % 2 else x] * 2, "dot").sum())

        sys.setswitchinterval(1e-5)
        with numba.core.event.install_recorder("numba:compile") as compilations, ThreadPoolExecutor(8) as callers:
            print(set(callers.map(first_call, range(8))), sum(event.is_start for _, event in compilations.buffer))
    """
    assert python(script, NUMBA_CACHE_DIR=str(tmp_path)) == "{128000.0} 1"


@needs_fork
def test_a_fork_while_another_thread_compiles_or_runs_a_kernel(python, tmp_path):
    script = """
        import os, signal, threading
        import numba.core.event
        import numpy as np
        import nearfar as nf

        has_begun, x = threading.Event(), np.ones((20_000, 64), np.float32)

        class Announcing(numba.core.event.Listener):
            def on_start(self, event):
                has_begun.set()

            def on_end(self, event):
                pass

        def keep_calling():
            while True:
                nf.paired(x, x, "dot")
                has_begun.set()

        numba.core.event.register("numba:compile", Announcing())
        threading.Thread(target=keep_calling, daemon=True).start()
        for _ in range(5):
            has_begun.wait()
            if os.fork() == 0:
                signal.alarm(120)
                os._exit(int(nf.paired(x[1:], x[1:], "dot").mean()))
            print(os.waitstatus_to_exitcode(os.wait()[1]))
            has_begun.clear()
    """
    assert python(script, NUMBA_CACHE_DIR=str(tmp_path), OMP_NUM_THREADS="2").split() == ["64"] * 5


def test_spawned_processes_and_exit_handlers_after_use(python):
    script = """
        import atexit, multiprocessing
        import numpy as np
        import nearfar as nf

        x = np.random.default_rng(0).standard_normal((900, 64), np.float32)
        expected = nf.cdist(x)
        with multiprocessing.get_context("spawn").Pool(1) as workers:
            print((workers.apply(nf.cdist, [x]) == expected).all())
        atexit.register(lambda: print(nf.paired(x, x, p=1.7).any()))
    """
    assert python(script, OMP_NUM_THREADS="2").split() == ["True", "False"]


def test_threads_with_the_smallest_stack(python):
    script = f"""
        import platform, runpy, threading
        from concurrent.futures import ThreadPoolExecutor
        calls = runpy.run_path({str(Path(__file__).with_name("long_calls.py"))!r})
        nf, x = calls["nf"], calls["rows"](20_000, 64)

        def call_each():
            for name, (call, *_) in calls["CALLS"].items():
                call(*calls["INPUTS"][name][0])
            return nf.cosine_similarity(x, x).min()

        threading.stack_size(32 << 10 if platform.machine() == "x86_64" else 128 << 10)
        with ThreadPoolExecutor(1) as caller:
            print(round(caller.submit(call_each).result(), 4), threading.stack_size() <= 128 << 10)
    """
    assert python(script, OMP_NUM_THREADS="2") == "1.0 True"


def test_a_first_call_while_numba_compiles_on_the_same_thread():
    with numba_private.compiler_lock:
        assert kernel.compiled.__wrapped__(paired_kernels.convert, "float64", "float32")


@pytest.fixture
def own_pool(monkeypatch):
    pool = threads._Pool()
    monkeypatch.setattr(threads, "_pool", lambda: pool)
    monkeypatch.setattr(threads, "_openmp_launcher", lambda: 0)
    monkeypatch.setattr(threads, "team_size", lambda cycles: 2)
    return pool


def test_calls_go_on_where_no_thread_can_start(own_pool, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    ran, x = [], np.ones((900, 64), np.float32)
    threads.apart(lambda: ran.append(threading.current_thread()))
    assert ran == [threading.current_thread()]
    assert (nf.cdist(x, 0 * x) == 8).all()
    assert own_pool.calls.empty()


def test_calls_that_wait_for_a_busy_helper_hold_no_arrays(own_pool):
    own_pool.size, x = 1, np.ones((900, 64), np.float32)
    result = weakref.ref(nf.cdist(x))
    assert own_pool.calls.qsize() == 1
    assert result() is None
