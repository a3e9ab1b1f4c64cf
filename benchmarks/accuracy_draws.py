"""Seeded draws for the accuracy sweep: calls from the operator table, resized and filled with hard data."""

import importlib
import inspect
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.random import Generator

import nearfar as nf
from nearfar.testing import FITTED_METRICS, METRICS, OPERATORS, Operator, Sample
from nearfar.testing.dtypes import FLOATS, LIMITS, as_values_of, rounded, working_type

# The flops of a draw. Most are small, some reach the blocked kernels and the screens, and a few have long rows.
FLOPS = {(1e2, 1e5): 0.96, (1e5, 5e6): 0.035, (3e6, 1.2e7): 0.005}
LONGEST = 1_000_000
TYPE_SHARES = {"float32": 0.55, "float64": 0.33, "float16": 0.04, "bfloat16": 0.04, "uint8": 0.02, "int32": 0.02}
LAYOUTS = ("C", "C", "transposed", "strided", "reversed")


def pick(random: Generator, choices):
    """From a sequence, or from a mapping to each one's share."""
    listed, shares = list(choices), np.array(list(choices.values())) if isinstance(choices, dict) else None
    return listed[random.choice(len(listed), p=None if shares is None else shares / shares.sum())]


def log_uniform(random: Generator, low, high, shape=None):
    return np.exp(random.uniform(math.log(low), math.log(high), shape))


@dataclass(frozen=True)
class Group:
    """What decides the kernels. Its draws share them."""

    operator: Operator
    variant: str
    metric: str | None  # takes the place of the variant's
    dtype: str

    def __str__(self) -> str:
        return f"{self.operator.name} {self.metric or self.variant} {self.dtype}"


def draw_group(random: Generator) -> Group:
    operator = pick(random, {one: len(one.variants) ** 0.5 for one in OPERATORS.values()})
    metric = None
    if "metric" in inspect.signature(operator.function).parameters:
        similarities = [name for name, row in METRICS.items() if not row.is_distance and operator.name == "chamfer"]
        names = [name for name in (*METRICS, *FITTED_METRICS) if name.removeprefix("weighted_") not in similarities]
        metric = pick(random, {name: 4 if name in ("euclidean", "cosine", "p2.5", "p0.3") else 1 for name in names})
    dtype = pick(random, {name: share for name, share in TYPE_SHARES.items() if name in operator.input_types})
    return Group(operator, pick(random, tuple(operator.variants)), metric, dtype)


def _keywords(random: Generator, group: Group, sample: Sample, d: int) -> dict[str, Any]:
    keywords = dict(sample.keywords)
    if group.metric:
        own = (
            METRICS[group.metric].keywords if group.metric in METRICS else FITTED_METRICS[group.metric].keywords_for(d)
        )
        keywords = {name: value for name, value in keywords.items() if name != "p"} | own
    for name in {"p", "ord"} & set(keywords):
        p = keywords[name]
        if p not in ("fro", 0, 0.5, 1, 1.5, 2, 3, 4, math.inf, -math.inf):  # these have kernels of their own
            keywords[name] = math.copysign(log_uniform(random, *((0.1, 1) if abs(p) < 1 else (1, 1000))), p)
    if "scale" in keywords:
        keywords["scale"] = float(np.float32(pick(random, (-1, 1)) * log_uniform(random, 1e-3, 1e3)))
    if "k" in keywords:
        keywords["k"] = int(log_uniform(random, 1, 40))
    return keywords


