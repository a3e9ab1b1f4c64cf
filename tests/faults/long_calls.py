"""Interrupts calls that would take from a minute to days, in tasks that would each take seconds at least."""

import signal
import time

import numpy as np

import nearfar as nf
from nearfar.frameworks import numpy as framework
from nearfar.operators.measures import named_measure
from nearfar.operators.plans import plan_all_pairs

RANDOM = np.random.default_rng(0)
VALUES = RANDOM.random(11_000_000, np.float32)


def rows(*shape):
    """Overlapping windows of one array, which take no memory of their own."""
    return np.lib.stride_tricks.as_strided(VALUES[: sum(shape)], shape, [VALUES.itemsize] * len(shape))


def backward(x, y):
    measure = named_measure("cityblock", {})
    job = plan_all_pairs(framework, measure, x.shape, y.shape, x.dtype, y.dtype, False, None, "float64").job
    return framework.backward(job, x, y, None, rows(*job.out_shape), (True, True))[0]


def on_a_sphere(count):
    """Its centre is as near to every box as to any row."""
    points = RANDOM.standard_normal((count, 3), np.float32)
    return points / np.linalg.norm(points, axis=1, keepdims=True)


SPHERE = on_a_sphere(200_000)
# Each call, with the shapes of a small instance and of a huge one.
CALLS = {
    "cdist": (lambda x, y: nf.cdist(x, y, p=1.7), [(50, 9), (60, 9)], [(8000, 20_000), (8000, 20_000)]),
    "cdist of long rows": (lambda x, y: nf.cdist(x, y, p=1.7), [(2, 9), (3, 9)], [(99, 10**7), (99, 10**7)]),
    "backward": (backward, [(50, 9), (60, 9)], [(8, 10_000, 256), (8, 10_000, 256)]),
    "paired": (lambda x, y: nf.paired(x, y, p=1.7), [(50, 9), (50, 9)], [(10**5, 10**7), (10**5, 10**7)]),
    "knn": (lambda x, y: nf.knn(x, y, p=1.7, k=3)[0], [(50, 9), (60, 9)], [(1000, 999), (10**7, 999)]),
    "knn by bytes": (lambda x, y: nf.knn(x, y, k=3)[0], [(300, 64), (9000, 64)], [(10**6, 64), (10**5, 64)]),
    "knn in a tree": (lambda x, y: nf.knn(0 * x, SPHERE[: len(y)], k=3)[0], [(999, 3)] * 2, [(10**6, 3)] * 2),
    "logsumexp": (lambda x, y: nf.logsumexp(x, y, None, scale=1, p=1.7), [(50, 9)] * 2, [(99, 10**7), (99, 10**7)]),
    "radius": (lambda x, y: nf.radius(x, y, p=1.7, r=1)[0], [(50, 9), (60, 9)], [(1000, 999), (10**7, 999)]),
}
INPUTS = {name: [[rows(*shape) for shape in shapes] for shapes in sizes] for name, (_, *sizes) in CALLS.items()}


def interrupt_each():
    """Processor time is what counts, so that a busy machine makes no difference."""
    for name, (call, *_) in CALLS.items():
        small, huge = INPUTS[name]
        expected, start = call(*small), time.thread_time()
        signal.setitimer(signal.ITIMER_PROF, 0.15)
        try:
            call(*huge)
        except KeyboardInterrupt:
            assert time.thread_time() - start < 1, name
        else:
            raise AssertionError(f"{name} ran to its end")
        start = time.process_time()
        time.sleep(0.05)
        assert time.process_time() - start < 0.02, f"{name} left a thread at work"
        np.testing.assert_array_equal(call(*small), expected)


if __name__ == "__main__":
    signal.signal(signal.SIGPROF, signal.default_int_handler)
    interrupt_each()
    print("pool")
    import torch

    interrupt_each()
    print("openmp")
    torch.set_num_threads(1)
    interrupt_each()
    print("alone")
