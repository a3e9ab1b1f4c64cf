"""Fixtures for backends, new interpreters and fresh memory that shows when left unwritten; seeded Hypothesis runs."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numba.np.arrayobj  # noqa: F401  Numba registers np.empty on import, and must see the real one.
import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, settings

import nearfar
from nearfar.testing import available_backends

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import, which any test that compiles may cause

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.register_profile("thorough", settings.get_profile("seeded"), derandomize=False, max_examples=2000)
settings.load_profile("seeded")

BACKENDS = available_backends()


def pytest_addoption(parser):
    parser.addoption("--huge", action="store_true", help="also run the tests that need about 10 GiB of memory")


def pytest_configure(config):
    config.addinivalue_line("markers", "huge: needs about 10 GiB of memory, and runs only with --huge")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--huge"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("huge")])
        items[:] = [item for item in items if not item.get_closest_marker("huge")]


@pytest.fixture(params=BACKENDS, ids=str)
def backend(request):
    return request.param


@pytest.fixture(params=[one for one in BACKENDS if one.has_gradients], ids=str)
def torch_backend(request):
    return request.param


@pytest.fixture(params=[one for one in BACKENDS if one.widest == "float64"], ids=str)
def float64_backend(request):
    return request.param


def _all_bits_set(allocate):
    """Such memory reads as NaN in every floating type, and as -1 in a signed one."""

    def poisoned_allocate(*arguments, **keywords):
        fresh = allocate(*arguments, **keywords)
        if isinstance(fresh, torch.Tensor):
            fresh.untyped_storage().fill_(255)
        elif not fresh.dtype.hasobject:
            fresh.ravel("K").view(np.uint8).fill(255)
        return fresh

    return poisoned_allocate


@pytest.fixture
def poisoned(monkeypatch):
    """Fills what Python code allocates with NaN. Not for tests that trace or compile PyTorch code."""
    for owner in (np, torch):
        for name in ("empty", "empty_like"):
            monkeypatch.setattr(owner, name, _all_bits_set(getattr(owner, name)))
    monkeypatch.setattr(torch.Tensor, "new_empty", _all_bits_set(torch.Tensor.new_empty))


@pytest.fixture
def python():
    """Runs a script, given as text or as a path, in a new interpreter, and returns what it prints."""

    def run(script, *arguments, **environment):
        source = [script] if isinstance(script, Path) else ["-c", textwrap.dedent(script)]
        environment = os.environ | {"PYTHONPATH": str(Path(nearfar.__file__).parents[1])} | environment
        done = subprocess.run(
            [sys.executable, *source, *arguments], env=environment, capture_output=True, text=True, timeout=600
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    return run
