import jax
import pytest

import nearfar as nf
from nearfar.engines.portable import jax_arrays
from nearfar.testing import Backend


@pytest.fixture(params=["cpu", "portable"])
def backend(request):
    with nf.engine(request.param):
        yield Backend("jax", request.param)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def small_tiles(monkeypatch):
    """Programs are cached by shape, so a test with this has shapes of its own."""
    monkeypatch.setattr(jax_arrays, "_TILE_SIZE", 60)
    monkeypatch.setattr("nearfar.frameworks.jax.listed._CPU_TILE_SIZE", 60)