def _shapes(random: Generator, group: Group, sample: Sample, longest: int) -> list[tuple[int, ...]]:
    """Multiplies one length of the sample after another, while the operator's schema accepts the shapes."""

    def flops(shapes) -> float:
        try:
            specs = (nf.Spec(shape, sample_type) for shape in shapes)
            return nf.schema(group.operator.function).cost(*specs, **sample.keywords).flops
        except (ValueError, RuntimeError):
            return math.inf

    sample_type = importlib.import_module(group.operator.frameworks[0]).float32
    limits = pick(random, FLOPS)
    shapes, budget, is_long = list(sample.shapes), log_uniform(random, *limits), limits == list(FLOPS)[-1]
    for step in range(4):
        lengths = sorted({length for shape in shapes for length in shape[-1 if is_long else 0 :] if length > 1})
        room = min(budget / max(flops(shapes), 1), longest / max(lengths, default=1))
        if not lengths or room < 2 or not flops(shapes):
            break
        chosen = lengths if random.random() < 0.2 else [pick(random, lengths)]
        factor = int(room if is_long or step == 3 else log_uniform(random, 1, room))
        grown = [tuple(length * factor if length in chosen else length for length in shape) for shape in shapes]
        shapes = grown if flops(grown) <= budget else shapes
    return shapes


DISTRIBUTIONS = {
    "normal": lambda random, shape: random.standard_normal(shape),
    "positive": lambda random, shape: random.random(shape),
    "heavy-tailed": lambda random, shape: random.standard_cauchy(shape) ** 3,
    "tied": lambda random, shape: random.integers(-2, 3, shape) / 3,
    "mostly zero": lambda random, shape: random.standard_normal(shape) * (random.random(shape) < 0.1),
    "constant": lambda random, shape: np.full(shape, random.standard_normal()),
}


def _offset(random, arrays, limits):
    return [array + offset for offset in [log_uniform(random, 1, 1 / limits.rounding)] for array in arrays]


def _near_duplicates(random, arrays, limits):
    """Every array repeats the first one's few leading rows, each time moved a little."""
    first, spread = np.atleast_1d(arrays[0]), log_uniform(random, limits.rounding / 4, 0.1)
    rows = first.ravel()[: first.shape[-1] * pick(random, (1, 3, first.size))]
    return [np.resize(rows, array.shape) + spread * array for array in arrays]


def _parallel(random, arrays, limits):
    near = _near_duplicates(random, arrays, limits)
    return [array * random.standard_normal((*array.shape[:-1], 1)[: array.ndim]) for array in near]


STRUCTURES = {
    "independent": lambda random, arrays, limits: arrays,
    "offset": _offset,
    "near-duplicate": _near_duplicates,
    "parallel": _parallel,
}


def _scaled(shape_of, is_shared):
    """Factors from 1e-30 to 1e30, or over the type's whole range, in an array whose shape follows from the data's."""

    def scale(random, arrays, limits):
        span = (limits.least, limits.most) if random.random() < 0.4 or limits.most < 1e30 else (1e-30, 1e30)
        ends, seed = sorted(log_uniform(random, *span, 2)), random.integers(2**32)
        randoms = (np.random.default_rng(seed) if is_shared else random for _ in arrays)
        return [one * log_uniform(own, *ends, shape_of(one.shape)) for one, own in zip(arrays, randoms, strict=True)]

    return scale


def _largest_at(target):
    def scale(random, arrays, limits):
        largest = max(np.abs(array).max(initial=0) for array in arrays) or 1
        return [array / largest * size for size in [target(random, limits)] for array in arrays]

    return scale


SCALES = {
    "unit scale": lambda random, arrays, limits: arrays,
    "one scale": _largest_at(
        lambda random, limits: log_uniform(random, max(1e-30, limits.least), min(1e30, limits.most))
    ),
    "any scale": _largest_at(lambda random, limits: log_uniform(random, limits.least, limits.most)),
    "nearly overflowing": _largest_at(lambda random, limits: limits.most / log_uniform(random, 1, 100)),
    "squares nearly overflowing": _largest_at(lambda random, limits: limits.most**0.5 * log_uniform(random, 0.01, 10)),
    "squares underflowing": _largest_at(lambda random, limits: limits.least**0.5 * log_uniform(random, 1e-4, 100)),
    "subnormal": _largest_at(lambda random, limits: limits.least * log_uniform(random, 16 * limits.rounding, 100)),
    "a scale for each array": _scaled(lambda shape: (), False),
    "a scale for each row": _scaled(lambda shape: (*shape[:-1], 1)[: len(shape)], False),
    "a scale for each column": _scaled(lambda shape: shape[-1:], True),
    "a scale for each entry": _scaled(lambda shape: shape, False),
}
INTRUDERS = {"": 0.76, "inf": 0.06, "nan": 0.04, "largest": 0.07, "least": 0.03, "zero row": 0.04}


