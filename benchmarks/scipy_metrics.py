"""SciPy's other metrics and its weights, in float64, beside SciPy: python -m benchmarks.scipy_metrics."""

import argparse
import re
from functools import partial

import numpy as np
from scipy.spatial import distance

import nearfar as nf
from benchmarks.harness import duration, print_table, race
from nearfar.testing import FITTED_METRICS

TARGET = "5x"
SHAPES = {"cdist": ((1000, 100), (1000, 100)), "pdist": ((2000, 12),)}
_PLAIN = ("correlation", "canberra", "braycurtis", "hamming", "jaccard", "rogerstanimoto")
_NOT_IN_SCIPY = ("weighted_cosine_similarity", "weighted_p0")
# SciPy has no compiled loop for these, and calls Python for each pair.
_FEWER_ROWS = {"weighted_cosine": 10, "weighted_correlation": 10}


def _measured(name: str, operator: str) -> tuple[str, str, float]:
    random = np.random.default_rng(0)
    arrays = [random.random((n // _FEWER_ROWS.get(name, 1), d)) for n, d in SHAPES[operator]]
    if name.endswith(("hamming", "jaccard", "rogerstanimoto")):
        arrays = [np.rint(array) for array in arrays]
    keywords = {"metric": name} if name in _PLAIN else FITTED_METRICS[name].keywords_for(arrays[0].shape[1])
    calls = {library.__name__: partial(getattr(library, operator), *arrays, **keywords) for library in (nf, distance)}
    ours, theirs = (call() for call in calls.values())
    our_seconds, their_seconds = race(calls).values()
    gap = np.abs(ours - theirs) / np.maximum(theirs, 1.0)
    return duration(our_seconds), f"{their_seconds / our_seconds:.1f}x", gap.max()


def _row(name: str) -> list[str]:
    cells = [_measured(name, operator) for operator in SHAPES]
    return [name, *(text for cell in cells for text in cell[:2]), TARGET, f"{max(cell[2] for cell in cells):.0e}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scipy_metrics", description=__doc__)
    parser.add_argument("--match", default="", help="only the metrics in whose names this regular expression is found")
    pattern = parser.parse_args().match
    names = [name for name in (*_PLAIN, *FITTED_METRICS) if name not in _NOT_IN_SCIPY and re.search(pattern, name)]
    timed = [text for operator in SHAPES for text in (operator, "To SciPy")]
    print_table(["Metric", *timed, "Target", "Largest difference"], map(_row, names))
