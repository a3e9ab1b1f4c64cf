"""Random calls of every operator on hard data, held to the contract against extended precision.

python -m benchmarks.accuracy [--seed 0] [--groups 100] [--draws 20] [a pattern for the groups' names]

It prints each failure with a name such as 12.3, which `--only` runs again, and then the worst errors.
"""

import argparse
import math
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import cache, cached_property
from typing import Any

import numpy as np
from numpy.random import Generator

import nearfar as nf
from benchmarks.accuracy_draws import Draw, Group, draw_call, draw_group, pick
from benchmarks.harness import print_table
from nearfar.testing import OPERATORS, Backend, available_backends, to_float64, type_of
from nearfar.testing.contract import Expected
from nearfar.testing.dtypes import FLOATS, LIMITS, working_type
from nearfar.testing.neighbours import Truth, rows_of
from nearfar.testing.reference import upstream_for
from nearfar.testing.search import expected_neighbours

# NumPy has few gradients, and JAX compiles for every shape.
FRAMEWORK_SHARES = {"torch": 0.79, "numpy": 0.2, "jax": 0.01}


def laid_out(backend: Backend, values: np.ndarray, dtype: str, layout: str) -> Any:
    values = np.asarray(values, np.float64, order="F" if layout == "transposed" else "C")
    if values.ndim and layout == "strided":
        return backend.array(np.repeat(values, 2, -1), dtype)[..., ::2]
    if values.ndim and layout == "reversed" and backend.framework == "numpy":
        return np.flip(backend.array(np.flip(values).copy(), dtype))
    return backend.array(values, dtype)


def _is_beyond(values: np.ndarray, least: float, most: float) -> bool:
    sizes = np.abs(values[np.isfinite(values) & (values != 0)])
    return bool(((sizes < least) | (sizes > most)).any())


class Trial:
    """One draw. Its references are kept, as they take longer than the calls."""

    def __init__(self, random: Generator, group: Group, draw: Draw) -> None:
        self.group, self.draw, self.keywords = group, draw, dict(draw.keywords)
        self.reference = cache(lambda shape: group.operator.expected(draw.arrays, self.keywords, self.upstream(shape)))
        if group.operator.name in ("knn", "radius", "logsumexp"):
            metric = {name: value for name, value in draw.keywords.items() if name not in ("k", "r", "scale", "bias")}
            self.truth = Truth(*draw.arrays, **metric)
        if group.operator.name == "radius":  # at one pair's own value, so that rounding decides
            keys = np.sort(self.truth.sign * self.truth.pairs.exact.ravel())
            self.keywords["r"] = float(np.nan_to_num(self.truth.sign * keys[int(random.random() ** 3 * len(keys))]))

        if "scale" in self.keywords and random.random() < 0.7:  # so that more than one term counts
            typical = np.nanmedian(np.abs(self.truth.pairs.exact))
            if LIMITS["float32"].least * 1e3 < typical < LIMITS["float32"].most / 1e4:
                self.keywords["scale"] = float(np.float32(self.keywords["scale"] / typical))

    def upstream(self, shape: tuple[int, ...]) -> np.ndarray:
        return np.asarray(upstream_for(shape) * self.draw.upstream_scale)

    def expected(self, found: list[np.ndarray], working: str) -> Expected:
        """A search may settle near ties either way, so its values are those of the rows that it chose."""
        name, (values, *rest) = self.group.operator.name, found
        if name not in ("knn", "radius"):
            return self.reference(values.shape)
        indices, *offsets = (one.astype(np.int64) for one in rest)
        if name == "knn":
            self.truth.check_knn(values, indices, self.keywords["k"], working)
            return expected_neighbours(self.truth, indices, self.upstream(values.shape))
        self.truth.check_radius(values, indices, offsets[0], self.keywords["r"], working)
        return self.truth.expected(rows_of(offsets[0]), indices, self.upstream(values.shape))

    def settles_ties_alike(self, backend: Backend, inputs: list[Any]) -> bool:
        """Otherwise the Chamfer distance has another gradient than its reference, and as right a one."""
        keywords = dict(self.keywords)
        lengths = [keywords.pop(name, None) for name in ("x_lengths", "y_lengths")]
        for way in (slice(None), slice(None, None, -1)):
            search = keywords | dict(zip(("query_lengths", "corpus_lengths"), lengths[way], strict=True))
            with nf.engine(backend.engine):
                found = to_float64(nf.knn(*inputs[way], k=1, **search).indices).ravel()
            if ((found >= 0) & (found != Truth(*self.draw.arrays[way], **search).ranking()[:, 0])).any():
                return False
        return True

    @cached_property
    def extent(self) -> tuple[float, float]:
        """Bounds on the finite differences that are not 0, from below and above."""
        finite = np.concatenate([array[np.isfinite(array)] for array in self.draw.arrays]).astype(np.longdouble)
        rounding = LIMITS.get(self.group.dtype, LIMITS["float32"]).rounding
        return np.abs(finite).min(initial=1, where=finite != 0) * rounding, np.ptp(np.append(finite, 0))

    def is_in_contract(self, backend: Backend) -> bool:
        """JAX flushes subnormals, and `logsumexp` counts as infinite what overflows."""
        limits = LIMITS[working_type((self.group.dtype,), backend.widest)]
        if backend.framework == "jax" and self.extent[0] < limits.least:
            return False
        if self.group.operator.name != "logsumexp":
            return True
        return not _is_beyond(self.truth.pairs.exact * max(abs(self.keywords["scale"]), 1), 0, limits.most / 2)

    def has_excused_gradient(self, backend: Backend, expected: Expected, working: str) -> bool:
        """The cases at the ends of the range that the contract names."""
        arrays, limits, name = self.draw.arrays, LIMITS[working], self.group.operator.name
        stretch = 100 if {"w", "V", "VI"} & set(self.keywords) else 1
        if self.extent[1] * stretch > limits.most or (stretch > 1 and self.extent[0] < limits.least * stretch):
            return True
        shapes = {array.shape for array in arrays}
        is_all_pairs = name.endswith(("cdist", "pdist")) or expected.values.exact.size > max(map(math.prod, shapes))
        sums_terms = is_all_pairs or len(shapes) > 1 or name in ("knn", "radius", "chamfer", "logsumexp")
        if sums_terms and any(_is_beyond(one.error_scale, 0, limits.most) for one in expected.gradients):
            return True
        if name == "logsumexp":
            return _is_beyond(self.truth.pairs.exact, limits.least, limits.most)
        return is_all_pairs and backend.engine != "cpu" and _is_beyond(expected.values.exact, limits.least, limits.most)

    def shares(self, backend: Backend) -> Iterator[tuple[str, float]]:
        """The worst errors of the values and of the gradients, as shares of the tolerance. Raises beyond it."""
        operator, dtype = self.group.operator, self.group.dtype
        inputs = [laid_out(backend, array, dtype, self.draw.layout) for array in self.draw.arrays]
        working = working_type((dtype,), backend.widest)
        with nf.engine(backend.engine):
            results = operator.function(*inputs, **self.keywords)
        results = results if isinstance(results, tuple) else (results,)
        expected = self.expected([to_float64(one) for one in results], working)
        yield "values", expected.values.check(to_float64(results[0]), working, type_of(results[0]))
        if dtype not in FLOATS or self.has_excused_gradient(backend, expected, working):
            return
        if operator is OPERATORS["chamfer"] and not self.settles_ties_alike(backend, inputs):
            return
        if backend.has_gradients:
            kept, gradients = backend.differentiate(operator, inputs, self.keywords, expected.upstream)
            yield "values", expected.values.check(to_float64(kept), working, type_of(kept))
        elif operator.gradient_name:
            with nf.engine(backend.engine):
                gradients = operator.gradients(inputs, backend.array(expected.upstream, working), **self.keywords)
        else:
            return
        for gradient, wanted in zip(gradients, expected.gradients, strict=True):
            yield "gradients", wanted.check(to_float64(gradient), working, dtype)


