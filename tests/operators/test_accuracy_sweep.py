"""The sweep runs on today's table, and sees a fault. It is kept to the portable engine, which compiles nothing."""

from benchmarks import accuracy, accuracy_draws
from nearfar.engines.portable import pairs

ARGUMENTS = ["--groups", "30", "--draws", "2", "--backend", "torch-portable"]


def test_a_short_sweep_passes_until_the_engine_is_slightly_wrong(monkeypatch, capsys):
    monkeypatch.setattr(accuracy_draws, "FLOPS", {(1e2, 1e4): 1.0, (1e3, 1e4): 0.1})
    assert accuracy.main(ARGUMENTS) == 0
    assert "60 draws" in capsys.readouterr().out
    delivered = pairs.Pairs.delivered
    monkeypatch.setattr(pairs.Pairs, "delivered", lambda self, out, *rest: delivered(self, out * (1 + 3e-5), *rest))
    assert accuracy.main(ARGUMENTS) > 15
