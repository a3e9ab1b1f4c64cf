"""The page and the two examples run, and do what they say."""

import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def main_of(name):
    return runpy.run_path(str(ROOT / "examples" / name))["main"]


def test_the_contrastive_loss_improves_the_neighbours():
    accuracies = main_of("contrastive_loss.py")(steps=60)
    assert accuracies[-1] > accuracies[0] + 0.1


def test_sinkhorn_comes_near_the_known_distance():
    divergence, exact = main_of("sinkhorn.py")(points=1000)
    assert divergence == pytest.approx(exact, rel=0.05)
