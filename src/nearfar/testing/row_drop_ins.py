"""The records of `nearfar.compat.caffe2` and `nearfar.compat.paddle`."""

import math
from typing import Any

import numpy as np

from nearfar.testing import formulas
from nearfar.testing.contract import Expected
from nearfar.testing.data import far, identical, tied, vanishing
from nearfar.testing.formulas import Formula
from nearfar.testing.native import Arrays, twice
from nearfar.testing.records import Operator, Refusal, sample
from nearfar.testing.reference import FILLER, Positions, along, evaluate


def _rows(*sides: Positions) -> list[Positions]:
    return [side.reshape(side.shape[0] if side.ndim else 1, math.prod(side.shape[1:])) for side in sides]


def _padded_dot(arrays: Arrays, upstream: Any, pad_value: float = 0.0, replicate: bool = False) -> Expected:
    def extended(*sides: Positions) -> list[Positions]:
        rows = _rows(*sides)
        width = max(side.shape[1] for side in rows)
        if replicate:
            return [np.tile(side, width // max(side.shape[1], 1)) for side in rows]
        return [np.pad(side, ((0, 0), (0, width - side.shape[1])), constant_values=FILLER) for side in rows]

    return evaluate(formulas.dot, extended, arrays, upstream, pad_value)


def _cos_sim(arrays: Arrays, upstream: Any) -> Expected:
    return evaluate(formulas.cosine(), lambda *sides: along(1, keepdims=True)(*_rows(*sides)), arrays, upstream)


_EQUAL_SHAPES = (
    twice((3, 4)),
    twice(()),
    twice((37,)),
    twice((301, 3)),
    twice((5, 2100)),
    twice((4, 3, 5, 2)),
    twice((4, 3, 5), transposed=True),
    twice((0, 4)),
    twice((3, 0)),
    twice((0,)),
    twice((19, 33), draw=far),
    twice((19, 33), draw=identical),
)
_COMPLEX = Refusal(twice((3, 4)), TypeError, "y must hold real numbers.*complex64", ("float32", "complex64"))


def _caffe2(name: str, formula: Formula) -> Operator:
    def reference(arrays: Arrays, upstream: Any) -> Expected:
        return evaluate(formula, _rows, arrays, upstream)

    refusals = (
        _COMPLEX,
        Refusal(sample((3, 4), (1, 4)), ValueError, r"same shape, got \(3, 4\) and \(1, 4\)"),
        Refusal(sample((3, 4), (3, 2, 2)), ValueError, r"same shape, got \(3, 4\) and \(3, 2, 2\)"),
    )
    layouts = (*_EQUAL_SHAPES, twice((150, 2), draw=tied), twice((43, 5), draw=vanishing))
    return Operator(f"compat.caffe2.{name}", reference, layouts, refusals, gradient_name=f"{name}_gradient")


ROW_DROP_INS = (
    _caffe2("squared_l2_distance", formulas.sqeuclidean(0.5)),
    _caffe2("l1_distance", formulas.minkowski(1, flat_within=1e-12)),
    _caffe2("dot_product", formulas.dot),
    _caffe2("cosine_similarity", formulas.cosine(1e-6)),
    Operator(
        "compat.caffe2.dot_product_with_padding",
        _padded_dot,
        (
            sample((3, 4), (3, 2)),
            sample((3, 2), (3, 6)),
            sample((37, 130), (37, 1)),
            sample((5, 700), (5, 2100)),
            sample((4, 3, 4), (4, 2, 2), transposed=True),
            sample((0, 4), (0, 2)),
            sample((3, 7), (3, 5), replicate=False),
            sample((3, 0), (3, 5), replicate=False),
            *_EQUAL_SHAPES,
        ),
        (
            _COMPLEX,
            Refusal(sample((3, 4), (2, 4)), ValueError, r"same rank and rows.*\(3, 4\) and \(2, 4\)"),
            Refusal(sample((3, 4), (3,)), ValueError, r"same rank and rows.*\(3, 4\) and \(3,\)"),
            Refusal(sample((3, 4), (3, 3), replicate=True), ValueError, "divide the other, got widths 4 and 3"),
            Refusal(sample((3, 0), (3, 3), replicate=True), ValueError, "divide the other, got widths 0 and 3"),
            Refusal(twice((3, 4), pad_value="0"), TypeError, "pad_value must be a real number, got '0'"),
        ),
        {"padded": {"pad_value": 0.7}, "zeros": {}, "replicated": {"replicate": True}},
        gradient_name="dot_product_with_padding_gradient",
    ),
    Operator(
        "compat.paddle.cos_sim",
        _cos_sim,
        (
            *(one for one in _EQUAL_SHAPES if len(one.shapes[0]) >= 2),
            sample((301, 19), (1, 19)),
            sample((5, 3, 4), (1, 3, 4)),
            sample((0, 4), (1, 4)),
            twice((150, 2), draw=tied),
        ),
        (
            _COMPLEX,
            Refusal(twice((4,)), ValueError, r"x must have shape \(rows, features, ...\).*\(4,\) and \(4,\)"),
            Refusal(sample((3, 4), (2, 4)), ValueError, r"y the same or with one row, got \(3, 4\) and \(2, 4\)"),
            Refusal(sample((1, 4), (3, 4)), ValueError, r"y the same or with one row, got \(1, 4\) and \(3, 4\)"),
            Refusal(sample((3, 4), (3, 5)), ValueError, r"y the same or with one row, got \(3, 4\) and \(3, 5\)"),
        ),
        gradient_name="cos_sim_grad",
    ),
)
