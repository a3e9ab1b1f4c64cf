import argparse
import re
import statistics
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
import torch

from benchmarks.drop_ins import first
from benchmarks.harness import Call, duration, print_table, race
from benchmarks.sweep.contenders import OURS, OWN, contenders
from benchmarks.sweep.draws import ADVERSE_DATA, Draw, draw

# A call shorter than this need only keep up with its framework's own function.
_SHORT_SECONDS = 50e-6


class Outcome(NamedTuple):
    number: int
    one: Draw
    seconds: float
    peer: str
    to_peer: float
    to_own: float

    def cells(self) -> list[str]:
        ratios = f"{self.to_peer:.2f}x", f"{self.to_own:.2f}x"
        return [str(self.number), str(self.one), duration(self.seconds), self.peer, *ratios]


def _warmed_up(one: Draw, calls: dict[str, Call]) -> dict[str, Call]:
    """Those that can do the work. On easy data the plain formulas must agree with us."""
    able, values = {}, {}
    for name, call in calls.items():
        try:
            result = first(call())
        except NotImplementedError:
            continue
        able[name] = call
        if name in (OURS, "PyTorch", "JAX", "NumPy"):
            values[name] = np.asarray(result.detach().cpu() if torch.is_tensor(result) else result).ravel()[:4096]
    if one.data == "normal" and one.dtype != "float16" and one.operator != "radius" and one.d > 2:
        for name, found in values.items():
            assert np.allclose(found, values[OURS], 2e-2, 2e-2), f"{name} computes something else for {one}"
    return able


def _outcome(number: int, one: Draw, options: argparse.Namespace) -> Outcome:
    with jax.enable_x64(one.dtype == "float64"):
        calls = _warmed_up(one, contenders(one, options.device, options.compiled))
        # Turns this short can be spoilt whole by a thread that has lost its core, so the best sample counts.
        seconds = race(calls, 0.01, options.rounds, min)
    ours = seconds.pop(OURS)
    peer = min(seconds, key=seconds.get)
    own = min((seconds[name] for name in OWN[one.interface] if name in seconds), default=np.inf)
    return Outcome(number, one, ours, peer, seconds[peer] / ours, own / ours)


def _totals(outcomes: list[Outcome]) -> Iterator[list[str]]:
    usual = [one for one in outcomes if one.one.data not in ADVERSE_DATA]
    groups = {"all": usual, "above 50 µs": [one for one in usual if one.seconds > _SHORT_SECONDS]}
    for field in ("interface", "operator"):
        for value in sorted({getattr(one.one, field) for one in usual}):
            groups[value] = [one for one in usual if getattr(one.one, field) == value]
    groups["clusters and duplicates"] = [one for one in outcomes if one.one.data in ADVERSE_DATA]
    for name, group in groups.items():
        if group:
            behind_own = sum(one.to_own < 1 for one in group)
            behind_peer = sum(one.to_peer < 1 and one.seconds > _SHORT_SECONDS for one in group)
            mean = statistics.geometric_mean(one.to_peer for one in group)
            yield [name, len(group), f"{mean:.2f}x", behind_own, behind_peer]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description="Time random calls beside peers.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=300)
    parser.add_argument("--only", type=int, nargs="+", help="only the draws with these numbers")
    parser.add_argument("--match", default="", help="only the draws in whose names this regular expression is found")
    parser.add_argument("--rounds", type=int, default=2, help="how often each contender has its turn")
    parser.add_argument("--compiled", action="store_true", help="add torch.compile, which takes seconds for each draw")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    options = parser.parse_args()
    warnings.simplefilter("ignore")  # the plain formulas overflow and divide by zero

    interfaces = tuple(OWN) if options.device == "cpu" else ("PyTorch", "drop-in")
    draws = {number: draw(options.seed, number, interfaces) for number in options.only or range(options.count)}
    outcomes = []

    def lines() -> Iterator[list[str]]:
        for number, one in draws.items():
            if re.search(options.match, str(one)):
                outcomes.append(_outcome(number, one, options))
                yield outcomes[-1].cells()

    print_table(("Draw", "Call", "Time", "Fastest peer", "To it", "To the framework's own"), lines())
    columns = "Draws", "Count", "Geometric mean (3x)", "Behind the framework (0)", "Above 50 µs and behind a peer (0)"
    print_table(columns, _totals(outcomes))


main()
