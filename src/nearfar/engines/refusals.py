"""Refuses, before any work is done, a result that the host's memory cannot hold."""

import math
from collections.abc import Sequence

import numpy as np

from nearfar.engines import host_memory
from nearfar.engines.job import Array, Job, Shape
from nearfar.engines.search import Search

# Asking takes 0.3 ms, and filling this much fifty times as long. Anything smaller is left to the allocator.
LEAST_CHECKED_BYTES = 128 << 20

_QUICKLY_COUNTED = 1 << 27
_INDEX_BYTES = 8
_ADVICE = {
    "all_pairs": (
        "nearfar.knn, radius, chamfer and logsumexp reduce the pairs without holding them; "
        "otherwise pass a block of rows at a time"
    ),
    "paired": "pass a block of the vectors at a time",
    "logsumexp": "pass a block of the rows of x, or of the batch, at a time",
    "knn": "ask for fewer neighbours, pass a block of the queries at a time, or use nearfar.radius",
    "index": "pass the rows to nearfar.knn or radius, which read a memory-mapped file a block at a time",
    "radius": "narrow r, pass a block of the queries at a time, or use nearfar.knn",
}


def is_on_host(array: Array) -> bool:
    return str(getattr(array, "device", None)) == "cpu"


def _amount(byte_count: float) -> str:
    step = min(max(int(math.log2(byte_count + 1)) // 10, 2), 6)
    return f"{byte_count / 1024**step:,.1f} {'MGTPE'[step - 2]}iB"


def _check(byte_count: int, subject: str, pattern: str, into: Sequence[Array] = ()) -> None:
    """Arrays that are given to write `into` have been allocated, but may not be backed."""
    if byte_count < LEAST_CHECKED_BYTES:
        return
    if byte_count > (available := host_memory.available_bytes()):
        reason = f"and {_amount(available)} is available"
    elif not into and not host_memory.can_allocate(byte_count):
        reason = "which is more than this process may allocate"
    else:
        return
    raise MemoryError(f"{subject} needs {_amount(byte_count)} of memory, {reason}: {_ADVICE[pattern]}")


def _item_bytes(working_type: str) -> int:
    return np.dtype(working_type).itemsize


def is_large(job: Job) -> bool:
    """Whether a check below could refuse the job. An engine asks once, so that small calls pay nothing."""
    arrays = job.out_shape, job.residual_shape or (), job.x_shape, job.y_shape or ()
    return 4 * sum(map(math.prod, arrays)) * _item_bytes(job.working_type) >= LEAST_CHECKED_BYTES


def check_result(job: Job, keep: bool, copies: int = 1, into: Sequence[Array] = ()) -> None:
    """`copies` of the result exist at once in the engine."""
    kept = math.prod(job.residual_shape) if keep and job.residual_shape and job.pattern != "all_pairs" else 0
    count, item = math.prod(job.out_shape), _item_bytes(job.working_type)
    byte_count = max(copies * (count + kept) * item, (count + kept) * item + count * job.copied_item_bytes)
    _check(byte_count, f"a result of {count:,} values", job.pattern, into)


def check_gradients(job: Job, *shapes: Shape | None, into: Sequence[Array] = ()) -> None:
    """Those of an input that is a broadcast view can be far larger than its memory."""
    count = sum(math.prod(shape) for shape in shapes if shape is not None)
    _check(count * _item_bytes(job.working_type), f"a gradient of {count:,} values", "paired", into)


def check_neighbours(search: Search, queries: int, k: int, copies: int = 1, into: Sequence[Array] = ()) -> None:
    if copies * queries * k * 2 * _INDEX_BYTES >= LEAST_CHECKED_BYTES:
        byte_count = copies * queries * k * (_item_bytes(search.working_type) + _INDEX_BYTES)
        _check(byte_count, f"a result of {k:,} neighbours for each of {queries:,} queries", "knn", into)


def check_index(corpus: Array) -> None:
    _check(corpus.nbytes, f"an index's copy of {math.prod(corpus.shape):,} values", "index")


def _match_bytes(search: Search) -> int:
    """A match is held twice: with its query while it is gathered, and then in its place."""
    return 2 * _item_bytes(search.working_type) + 3 * _INDEX_BYTES


def most_counted_matches(search: Search, most: int) -> int:
    """Where to stop counting, so that a search with no useful `max_matches` is refused soon."""
    if most <= _QUICKLY_COUNTED:
        return most
    return int(min(most, host_memory.available_bytes() / _match_bytes(search)))


def check_matches(search: Search, count: int) -> None:
    _check(count * _match_bytes(search), f"a result of at least {count:,} matches", "radius")
