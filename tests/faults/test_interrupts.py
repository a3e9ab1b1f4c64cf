"""Ctrl-C and other signals during a call."""

import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs interval timers")


def test_long_calls_stop_on_every_kind_of_team(python):
    script = Path(__file__).with_name("long_calls.py")
    assert python(script, OMP_NUM_THREADS="3", OMP_WAIT_POLICY="PASSIVE").splitlines() == ["pool", "openmp", "alone"]


def test_a_handler_that_returns_lets_the_call_finish(python):
    script = """
        import signal, sys, threading
        import numpy as np
        import nearfar as nf

        x = np.random.default_rng(0).standard_normal((300, 64), np.float32)
        small, inside = nf.cdist(x, p=1.7), []

        def handler(*_):
            inside.append((nf.cdist(x, p=1.7) == small).all())
            signal.setitimer(signal.ITIMER_REAL, 0.01)

        signal.signal(signal.SIGALRM, handler)
        repeats = 16
        while len(inside) < 3:  # without the kernel's help, a handler would run once or twice in a call
            inside.clear()
            long_rows, repeats = np.tile(x, repeats), 2 * repeats
            signal.setitimer(signal.ITIMER_REAL, 0.01)
            found = nf.cdist(long_rows, p=1.7)
            signal.setitimer(signal.ITIMER_REAL, 0)
            np.testing.assert_allclose(found, small * (repeats / 2) ** (1 / 1.7), rtol=2e-5)
        print(all(inside))
    """
    assert python(script, OMP_NUM_THREADS="2") == "True"


def test_ctrl_c_during_a_compilation_is_neither_lost_nor_harmful(python, tmp_path):
    script = """
        import os, signal, threading
        import numba.core.event
        import numpy as np
        import nearfar as nf

        has_noticed = threading.Event()

        class Interrupting(numba.core.event.Listener):
            def on_start(self, event):
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                has_noticed.wait()

            def on_end(self, event):
                pass

        signal.signal(signal.SIGINT, signal.default_int_handler)
        numba.core.event.register("numba:compile", Interrupting())
        try:
            nf.paired([1.0, 2.0], [3.0, 4.0], "dot")
        except KeyboardInterrupt:
            has_noticed.set()
            print(nf.paired([1.0, 2.0], [3.0, 4.0], "dot"))
    """
    assert python(script, NUMBA_CACHE_DIR=str(tmp_path)) == "11.0"