def backends_for(random: Generator, group: Group, is_wanted: Callable[[Backend], bool]) -> list[Backend]:
    """One framework for each engine."""
    by_engine = defaultdict(dict)
    for backend in (*available_backends(), Backend("jax", "cpu"), Backend("jax", "portable")):
        if backend.takes(group.operator, group.dtype) and is_wanted(backend):
            by_engine[backend.engine][backend] = FRAMEWORK_SHARES[backend.framework]
    return [pick(random, shares) for shares in by_engine.values()]


def trials(seed: int, groups: int, draws: int, pattern="", only=()) -> Iterator[tuple[str, Generator, Trial]]:
    for number in range(groups):
        group = draw_group(np.random.default_rng([seed, number]))
        for index in range(draws if re.search(pattern, str(group)) else 0):
            if not only or f"{number}.{index}" in only:
                random = np.random.default_rng([seed, number, index + 1])
                yield f"{number}.{index}", random, Trial(random, group, draw_call(random, group))


@np.errstate(all="ignore")
def main(arguments: list[str] | None = None) -> int:
    """Returns the number of failures."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pattern", nargs="?", default="")
    for name, default in (("seed", 0), ("groups", 100), ("draws", 20)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--only", nargs="+", default=())
    parser.add_argument("--backend", default="", help="a part of a backend's name, such as cpu or torch-portable")
    options = parser.parse_args(arguments)
    calls, with_gradients, failures, worst, drawn = Counter(), Counter(), Counter(), defaultdict(float), 0
    for name, random, trial in trials(options.seed, options.groups, options.draws, options.pattern, options.only):
        drawn += 1
        for backend in backends_for(random, trial.group, lambda backend: options.backend in str(backend)):
            if not trial.is_in_contract(backend):
                continue
            row = str(backend), working_type((trial.group.dtype,), backend.widest)
            shares = defaultdict(float)
            try:
                for part, share in trial.shares(backend):
                    shares[part] = max(shares[part], share)
            except Exception as error:
                failures[row] += 1
                message = " ".join(f"{type(error).__name__}: {error}".split())
                print(f"{name} {trial.group} on {backend}: {trial.draw}\n    {message}", flush=True)
            calls[row] += 1
            with_gradients[row] += "gradients" in shares
            for part, share in shares.items():
                worst[row, part] = max(worst[row, part], share)
    print(f"\nSeed {options.seed}: {drawn:,} draws. The worst errors that pass, as shares of the tolerance:\n")
    print_table(
        ["Backend", "Arithmetic", "Calls", "With gradients", "Failures", "Values", "Gradients"],
        (
            [
                *row,
                calls[row],
                with_gradients[row],
                failures[row],
                *(f"{worst[row, part]:.2f}" for part in ("values", "gradients")),
            ]
            for row in sorted(calls)
        ),
    )
    return failures.total()


if __name__ == "__main__":
    sys.exit(main() > 0)
