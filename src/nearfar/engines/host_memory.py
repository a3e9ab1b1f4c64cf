"""How much more memory this process can fill.

Linux and macOS grant an allocation that they cannot back, and kill the process once it is written
to, so a failed allocation is not the only sign that there is too little.
"""

import math
import mmap
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

ROOT = Path("/")

# By a line's controller in /proc/self/cgroup: the mount, the files of limit and usage, and the statistics' prefix.
_CGROUPS = {
    "": ("sys/fs/cgroup", "memory.max", "memory.current", ""),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}
_UNLIMITED = 1 << 62


def _sum_of(file: Path, *names: str) -> int:
    figures = dict(line.split()[:2] for line in file.read_text().splitlines())
    return sum(int(figures[name]) for name in names)


def _left_in_cgroups(membership: str) -> Iterator[int]:
    """Under each limit from the process's own group upwards. Cached files would give way, and swap is not counted."""
    _, controller, group = membership.split(":", 2)
    if controller not in _CGROUPS:
        return
    mount, limit_file, usage_file, prefix = _CGROUPS[controller]
    for path in (PurePosixPath(group), *PurePosixPath(group).parents):
        folder = ROOT / f"{mount}{path}"
        # A container sees only its own part of the path, and "max" means no limit.
        with suppress(OSError, KeyError, ValueError):
            if (limit := int((folder / limit_file).read_bytes())) < _UNLIMITED:
                cached = _sum_of(folder / "memory.stat", f"{prefix}active_file", f"{prefix}inactive_file")
                yield max(limit - int((folder / usage_file).read_bytes()) + cached, 0)


def available_bytes() -> float:
    """Infinite where that is unknown, or where an allocation that succeeds is safe, as on Windows."""
    limits = [math.inf]
    if sys.platform == "darwin":  # it adds swap as needed, so only the machine's size says anything
        limits.append(os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE)
    with suppress(OSError, KeyError):
        limits.append(1024 * _sum_of(ROOT / "proc/meminfo", "MemAvailable:", "SwapFree:"))
    with suppress(OSError):
        for membership in (ROOT / "proc/self/cgroup").read_text().splitlines():
            limits.extend(_left_in_cgroups(membership))
    return min(limits)


def can_allocate(byte_count: int) -> bool:
    """Whether the process's own limits, such as `ulimit -v`, allow it. No page is touched."""
    try:
        mmap.mmap(-1, byte_count, access=mmap.ACCESS_COPY).close()
    except (OSError, OverflowError):
        return False
    return True
