"""The GPU engine on a card if there is one, and otherwise under Triton's interpreter."""

import pytest
import torch

from nearfar.engines.gpu import all_pairs, direct, paired, programs
from nearfar.testing import Backend

from . import interpreter

GUARD_BYTES = 4096


def guard_workspaces(patch):
    """A workspace is one allocation, so no memory checker sees a kernel overrun one of its parts.

    Poisoned gaps between them show it: a write changes the gap, and a read gets NaN.
    """
    scratch, run = programs.Program.scratch, programs.Program.run

    def guarded_scratch(program, count, type_name):
        buffer = scratch(program, count, type_name)
        program.workspace_bytes += GUARD_BYTES
        gaps = vars(program).setdefault("gaps", [])
        gaps[:] = [gap for gap in gaps if gap.stop <= buffer.offset]  # later ones were rewound
        gaps.append(slice(buffer.after(count).offset, program.workspace_bytes))
        return buffer

    def checked_run(program, tensors):
        run(program, tensors)
        for gap in vars(program).get("gaps", ()):
            assert gap.stop > program.workspace_bytes or (tensors[0][gap] == 255).all()

    patch.setattr(programs.Program, "scratch", guarded_scratch)
    patch.setattr(programs.Program, "run", checked_run)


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
    guard_workspaces(monkeypatch)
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
