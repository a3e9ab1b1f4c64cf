"""What streaming a file, a progress bar and Dask cost, beside one call on arrays in memory. Needs Linux."""

import argparse
import contextlib
import io
import os
import re
import resource
import tempfile
import time
import tracemalloc
import uuid
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import dask
import dask.array as da
import numpy as np
from distributed import Client, LocalCluster, wait

import nearfar as nf
from benchmarks.harness import duration, print_table, race

_FILE_ITEMS, _CAP_BYTES = 1 << 30, 384 << 20
# Queries, the file as a corpus, and the search. Any layout of normal numbers is normal numbers.
_STREAMED = {
    "knn 1000 x 8M x 128": (1000, (1 << 23, 128), "C", partial(nf.knn, k=10)),
    "knn 1 x 8M x 128": (1, (1 << 23, 128), "C", partial(nf.knn, k=10)),
    "radius 1000 x 8M x 128": (1000, (1 << 23, 128), "C", partial(nf.radius, r=11)),
    "knn 1000 x 2M x 128, Fortran order": (1000, (1 << 21, 128), "F", partial(nf.knn, k=10)),
    "knn 100k x 16M x 3": (100_000, (1 << 24, 3), "C", partial(nf.knn, k=10)),
}


def _normal(*shape: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng([*shape, seed]).standard_normal(shape, np.float32)


def _timed(call: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


@contextlib.contextmanager
def _capped() -> Iterator[None]:
    """Allocating more fails. The kernel's cache of a file, which it may drop at any time, does not count."""
    held = int(re.search(r"VmData:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024
    before = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (held + _CAP_BYTES, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


def _allocated(call: Callable[[], Any]) -> tuple[float, Any, int]:
    tracemalloc.start()
    try:
        return *_timed(call), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def _file_lines(file: Any, match: str) -> Iterator[list[str]]:
    for seed in range(os.fstat(file.fileno()).st_size >> 26, _FILE_ITEMS >> 24):
        file.write(_normal(1 << 24, seed=seed))
    file.flush()
    for name, (n, shape, order, search) in _STREAMED.items():
        if not re.search(match, name):
            continue
        queries, corpus = _normal(n, shape[1]), np.memmap(file, np.float32, "r", shape=shape, order=order)
        search(queries, corpus[:200_000])  # compiles
        corpus.ravel(order)[::1024].max()  # reads the file into the page cache
        with _capped():
            seconds, found, peak = _allocated(partial(search, queries, corpus))
        whole_seconds, expected, whole_peak = _allocated(partial(search, queries, np.array(corpus)))
        assert all(np.array_equal(*pair) for pair in zip(found, expected, strict=True))
        sizes = [f"{size / 2**20:.0f}" for size in (corpus.nbytes, peak, whole_peak)]
        yield [name, sizes[0], duration(seconds), sizes[1], duration(whole_seconds), sizes[2]]


def _files(options: argparse.Namespace) -> None:
    columns = "Work", "Corpus MiB", "From the file", "Peak MiB", "In memory", "Peak MiB"
    with open(options.file, "ab+") if options.file else tempfile.TemporaryFile() as file:
        print_table(columns, _file_lines(file, options.match))


def _progress_line(n: int, m: int, d: int) -> list[str]:
    call = partial(nf.knn, _normal(n, d, seed=1), _normal(m, d), k=10)
    with contextlib.redirect_stderr(io.StringIO()):
        call(progress=True)
        plain, shown = race({"plain": call, "shown": partial(call, progress=True)}).values()
    return [f"knn {n} x {m} x {d}", duration(plain), duration(shown), f"{shown / plain:.2f}x"]


def _progress(options: argparse.Namespace) -> None:
    shapes = (1000, 1_000_000, 128), (10_000, 100_000, 128), (500_000, 500_000, 3)
    print_table(("Work", "Plain", "With a bar", "Cost"), (_progress_line(*shape) for shape in shapes))


def _dask_lines(client: Client, match: str) -> Iterator[list[str]]:
    """The rows are already on the workers, and results stay there."""
    rows, few = _normal(1 << 20, 128), _normal(1000, 128)

    @cache
    def scattered(count: int, height: int) -> da.Array:
        blocks = client.scatter([rows[start : start + height] for start in range(0, count, height)], hash=False)
        return da.concatenate([da.from_delayed(block, (height, 128), rows.dtype) for block in blocks]).persist()

    works = {
        "knn 1000 x 1M x 128, 8 blocks": (rows, 1 << 17, lambda x: nf.knn(few, x, k=10)),
        "knn 1000 x 1M x 128, 64 blocks": (rows, 1 << 14, lambda x: nf.knn(few, x, k=10)),
        "knn of 32k x 128 in itself, 2 blocks": (rows[: 1 << 15], 1 << 14, partial(nf.knn, k=10)),
        "cdist of 8k x 128 with itself, 2 blocks": (rows[: 1 << 13], 1 << 12, nf.cdist),
        "paired 1M x 128 with one row, 8 blocks": (rows, 1 << 17, lambda x: nf.paired(x, few[0])),
        "vector_norm of all of 1M x 128, 8 blocks": (rows, 1 << 17, nf.vector_norm),
    }
    for name, (x, height, call) in works.items():
        if not re.search(match, name):
            continue
        local = da.from_array(x, (height, -1), name=False)
        remote = scattered(len(x), height)
        calls = {
            "one call": partial(call, x),
            "threads": lambda call=call, x=local: _persisted(call(x), scheduler="threads"),
            "cluster": lambda call=call, x=remote: wait(_persisted(call(_renamed(x)))),
        }
        for warm in calls.values():
            warm()
        alone, *others = race(calls, 0.04, 2).values()
        yield [name, duration(alone), *(f"{duration(seconds)} ({seconds / alone:.2f}x)" for seconds in others)]


def _persisted(result: Any, **options: Any) -> tuple[Any, ...]:
    """As a plain tuple, since `wait` finds nothing to wait for in a named one."""
    return dask.persist(*(result if isinstance(result, tuple) else [result]), **options)


def _renamed(x: da.Array) -> da.Array:
    """Or the cluster would know the keys of a repeated call, and might still have its results."""
    return x.map_blocks(np.asarray, name=f"rows-{uuid.uuid4().hex}", meta=np.empty((0, 0), x.dtype))


def _dask(options: argparse.Namespace) -> None:
    nf.vector_norm(_normal(1 << 20))  # reads the thread limit, before a local cluster sets OMP_NUM_THREADS to 1
    loopback = {"host": "127.0.0.1", "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, dashboard_address=None, **loopback) as cluster,
        Client(cluster) as client,
    ):
        print_table(("Work", "One call", "Dask's threads", "Two worker processes"), _dask_lines(client, options.match))


GROUPS = {"files": _files, "progress": _progress, "dask": _dask}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.large_data", description=__doc__)
    parser.add_argument("--group", choices=GROUPS, action="append", help="only these tables")
    parser.add_argument("--match", default="", help="only the rows in whose names this regular expression is found")
    parser.add_argument("--file", help="keep the 4 GiB of numbers at this path between runs")
    options = parser.parse_args()
    for group in options.group or GROUPS:
        GROUPS[group](options)
