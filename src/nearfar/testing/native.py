"""The records of nearfar's own operators.

Sizes are odd on purpose. They leave remainders in SIMD tiles and summation blocks, and the largest
span several cache blocks.
"""

import math
from collections.abc import Sequence
from typing import Any

from nearfar.testing import formulas
from nearfar.testing.contract import Expected
from nearfar.testing.data import clustered, far, identical, tied
from nearfar.testing.dtypes import Floats
from nearfar.testing.metrics import METRICS, NORM_ORDERS, formula_for
from nearfar.testing.records import Operator, Refusal, Sample, Shape, sample
from nearfar.testing.reference import along, evaluate, every_pair, upper_triangle

Arrays = Sequence[Floats]


def _paired(arrays: Arrays, upstream: Any, axis: Any = -1, keepdims: bool = False, **metric: Any) -> Expected:
    return evaluate(formula_for(**metric), along(axis, keepdims), arrays, upstream)


def _cosine_similarity(arrays: Arrays, upstream: Any, **axes: Any) -> Expected:
    return _paired(arrays, upstream, metric="cosine_similarity", **axes)


def norm_reference(arrays: Arrays, upstream: Any, p: float = 2, axis: Any = None, keepdims: bool = False) -> Expected:
    return evaluate(formulas.minkowski(p), along(axis, keepdims), arrays, upstream)


def cdist_reference(arrays: Arrays, upstream: Any, **metric: Any) -> Expected:
    return evaluate(formula_for(**metric), every_pair, arrays, upstream)


def pdist_reference(arrays: Arrays, upstream: Any, **metric: Any) -> Expected:
    return evaluate(formula_for(**metric), upper_triangle, arrays, upstream)


def twice(shape: Shape, **options: Any) -> Sample:
    return sample(shape, shape, **options)


_PAIRED_LAYOUTS = (
    twice((3, 4)),
    twice((5,)),
    twice((67, 1)),
    twice((301, 3)),
    twice((35, 19)),
    twice((9, 130), keepdims=True),
    twice((3, 2100)),
    twice((20_011,)),
    twice((37, 21), axis=0),
    twice((2100, 3), axis=0),
    twice((2, 19, 5, 7), axis=1),
    twice((4, 3, 5), axis=(0, 2), keepdims=True),
    twice((4, 3, 5), axis=None),
    twice((33, 18), transposed=True),
    sample((41, 17), (17,)),
    sample((1, 17), (301, 17)),
    sample((2, 1, 5), (2, 7, 5)),
    sample((9, 1, 6), (1, 5, 6)),
    sample((6, 2, 1, 3), (6, 2, 4, 1), axis=0),
    twice((0, 4)),
    twice((3, 0)),
    sample((0, 4), (1, 4)),
    twice((19, 33), draw=far),
    twice((19, 33), draw=identical),
    twice((150, 2), draw=tied),
    twice((9, 40), draw=tied),
)

_NORM_LAYOUTS = (
    sample((3, 4), axis=-1),
    sample(()),
    sample((20_011,)),
    sample((7, 5, 3)),
    sample((7, 5), keepdims=True),
    sample((67, 1), axis=1),
    sample((301, 3), axis=1),
    sample((35, 19), axis=-1, keepdims=True),
    sample((3, 2100), axis=1),
    sample((2100, 3), axis=0),
    sample((2, 19, 5, 7), axis=1),
    sample((4, 3, 5), axis=(2, 0)),
    sample((4, 3), axis=()),
    sample((33, 18), axis=1, transposed=True),
    sample((0, 4), axis=1),
    sample((3, 0), axis=1),
    sample((150, 2), axis=1, draw=tied),
    sample((9, 40), axis=1, draw=tied),
)

ONE_SET_LAYOUTS = (
    sample((4, 3)),
    sample((1, 5)),
    sample((2, 1)),
    sample((203, 3)),
    sample((67, 19)),
    sample((7, 2100)),
    sample((2, 3, 9, 5)),
    sample((21, 10), transposed=True),
    sample((0, 5)),
    sample((4, 0)),
    sample((0, 3, 2)),
    sample((35, 70), draw=clustered),
    sample((40, 2), draw=tied),
)

TWO_SET_LAYOUTS = (
    sample((3, 4), (2, 4)),
    sample((1, 1), (1, 1)),
    sample((1, 37), (301, 37)),
    sample((301, 37), (1, 37)),
    sample((131, 3), (263, 3)),
    sample((37, 19), (70, 19)),
    sample((5, 2100), (9, 2100)),
    sample((2000, 5), (3, 5)),
    sample((2, 3, 7, 5), (2, 3, 4, 5)),
    sample((2, 1, 7, 5), (3, 4, 5)),
    sample((7, 5), (3, 4, 5)),
    sample((21, 10), (18, 10), transposed=True),
    sample((0, 5), (4, 5)),
    sample((4, 5), (0, 5)),
    sample((4, 0), (3, 0)),
    sample((0, 3, 2), (0, 4, 2)),
    sample((19, 33), (35, 33), draw=far),
    sample((33, 70), (35, 70), draw=clustered),
    twice((19, 33), draw=identical),
    sample((40, 2), (35, 2), draw=tied),
    sample((9, 40), (7, 40), draw=tied),
)


