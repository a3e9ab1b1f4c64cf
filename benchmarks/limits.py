"""What this machine can do at best, measured with bare kernels on all threads."""

from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch

from benchmarks.harness import race
from nearfar.engines.cpu import host, threads
from nearfar.engines.cpu.flow import Variable, loop
from nearfar.engines.cpu.kernel import ARRAY_COUNT, Call, compiled, encode_plan
from nearfar.metrics.definition import Params

_TASKS, _STEPS, _SUMS = 64, 200_000, 12
# Beyond this no cache helps; below the other, a call's fixed cost would hide the rate.
_MOST_BYTES, _LEAST_BYTES = 512 << 20, 4 << 20


class _Stream(NamedTuple):
    task_items: Any


def _multiply_add(call: Call) -> None:
    values = call.arrays[0].holding("float32")
    for _ in call.tasks():
        factor, sums = values.load(), [Variable((values + i).load()) for i in range(_SUMS)]
        for _ in loop(0, _STEPS):
            for total in sums:
                total.value = total.value * factor + factor
        (values + 64).store(sum(total.value for total in sums))


def _read(call: Call) -> None:
    x, y, out = (array.holding("float32") for array in call.arrays[:3])
    (length,), _ = call.fields(_Stream)
    for task in call.tasks():
        sums = [Variable(x.load()) for _ in range(4)]
        for k in loop(task * length, (task + 1) * length, len(sums) * x.lanes):
            for i, total in enumerate(sums):
                total.value += (x + (k + i * x.lanes)).load() * (y + (k + i * x.lanes)).load()
        out.store(sum(total.value for total in sums))


def _fastest(*calls: Any) -> float:
    for call in calls:
        call()
    return min(race({str(i): call for i, call in enumerate(calls)}).values())


def _run(write: Any, fields: tuple[int, ...], *arrays: np.ndarray) -> Any:
    plan, unused = encode_plan(_TASKS, Params(), fields), [None] * (ARRAY_COUNT - len(arrays))
    return partial(threads.run, compiled(write), torch.get_num_threads(), 0, plan, *arrays, *unused)


@cache
def flops_per_second() -> float:
    """In float32."""
    flops = 2 * _TASKS * _STEPS * _SUMS * host.lane_count("float32")
    return flops / _fastest(_run(_multiply_add, (), np.full(128, 0.5, np.float32)))


def bytes_per_second(byte_count: int = _MOST_BYTES) -> float:
    """The rate at which this much data is read again and again, from whichever cache holds it."""
    task_items = min(max(byte_count, _LEAST_BYTES), _MOST_BYTES) // (8 * _TASKS) // 64 * 64
    x, y = np.random.default_rng(0).random((2, _TASKS * task_items), np.float32)
    kernel = _run(_read, (task_items,), x, y, np.empty(64, np.float32))
    return 2 * x.nbytes / _fastest(kernel, partial(torch.dot, torch.from_numpy(x), torch.from_numpy(y)))


def least_seconds(flops: float, byte_count: int, dtype: str) -> float:
    return max(byte_count / bytes_per_second(byte_count), flops * (1 + (dtype == "float64")) / flops_per_second())
