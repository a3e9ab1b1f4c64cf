"""A program calls Triton's undocumented launcher just as Triton itself does."""

from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.compiler import CompiledKernel

from nearfar.engines.gpu import programs


def test_the_arguments_are_those_of_tritons_own_call(monkeypatch):
    binary, stream = mock.Mock(**{"launch_metadata.return_value": None}), 5
    driver = SimpleNamespace(active=SimpleNamespace(get_current_stream=lambda ordinal: stream))
    monkeypatch.setattr(triton.runtime, "driver", driver)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(programs.Launch, "compile", lambda launch, card: binary)
    for hook in ("launch_enter_hook", "launch_exit_hook"):
        monkeypatch.setattr(triton.knobs.runtime, hook, None)

    program, x = programs.Program(programs.Card(0, 90, 1, 0), is_tiny=False), torch.ones(4)
    program.launch(None, 3, (program.given("float32", True), program.result((4,), "float32")), 7, (8, 9.0))
    (out,) = program(x)
    CompiledKernel.__getitem__(binary, (3, 1, 1))(x.data_ptr(), out.data_ptr(), 7, (8, 9.0), stream=stream)

    ours, tritons = binary.run.call_args_list
    assert ours == tritons
