"""Compiled kernels on disk. Whatever goes wrong there costs a compilation, and nothing else.

A file is named by a digest of all that its kernel depends on, so none is ever out of date, and it
starts with a checksum of that name and the code. Numba's own cache would run damaged code, raise
on a full disk, ignore a read-only folder, and miss changes in other source files.
"""

import hashlib
import os
import sys
import uuid
from contextlib import suppress
from functools import cache
from pathlib import Path

import llvmlite
import numba
from llvmlite.binding import get_host_cpu_name, get_process_triple

from nearfar import metrics
from nearfar.engines import bounds
from nearfar.engines.cpu import host, numba_private

# About five thousand kernels. Those that have gone longest without use make room.
MOST_BYTES = 256 << 20

_ENGINE = Path(__file__).parent
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def _sources(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.py"))


@cache
def _digest(folder: Path) -> str | None:
    """Of the code that a kernel in this folder may be written with. An archive or a frozen program has none."""
    digest = hashlib.sha256()
    for package in sorted({folder, _ENGINE, Path(metrics.__file__).parent}):
        if not _sources(package):
            return None
        for source in [*_sources(package), Path(bounds.__file__)]:
            digest.update(source.read_bytes())
    return digest.hexdigest()


# Read now: after an upgrade under a running program, its old kernels must not be filed as the new ones.
for _folder in (_ENGINE, *(marker.parent for marker in _ENGINE.glob("*/__init__.py"))):
    _digest(_folder)


def file_name(kernel: str, source_folder: Path) -> str | None:
    """None if the kernel cannot be told from another version of it."""
    if _digest(source_folder) is None:
        return None
    versions = sys.implementation.cache_tag, getattr(sys, "abiflags", ""), numba.__version__, llvmlite.__version__
    target = get_process_triple(), host.NAME or get_host_cpu_name(), host.FEATURES, repr(numba.config.OPT)
    key = repr((kernel, _digest(source_folder), versions, target))
    return f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.kernel"


def folders() -> list[Path]:
    """All are read, and the first that allows it is written."""
    if numba.config.CACHE_DIR:
        return [Path(numba.config.CACHE_DIR, "nearfar")]
    users = Path(numba_private.user_cache_folder(), "nearfar")  # it starts with "~" for a user without a home
    return [_ENGINE / "__pycache__" / "kernels", *([users] if users.is_absolute() else [])]


def _checksum(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()


def load(name: str) -> bytes | None:
    for folder in folders():
        with suppress(OSError):
            content = (folder / name).read_bytes()
            if content[:_CHECKSUM_BYTES] == _checksum(name, content[_CHECKSUM_BYTES:]):
                with suppress(OSError):
                    os.utime(folder / name)
                return content[_CHECKSUM_BYTES:]
    return None


def _make_room(folder: Path) -> None:
    """This also clears away, in time, the drafts of processes that were killed."""
    files = []
    for path in folder.glob("*.kernel"):
        with suppress(FileNotFoundError):  # another process is doing the same
            status = path.stat()
            files.append((status.st_mtime, status.st_size, path))
    total = 0
    for _, size, path in sorted(files, reverse=True):
        total += size
        if total > MOST_BYTES:
            path.unlink(missing_ok=True)


def save(name: str, code: bytes) -> None:
    for folder in folders():
        draft = folder / f"{uuid.uuid4().hex}.draft.kernel"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(_checksum(name, code) + code)
            draft.replace(folder / name)
            _make_room(folder)
            return
        except OSError:
            with suppress(OSError):
                draft.unlink()
