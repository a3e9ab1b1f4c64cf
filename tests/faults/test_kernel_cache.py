"""A kernel cache that is damaged, full, read-only, foreign or shared costs a compilation at most."""

import os
import shutil
import signal
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import llvmlite
import numba
import numpy as np
import pytest
from numba.core import event

import nearfar
from nearfar.engines.cpu import host, kernel, kernel_cache, paired_kernels
from nearfar.metrics.definition import Params

# It runs the smallest kernel, and prints whether that was compiled.
NARROWING = """
    import numba.core.event
    import numpy as np
    from nearfar.engines.cpu.gradients import narrowed
    {}
    with numba.core.event.install_recorder("numba:compile") as compilations:
        assert narrowed(np.arange(99, dtype=np.float32), "float16").tolist() == list(range(99))
    print(bool(compilations.buffer))
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    return kernel_cache.folders()[0]


def is_compiled_afresh(monkeypatch):
    """Fetches and runs that kernel as a new process would."""
    monkeypatch.setattr(kernel, "kernels", {})
    with event.install_recorder("numba:compile") as compilations:
        convert = kernel.compiled.__wrapped__(paired_kernels.convert, "float64", "float32")
    source, target = np.arange(99.0), np.zeros(99, np.float32)
    convert(None, kernel.encode_plan(1, Params(), [99]), source, target, *[None] * 5)
    np.testing.assert_array_equal(target, source)
    return bool(compilations.buffer)


def with_a_bit_flipped(content, place):
    return content[:place] + bytes([content[place] ^ 4]) + content[place + 1 :]


DAMAGE = {
    "empty": lambda content: b"",
    "truncated": lambda content: content[: len(content) // 2],
    "zeroed": lambda content: bytes(len(content)),
    "checksum": lambda content: with_a_bit_flipped(content, 3),
    "object code": lambda content: with_a_bit_flipped(content, 400),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_replaced(folder, monkeypatch, damage):
    assert is_compiled_afresh(monkeypatch)
    (file,) = folder.iterdir()
    file.write_bytes(DAMAGE[damage](file.read_bytes()))
    assert is_compiled_afresh(monkeypatch)
    assert not is_compiled_afresh(monkeypatch)


@pytest.mark.parametrize(
    ("owner", "name"), [(numba, "__version__"), (llvmlite, "__version__"), (host, "NAME"), (host, "FEATURES")]
)
def test_another_version_or_processor_has_files_of_its_own(folder, monkeypatch, owner, name):
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(owner, name, "other")
        assert is_compiled_afresh(monkeypatch)
    (foreign,) = folder.iterdir()
    assert is_compiled_afresh(monkeypatch)
    (own,) = set(folder.iterdir()) - {foreign}
    shutil.copy(foreign, own)
    assert is_compiled_afresh(monkeypatch)


def test_the_files_longest_out_of_use_make_room(folder, monkeypatch):
    monkeypatch.setattr(kernel_cache, "MOST_BYTES", 3500)
    for age, name in enumerate("abc"):
        kernel_cache.save(f"{name}.kernel", bytes(1000))
        os.utime(folder / f"{name}.kernel", (age, age))
    (folder / "notes.txt").write_bytes(bytes(9000))
    assert kernel_cache.load("a.kernel") == bytes(1000)
    kernel_cache.save("d.kernel", bytes(1000))
    assert sorted(file.stem for file in folder.iterdir()) == ["a", "c", "d", "notes"]


def test_a_full_disk_is_left_as_it_was(folder, monkeypatch):
    resource = pytest.importorskip("resource")
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        was_compiled = is_compiled_afresh(monkeypatch)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert was_compiled
    assert not list(folder.iterdir())


def test_the_next_folder_serves_if_the_first_cannot_be_made(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setattr(kernel_cache, "folders", lambda: [tmp_path / "file" / "below", tmp_path / "other"])
    assert is_compiled_afresh(monkeypatch)
    assert not is_compiled_afresh(monkeypatch)


@pytest.mark.skipif(sys.platform != "linux", reason="gives up Linux's capabilities")
def test_processes_fill_a_cache_at_once_and_it_then_serves_read_only(python, tmp_path):
    with ThreadPoolExecutor(3) as starters:
        printed = starters.map(lambda _: python(NARROWING.format(""), NUMBA_CACHE_DIR=str(tmp_path)), range(3))
        assert "True" in list(printed)
    (file,) = (tmp_path / "nearfar").iterdir()
    file.chmod(0o444)
    file.parent.chmod(0o555)
    # Without its capabilities, root too must keep to the permissions.
    unprivileged = f"""
    import ctypes, os, pathlib
    assert ctypes.CDLL(None).capset((ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()) == 0
    assert not os.access({str(file.parent)!r}, os.W_OK, effective_ids=True)
    assert narrowed(np.ones(1), "float16") == 1
    """
    assert python(NARROWING.format(unprivileged), NUMBA_CACHE_DIR=str(tmp_path)) == "False"
    assert list(file.parent.iterdir()) == [file]


def test_kernels_of_a_program_that_was_running_during_an_upgrade_are_not_reused(python, tmp_path):
    package = tmp_path / "nearfar"
    shutil.copytree(Path(nearfar.__file__).parent, package, ignore=shutil.ignore_patterns("kernels", "gpu", "*.nb?"))
    upgrade = f"print('# new', file=open({str(package / 'metrics' / 'gaps.py')!r}, 'a'), flush=True)"
    environment = {"PYTHONPATH": str(tmp_path), "NUMBA_CACHE_DIR": ""}
    assert python(NARROWING.format(upgrade), **environment) == "True"
    assert python(NARROWING.format(""), **environment) == "True"
    assert len(list(package.rglob("*.kernel"))) == 2


def test_a_zipped_package_runs_even_with_numba_switched_off(python, tmp_path):
    package = Path(nearfar.__file__).parent
    with zipfile.ZipFile(tmp_path / "packages.zip", "w") as archive:
        for source in package.rglob("*.py"):
            archive.write(source, source.relative_to(package.parent))
    assert python(NARROWING.format(""), PYTHONPATH=str(tmp_path / "packages.zip"), NUMBA_DISABLE_JIT="1") == "True"
