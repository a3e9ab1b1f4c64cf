"""A result that memory cannot hold is refused before it is begun."""

import math
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import nearfar as nf
from nearfar.compat import torch as drop_ins
from nearfar.engines import host_memory, refusals
from nearfar.engines.cpu import all_pairs
from nearfar.engines.job import Job
from nearfar.metrics.catalogue import METRICS
from nearfar.metrics.definition import Params

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's accounts of memory")

MIB = 1 << 20
POINTS = np.zeros((1 << 21, 1), np.float32)
# Each call, the size of its result, and what the message suggests.
HUGE = {
    "cdist": (lambda x: nf.cdist(x, x[:]), "4,398,046,511,104 values", "knn, radius, chamfer and logsumexp"),
    "pdist": (nf.pdist, "2,199,022,206,976 values", "knn"),
    "broadcast": (lambda x: nf.cosine_similarity(x[:, None], x[None]), "4,398,046,511,104 values", "knn"),
    "knn": (lambda x: nf.knn(x, k=10**6), "1,000,000 neighbours for each of 2,097,152 queries", "fewer neighbours"),
    "index": (lambda x: nf.Index(x[:9]).knn(x, k=10**6), "1,000,000 neighbours", "radius"),
}


@pytest.mark.parametrize("engine", ["cpu", "portable"])
@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy, jnp.asarray], ids=["numpy", "torch", "jax"])
@pytest.mark.parametrize("name", HUGE)
def test_the_message_gives_the_size_and_another_way(name, convert, engine):
    call, size, advice = HUGE[name]
    with nf.engine(engine), pytest.raises(MemoryError, match=rf"{size}.* needs [\d.]+ TiB .* is available: .*{advice}"):
        call(convert(POINTS))


@pytest.mark.parametrize("engine", ["cpu", "portable"])
def test_logsumexp_of_batches_that_broadcast(engine):
    with nf.engine(engine), pytest.raises(MemoryError, match=r"4,398,046,511,104 values .* a block of the rows"):
        nf.logsumexp(POINTS[:, None, None], POINTS[:, None], "dot", scale=1)


def test_views_transforms_and_drop_ins():
    points, view = torch.from_numpy(POINTS), np.broadcast_to(np.float32(1), (1 << 22, 1 << 20, 1))
    leaf = torch.ones(1, requires_grad=True)
    batches = points[: 1 << 14].expand(1 << 14, -1, -1)
    for call in (
        lambda: nf.vector_norm(view, axis=-1),
        lambda: nf.Index(view),
        lambda: nf.Index(leaf.expand(view.shape)),
        lambda: nf.paired(leaf.expand(view.shape), leaf),
        lambda: torch.vmap(nf.cdist)(batches),
        lambda: jax.jit(nf.cdist)(POINTS),
        lambda: drop_ins.cdist(points, points),
    ):
        with pytest.raises(MemoryError, match="4,398,046,511,104 values"):
            call()