def _type_refusals(*shapes: Shape) -> tuple[Refusal, ...]:
    return (
        Refusal(sample(*shapes), TypeError, "x must hold real numbers.*complex64", ("complex64", "complex64")),
        Refusal(sample(*shapes, dtype="int32"), TypeError, "dtype must be a real floating type.*int32"),
    )


def metric_refusals(*shapes: Shape) -> tuple[Refusal, ...]:
    return (
        *_type_refusals(*shapes),
        Refusal(sample(*shapes, metric="euclid"), ValueError, "metric must be one of.*euclidean.*got 'euclid'"),
        Refusal(sample(*shapes, metric=2), TypeError, "metric must be.*got 2"),
        Refusal(sample(*shapes, metric="cosine", p=2), TypeError, "'cosine' takes only w, got the parameter p"),
        Refusal(sample(*shapes, p=3, q=1), TypeError, "'minkowski' takes only p and w, got the parameter q"),
        Refusal(sample(*shapes, p=-1), ValueError, "p must be at least 0.*got -1"),
        Refusal(sample(*shapes, p=math.nan), ValueError, "p must be.*got nan"),
        Refusal(sample(*shapes, p="2"), TypeError, "p must be a real number, got '2'"),
        Refusal(sample(*shapes, p=[2]), TypeError, r"p must be a real number, got \[2\]"),
    )


def _axis_refusals(*shapes: Shape) -> tuple[Refusal, ...]:
    return (
        Refusal(sample(*shapes, axis=2), ValueError, "axis 2 is out of range.*2 axes"),
        Refusal(sample(*shapes, axis=-3), ValueError, "axis -3 is out of range.*2 axes"),
        Refusal(sample(*shapes, axis=(1, -1)), ValueError, r"axis must name each axis once, got \(1, -1\)"),
        Refusal(sample(*shapes, axis=1.0), TypeError, "axis must be an integer.*got 1.0"),
    )


_PAIRED_REFUSALS = (
    *_axis_refusals((3, 4), (3, 4)),
    Refusal(sample((3, 4), (3, 5)), ValueError, r"same length.*\(3, 4\) and \(3, 5\)"),
    Refusal(sample((3, 4), (3, 1)), ValueError, r"same length.*\(3, 4\) and \(3, 1\)"),
    Refusal(sample((3, 4), (2, 4)), ValueError, r"broadcast.*\(3, 4\) and \(2, 4\)"),
    Refusal(twice((3, 4)), TypeError, "y must hold real numbers.*complex64", ("float32", "complex64")),
)

_METRIC_VARIANTS = {name: row.keywords for name, row in METRICS.items()}

NATIVE = (
    Operator(
        "paired", _paired, _PAIRED_LAYOUTS, (*_PAIRED_REFUSALS, *metric_refusals((3, 4), (3, 4))), _METRIC_VARIANTS
    ),
    Operator(
        "cosine_similarity", _cosine_similarity, _PAIRED_LAYOUTS, (*_PAIRED_REFUSALS, *_type_refusals((3, 4), (3, 4)))
    ),
    Operator(
        "vector_norm",
        norm_reference,
        _NORM_LAYOUTS,
        (
            *_axis_refusals((3, 4)),
            Refusal(sample((3,), p="fro"), TypeError, "p must be a real number, got 'fro'"),
            Refusal(sample((3,), p=math.nan), ValueError, "p must be.*got nan"),
            Refusal(sample((3,), dtype="int32"), TypeError, "dtype must be a real floating type.*int32"),
        ),
        {f"p{p:g}": {"p": p} for p in NORM_ORDERS},
        takes_complex=True,
    ),
    Operator(
        "cdist",
        cdist_reference,
        TWO_SET_LAYOUTS + ONE_SET_LAYOUTS,
        (
            *metric_refusals((3, 4), (2, 4)),
            Refusal(sample((4,), (2, 4)), ValueError, r"x must have shape \(..., rows, features\), got \(4,\)"),
            Refusal(sample((2, 4), ()), ValueError, r"y must have shape \(..., rows, features\), got \(\)"),
            Refusal(sample((3, 4), (2, 5)), ValueError, r"number of features.*\(3, 4\) and \(2, 5\)"),
            Refusal(sample((2, 3, 4), (3, 3, 4)), ValueError, r"broadcast.*\(2, 3, 4\) and \(3, 3, 4\)"),
        ),
        _METRIC_VARIANTS,
    ),
    Operator(
        "pdist",
        pdist_reference,
        ONE_SET_LAYOUTS,
        (
            *metric_refusals((3, 4)),
            Refusal(sample((4,)), ValueError, r"x must have shape \(..., rows, features\), got \(4,\)"),
        ),
        _METRIC_VARIANTS,
    ),
)
