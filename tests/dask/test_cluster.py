"""Two worker processes on loopback, one of which is killed in the middle of a search."""

import os
import signal
import time

import dask.array as da
import numpy as np
from distributed import Client, LocalCluster

import nearfar as nf
from nearfar.testing.search_calls import assert_same_bits


def test_a_search_outlives_a_worker(tmp_path):
    rows = np.random.default_rng(0).integers(8, size=(1200, 3)).astype(np.float32)
    gate = tmp_path / "gate"

    def held(block, block_id=None):
        """The last block keeps its worker waiting, so the search cannot end before that worker does."""
        if block_id[0] == 5 and not gate.exists():
            (tmp_path / "draft").write_text(str(os.getpid()))
            (tmp_path / "draft").rename(gate)
            time.sleep(600)
        return block

    x = da.from_array(rows, (200, 3)).map_blocks(held, meta=rows[:0, :0])
    lazy = *nf.knn(x, k=7), nf.cdist(x), nf.vector_norm(x), nf.paired(x, rows[0])
    expected = *nf.knn(rows, k=7), nf.cdist(rows), nf.vector_norm(rows), nf.paired(rows, rows[0])
    options = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": tmp_path}
    options["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0"}  # it serves HTTP even without a dashboard
    with (
        LocalCluster(n_workers=2, threads_per_worker=2, **options) as cluster,
        Client(cluster) as client,
    ):
        workers, futures = set(client.run(os.getpid).values()), client.compute(lazy)
        deadline = time.monotonic() + 600
        while not (gate.exists() and holds_neighbours(client, int(gate.read_text()))):
            assert time.monotonic() < deadline
            time.sleep(0.1)
        victim = int(gate.read_text())
        assert len(workers - {os.getpid()}) == 2
        assert victim in workers
        assert not any(future.done() for future in futures)
        os.kill(victim, signal.SIGKILL)
        found = client.gather(futures)
    assert_same_bits(found[:2], expected[:2])
    for one, other in zip(found[2:], expected[2:], strict=True):
        np.testing.assert_allclose(one, other, rtol=1e-6, atol=0)


def holds_neighbours(client, pid):
    """Whether that worker has results of the search, which will be lost with it."""
    held = client.run(lambda dask_worker: (os.getpid(), any("knn" in str(key) for key in list(dask_worker.data))))
    return (pid, True) in held.values()