def test_tensors_without_memory_are_not_refused():
    assert nf.cdist(torch.empty(POINTS.shape, device="meta")).shape == (1 << 21, 1 << 21)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Writes the files of a machine that has 10 GiB available and 1 GiB of swap."""

    def write(files):
        meminfo = "MemTotal: 99999999 kB\nMemAvailable:   10485760 kB\nSwapFree: 1048576 kB\nHugePages_Free: 0"
        for name, content in ({"proc/meminfo": meminfo} | files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    monkeypatch.setattr(host_memory, "ROOT", tmp_path)
    return write


def second_version(folder, limit, usage=500 * MIB):
    statistics = f"anon 1\nactive_file {30 * MIB}\ninactive_file {70 * MIB}"
    files = {"memory.max": limit, "memory.current": usage, "memory.stat": statistics}
    return {f"sys/fs/cgroup/{folder}/{name}": content for name, content in files.items()}


def first_version(folder, limit):
    statistics = f"active_file 0\ninactive_file 0\ntotal_active_file {30 * MIB}\ntotal_inactive_file {70 * MIB}"
    files = {"memory.limit_in_bytes": limit, "memory.usage_in_bytes": 500 * MIB, "memory.stat": statistics}
    return {f"sys/fs/cgroup/memory/{folder}/{name}": content for name, content in files.items()}


GROUPS = {
    "no limit": ("0::/job", second_version("job", "max"), 11 << 10),
    "own limit": ("0::/job", second_version("job", 1000 * MIB), 600),
    "a parent's limit": ("0::/job/step", second_version("job/step", 900 * MIB) | second_version("job", 700 * MIB), 300),
    "over the limit": ("0::/", second_version("", 300 * MIB), 0),
    "first version": ("5:cpu,cpuacct:/a\n4:memory:/job\n0::/", first_version("job", 1000 * MIB), 600),
    "first version without a limit": ("4:memory:/job", first_version("job", 9223372036854771712), 11 << 10),
    "a container's view": ("4:memory:/docker/abc", first_version("", 1000 * MIB), 600),
}


@pytest.mark.parametrize("case", GROUPS)
def test_control_groups(machine, case):
    membership, files, mebibytes = GROUPS[case]
    machine({"proc/self/cgroup": membership} | files)
    assert host_memory.available_bytes() == mebibytes * MIB


def test_a_machine_that_says_nothing_sets_no_limit(machine):
    assert host_memory.available_bytes() == math.inf


def test_copies_and_matches_count_against_a_limit(machine, monkeypatch):
    monkeypatch.setattr(refusals, "LEAST_CHECKED_BYTES", 64 * MIB)
    machine({"proc/self/cgroup": "0::/"} | second_version("", 480 * MIB))
    x = POINTS[:4096]
    assert nf.cdist(x).nbytes == 64 * MIB
    with pytest.raises(MemoryError, match=r"needs 96\.0 MiB of memory, and 80\.0 MiB is available"):
        nf.cdist(x, dtype="float16")
    with pytest.raises(MemoryError, match=r"needs 128\.0 MiB"):
        nf.paired(x[None], x[:, None])
    with nf.engine("portable"), pytest.raises(MemoryError, match=r"at least [\d,]+ matches .* narrow r"):
        nf.radius(x, r=1)
    with pytest.raises(MemoryError, match="at least 16,773,120 matches"):
        nf.radius(x, r=1)
    with pytest.raises(MemoryError, match=r"at least 8,[\d,]{7} matches"):
        nf.radius(POINTS[:100_000], r=1, max_matches=10**15)


def test_a_result_that_is_already_allocated_need_not_fit_the_limit_twice(monkeypatch):
    job = Job("all_pairs", METRICS["euclidean"], Params(), (8192, 1), None, "float32", None, "float32", (8192, 8192))
    monkeypatch.setattr(host_memory, "can_allocate", lambda byte_count: False)
    with pytest.raises(MemoryError):
        all_pairs.forward(job, POINTS[:8192], None, False)
    into = [np.empty(job.out_shape, np.float32)]
    assert np.may_share_memory(all_pairs.forward(job, POINTS[:8192], None, False, into)[0], into[0])


def test_small_results_ask_nothing(monkeypatch):
    monkeypatch.delattr(refusals, "host_memory")
    x = POINTS[:1000]
    assert nf.cdist(x).shape == (1000, 1000)
    assert nf.paired(POINTS, POINTS).shape == POINTS.shape[:1]
    assert nf.knn(x, k=9).indices.shape == (1000, 9)
    assert len(nf.radius(x, r=1).values) == 999_000


def test_a_limit_on_the_address_space(python):
    script = """
        import mmap, resource
        import numpy as np
        import nearfar as nf

        x = np.zeros((8192, 1), np.float32)
        nf.cdist(x[:99])
        size = int(open("/proc/self/statm").read().split()[0]) * mmap.PAGESIZE
        resource.setrlimit(resource.RLIMIT_AS, (size + (200 << 20), resource.RLIM_INFINITY))
        try:
            nf.cdist(x)
        except MemoryError as error:
            print(error, nf.cdist(x[:4096]).shape)
    """
    printed = python(script)
    assert "256.0 MiB of memory, which is more than this process may allocate: nearfar.knn" in printed
    assert printed.endswith("(4096, 4096)")


def test_a_kernel_that_gets_no_heap_raises(python):
    script = """
        import ctypes, resource
        import numpy as np
        import nearfar as nf

        x = np.ones((9, 9), np.float32)
        nf.paired(x, x)
        limits, allocate = resource.getrlimit(resource.RLIMIT_AS), ctypes.CDLL(None).malloc
        resource.setrlimit(resource.RLIMIT_AS, (0, limits[1]))
        while allocate(40_000):  # less than the kernel wants, and more than anything else does
            pass
        try:
            nf.paired(x, x)
        except MemoryError as error:
            resource.setrlimit(resource.RLIMIT_AS, limits)
            print(repr(error), nf.paired(x, x).any())
    """
    assert python(script) == "MemoryError() False"