def _intrude(random: Generator, array: np.ndarray, intruder: str, limits) -> None:
    for _ in range(random.integers(3) if intruder and array.size else 0):
        place = tuple(random.integers(length) for length in array.shape)
        size = {"inf": math.inf, "nan": math.nan, "largest": limits.most, "least": limits.least}.get(intruder, 0.0)
        array[place[:-1] if intruder == "zero row" else place] = size * pick(random, (-1, 1))


@dataclass(frozen=True)
class Draw:
    arrays: list[np.ndarray]  # in extended precision, of values that the group's type holds
    keywords: dict[str, Any]
    layout: str
    upstream_scale: float
    recipe: tuple[str, ...]

    def __str__(self) -> str:
        shapes, recipe = [array.shape for array in self.arrays], ", ".join(filter(None, self.recipe))
        keywords = {name: value for name, value in self.keywords.items() if np.size(value) < 9}
        return f"{shapes} {keywords} {self.layout}: {recipe}, upstream x {self.upstream_scale:.0e}"


@np.errstate(all="ignore")
def draw_call(random: Generator, group: Group) -> Draw:
    fitted = FITTED_METRICS.get(group.metric)
    longest = math.isqrt(LONGEST) // 10 if fitted and fitted.array == "VI" else LONGEST
    samples = [one for one in group.operator.samples(group.variant) if not (fitted and "axis" in one.keywords)]
    sample = pick(random, [one for one in samples if all(0 < length <= longest for length in sum(one.shapes, ()))])
    recipe = [pick(random, tuple(table)) for table in (DISTRIBUTIONS, STRUCTURES, SCALES)] + [pick(random, INTRUDERS)]
    shapes = _shapes(random, group, sample, longest)
    arrays = [np.asarray(DISTRIBUTIONS[recipe[0]](random, shape), np.longdouble) for shape in shapes]
    limits = LIMITS.get(group.dtype, LIMITS["bfloat16"])
    arrays = STRUCTURES[recipe[1]](random, arrays, limits)
    if group.dtype in FLOATS:
        scaled = SCALES[recipe[2]](random, arrays, limits)
        arrays = [rounded(np.clip(array, -limits.most, limits.most), group.dtype) for array in scaled]
        # Beside an infinity, the direct formula's products may overflow to the opposite one, and so give NaN.
        if recipe[3] == "inf" and "dot" in str(group) and max(np.abs(one).max() for one in arrays) > limits.most**0.4:
            recipe[3] = "nan"
        for array in arrays:
            _intrude(random, array, recipe[3], limits)
    else:
        arrays, recipe = [as_values_of(np.asarray(array, np.float64), group.dtype) for array in arrays], recipe[:2]
    upstream_scale = 2.0 ** random.integers(-30, 31) if random.random() < 0.3 and limits.most > 1e30 else 1.0
    keywords = _keywords(random, group, sample, (1, *shapes[0])[-1])
    # Gaps that round to one number are tied. One of them is the value, so nothing else needs more precision.
    is_extreme = keywords.get("metric") == "chebyshev" or keywords.get("p", keywords.get("ord")) in (
        math.inf,
        -math.inf,
    )
    precision = working_type((group.dtype,)) if is_extreme and "scale" not in keywords else np.longdouble
    exact = [np.asarray(fitted.domain(array) if fitted else array, precision) for array in arrays]
    return Draw(exact, keywords, pick(random, LAYOUTS), upstream_scale, tuple(recipe))
