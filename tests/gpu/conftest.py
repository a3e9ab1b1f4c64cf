"""The GPU engine on a card if there is one, and otherwise under Triton's interpreter."""

import pytest
import torch

from nearfar.engines.gpu import all_pairs, direct, paired, programs
from nearfar.testing import Backend

from . import interpreter


@pytest.fixture
def gpu(monkeypatch, poisoned):
    """The engine with its thresholds lowered, so that small inputs take the routes of large ones."""
    if torch.cuda.is_available():
        card = programs.card(0)._replace(processors=interpreter.CARD.processors)
        monkeypatch.setattr(programs, "card", lambda ordinal: card)
    else:
        interpreter.install(monkeypatch)
    monkeypatch.setattr(paired, "MOST_TINY_TILES", 1)
    monkeypatch.setattr(paired, "MOST_STEPS_ALONE", 7)
    monkeypatch.setattr(all_pairs, "MOST_TINY_LENGTH", 10)
    monkeypatch.setattr(all_pairs, "LEAST_PRODUCT_WORK", 1)
    monkeypatch.setattr(direct, "LEAST_PANEL_WORK", 1)
    interpreter.forget_programs()
    yield Backend("torch", "gpu", "cuda" if torch.cuda.is_available() else "cpu")
    interpreter.forget_programs()


@pytest.fixture
def launched(gpu, monkeypatch):
    """The names of the kernels that have run."""
    names, run = set(), programs.Program.run

    def recording_run(program, tensors):
        names.update(launch.kernel.__name__ for launch in program.launches)
        run(program, tensors)

    monkeypatch.setattr(programs.Program, "run", recording_run)
    return names
