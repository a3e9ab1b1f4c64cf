"""Timing, peak memory and tables, for every benchmark."""

import ctypes
import gc
import re
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

Call = Callable[[], Any]

# Longer than OpenMP's and OpenBLAS's idle threads spin.
_SETTLE_SECONDS = 0.12
# A contender this many times slower than the best is timed in the first round only.
_FAR_BEHIND = 4


def _samples(call: Call, seconds: float) -> list[float]:
    start = time.perf_counter()
    call()
    first = time.perf_counter() - start
    if first > 4 * seconds:
        return [first]
    repeats, samples = max(1, int(1e-3 / first)), []  # a sample lasts long enough to hide the clock
    stop = time.perf_counter() + seconds
    while len(samples) < 3 or time.perf_counter() < stop:
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        samples.append((time.perf_counter() - start) / repeats)
    return samples


def race(
    calls: Mapping[str, Call], seconds: float = 0.1, rounds: int = 3, summary: Callable[..., float] = statistics.median
) -> dict[str, float]:
    """The seconds that each warmed-up call takes. They take turns, so that a noisy moment hits all alike."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    times = dict.fromkeys(calls, 0.0)
    gc.disable()
    try:
        for _ in range(rounds):
            best = min(times.values())
            for name in [name for name in calls if times[name] <= _FAR_BEHIND * best or times[name] < seconds]:
                time.sleep(_SETTLE_SECONDS)
                samples[name] += _samples(calls[name], seconds)
                times[name] = summary(samples[name])
    finally:
        gc.enable()
    return times


def _resident_bytes(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(found[1]) * 1024


def peak_bytes(call: Call) -> int:
    """How far one call raises the resident memory of the process, its result included. Needs Linux and glibc."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = _resident_bytes("VmRSS")
    call()
    return _resident_bytes("VmHWM") - before


def duration(seconds: float) -> str:
    for unit, size in (("s", 1.0), ("ms", 1e-3)):
        if seconds >= size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds * 1e6:.3g} µs"


def print_table(columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """As Markdown, each row as soon as it is known."""
    print("| " + " | ".join(columns) + " |\n" + "|---" * len(columns) + "|", flush=True)
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
    print()
