"""The time to a first answer in a new process: with an empty kernel cache, and with a full one."""

import os
import subprocess
import sys
import tempfile

from benchmarks.harness import duration, print_table

_CALLS = {
    "cosine_similarity": "nf.cosine_similarity(x, y)",
    "cdist, Euclidean": "nf.cdist(x, y)",
    "cdist, cosine": "nf.cdist(x, y, 'cosine')",
    "cdist, p = 1.7": "nf.cdist(x, y, p=1.7)",
    "knn, with the byte screen": "nf.knn(x, np.tile(y, (30, 1)), k=5)",
}
_SCRIPT = """
import time
import numpy as np
import nearfar as nf
x, y = np.random.default_rng(0).standard_normal((2, 300, 64), np.float32)
start = time.perf_counter()
{}
print(time.perf_counter() - start)
"""


def _waits(call: str) -> list[str]:
    with tempfile.TemporaryDirectory() as cache:
        command, environment = [sys.executable, "-c", _SCRIPT.format(call)], os.environ | {"NUMBA_CACHE_DIR": cache}
        return [duration(float(subprocess.check_output(command, env=environment))) for _ in range(2)]


if __name__ == "__main__":
    print_table(("Call", "Compiling", "From the cache"), ([name, *_waits(call)] for name, call in _CALLS.items()))
