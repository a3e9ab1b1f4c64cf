"""The record of `logsumexp`, and one that takes scale and bias by position, so that their gradients are checked too.

An exponent's *size* is |scale| times what the metric's own tolerance multiplies, plus |bias|. A row's is
the mean of its exponents' sizes under the softmax, which is the largest exponent's wherever that matters.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from nearfar import logsumexp
from nearfar.testing.contract import GRADIENT_TOLERANCE, VALUE_TOLERANCE, Expected, ExpectedGradient, ExpectedValues
from nearfar.testing.data import clustered, far, identical, tied
from nearfar.testing.dtypes import LIMITS, Floats
from nearfar.testing.metrics import METRICS, formula_for
from nearfar.testing.native import metric_refusals
from nearfar.testing.records import Operator, Refusal, Sample, sample
from nearfar.testing.reference import evaluate, every_pair, upstream_for

# A weight below the least normal number may be 0.
_FLUSHED = LIMITS["float32"].least / GRADIENT_TOLERANCE["float32"]


def _product(weights: Floats, values: Floats) -> Floats:
    return np.where(weights == 0, 0.0, weights * values)


def _summed_to(terms: Floats, sizes: Floats, like: Floats) -> ExpectedGradient:
    """The gradient of a scale or a bias, each of whose entries is a row of its own."""
    padded = (1,) * (terms.ndim - like.ndim) + like.shape
    axes = tuple(axis for axis, length in enumerate(padded) if length == 1)
    exact, error_scale = (np.asarray(one.sum(axes)).reshape(like.shape) for one in (terms, sizes))
    return ExpectedGradient(exact, error_scale, np.arange(like.size).reshape(like.shape))


@np.errstate(all="ignore")
def _of_four(arrays: Sequence[Floats], upstream: Floats | None, **metric: Any) -> Expected:
    x, y, scale, bias = arrays
    pairs = formula_for(**metric)(*every_pair(x, y))
    offsets, value_sizes = np.atleast_1d(bias)[..., None, :], np.maximum(pairs.error_scale, np.abs(pairs.value))
    exponents = np.where(offsets == -np.inf, -np.inf, scale * pairs.value + offsets)
    counts = exponents != -np.inf
    peak = exponents.max(-1, keepdims=True, initial=-np.inf).clip(-LIMITS["float64"].most, LIMITS["float64"].most)
    log_total = np.log(np.exp(exponents - peak).sum(-1, keepdims=True))
    log_shares = np.where(counts, exponents - peak - log_total, -np.inf)
    sizes = np.where(counts, np.abs(scale) * value_sizes + np.abs(offsets), 0.0)
    row_sizes = _product(np.exp(log_shares), sizes).sum(-1, keepdims=True)
    values = ExpectedValues((peak + log_total)[..., 0], 1 + row_sizes[..., 0])

    upstream = upstream_for(values.exact.shape) if upstream is None else upstream
    grad, sizes = upstream[..., None], np.maximum(sizes, row_sizes)
    weights = np.where(counts, _product(grad, np.exp(log_shares)), 0.0)
    # What the error that is allowed in its exponent could make of a weight.
    highest = np.exp(np.minimum(log_shares + 2 * VALUE_TOLERANCE["float32"] * sizes, 0.0))
    highest = np.where(log_shares == -np.inf, 0.0, highest * (1 + sizes))
    bounds = np.where(counts & (grad != 0), np.abs(grad) * (highest + _FLUSHED) + _FLUSHED, 0.0)
    exact, bounded = (
        evaluate(lambda x, y: pairs, every_pair, (x, y), _product(one, scale)).gradients for one in (weights, bounds)
    )
    sides = (replace(one, error_scale=bound.error_scale) for one, bound in zip(exact, bounded, strict=True))
    dscale = _summed_to(_product(weights, pairs.value), _product(bounds, value_sizes), scale)
    return Expected(values, upstream, (*sides, dscale, _summed_to(weights.sum(-2), bounds.sum(-2), bias)))


def _of_two(
    arrays: Sequence[Floats], upstream: Floats | None, scale: float, bias: float = 0, **metric: Any
) -> Expected:
    expected = _of_four([*arrays, np.asarray(scale), np.asarray(bias)], upstream, **metric)
    return replace(expected, gradients=expected.gradients[:2])


_LAYOUTS = (
    sample((3, 4), (5, 4)),
    sample((1, 1), (1, 1), bias=-2.5),
    sample((37, 19), (70, 19), scale=0.25),
    sample((9, 3), (33, 3), scale=0),
    sample((2, 1, 7, 5), (3, 4, 5)),
    sample((21, 10), (18, 10), transposed=True),
    sample((0, 5), (4, 5)),
    sample((4, 5), (0, 5)),
    sample((4, 0), (3, 0)),
    sample((0, 3, 2), (0, 4, 2)),
    sample((9, 33), (17, 33), draw=far),
    sample((9, 30), (17, 30), draw=clustered),
    sample((9, 33), (9, 33), draw=identical),
    sample((20, 2), (17, 2), draw=tied),
)


def _call(x: tuple[int, ...] = (3, 4), y: tuple[int, ...] = (2, 4), **keywords: Any) -> Sample:
    return sample(x, y, **{"metric": None, "scale": 1.0} | keywords)


_REFUSALS = (
    *(
        replace(one, sample=_call(**one.sample.keywords))
        for one in metric_refusals((3, 4), (2, 4))
        if "dtype" not in one.sample.keywords
    ),
    Refusal(_call((4,)), ValueError, r"x must have shape \(..., rows, features\), got \(4,\)"),
    Refusal(_call(y=(2, 5)), ValueError, r"number of features.*\(3, 4\) and \(2, 5\)"),
    Refusal(_call((2, 3, 4), (3, 3, 4)), ValueError, r"x and y must.*broadcast.*\(2, 3, 4\) and \(3, 3, 4\)"),
    Refusal(_call(scale=None), TypeError, "scale must be a real number or an array, got None"),
    Refusal(_call(scale="2"), TypeError, "scale must be a real number or an array, got '2'"),
    Refusal(_call(scale=1j), TypeError, "scale must be a real number or an array, got 1j"),
    Refusal(_call(scale=math.nan), ValueError, "scale must be a finite number.*got nan"),
    Refusal(_call(scale=-math.inf), ValueError, "scale must be a finite number.*got -inf"),
    Refusal(_call(scale=1e39), ValueError, r"scale must be a finite number that fits float32, got 1e\+39"),
    Refusal(_call(bias=math.inf), ValueError, "bias must be -inf or a finite number.*got inf"),
)

LOGSUMEXP = Operator(
    "logsumexp",
    _of_two,
    _LAYOUTS,
    _REFUSALS,
    {name: {**row.keywords, "scale": -0.75 if row.is_distance else 1.5} for name, row in METRICS.items()},
)


def _by_position(x: Any, y: Any, scale: Any, bias: Any, **metric: Any) -> Any:
    return logsumexp(x, y, scale=scale, bias=bias, **metric)


class _ByPosition(Operator):
    @property
    def function(self) -> Callable[..., Any]:
        return _by_position


LOGSUMEXP_OF_FOUR = _ByPosition(
    "logsumexp",
    _of_four,
    (
        sample((3, 4), (5, 4), (), (5,)),
        sample((37, 19), (70, 19), (), (70,)),
        sample((4, 3), (5, 3), (), ()),
        sample((2, 4, 3), (2, 5, 3), (), (2, 1)),
        sample((4, 3), (5, 3), (), (2, 5)),
        sample((2, 1, 3, 4, 3), (5, 3), (), (2, 1, 5)),
        sample((3, 2, 4, 3), (2, 5, 3), (), (3, 2, 5), transposed=True),
        sample((4, 3), (0, 3), (), (0,)),
        sample((0, 3), (5, 3), (), (5,)),
        sample((4, 0), (5, 0), (), (5,)),
    ),
    (),
    {name: row.keywords for name, row in METRICS.items()},
)
