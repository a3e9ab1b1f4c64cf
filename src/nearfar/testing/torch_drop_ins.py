"""The records of `nearfar.compat.torch`."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.random import Generator

from nearfar.testing import formulas
from nearfar.testing.contract import Expected, ExpectedGradient, ExpectedValues
from nearfar.testing.data import far, identical, tied, vanishing
from nearfar.testing.dtypes import FLOATS, REALS, Floats
from nearfar.testing.native import ONE_SET_LAYOUTS, TWO_SET_LAYOUTS, Arrays, cdist_reference, pdist_reference, twice
from nearfar.testing.records import Operator, Refusal, Shape, normal, sample
from nearfar.testing.reference import along, evaluate, upstream_for


def _axes(dim: Any, arrays: Arrays) -> Any:
    """PyTorch reduces everything if it is given no dims, or only 0-d tensors."""
    return None if dim == () or not any(array.ndim for array in arrays) else dim


def _cosine_similarity(arrays: Arrays, upstream: Any, dim: int = 1, eps: float = 1e-8) -> Expected:
    return evaluate(formulas.cosine(eps), along(_axes(dim, arrays)), arrays, upstream)


def _pairwise(arrays: Arrays, upstream: Any, p: float = 2, eps: float = 1e-6, keepdim: bool = False) -> Expected:
    return evaluate(formulas.minkowski(p, eps), along(_axes(-1, arrays), keepdim), arrays, upstream)


def _cdist(arrays: Arrays, upstream: Any, p: float = 2, compute_mode: str = "") -> Expected:
    return cdist_reference(arrays, upstream, p=p)


def _vector_norm(arrays: Arrays, upstream: Any, ord: float = 2, dim: Any = None, keepdim: bool = False) -> Expected:
    return evaluate(formulas.minkowski(ord), along(_axes(dim, arrays), keepdim), arrays, upstream)


def _norm(arrays: Arrays, upstream: Any, p: Any = "fro", **dims: Any) -> Expected:
    return _vector_norm(arrays, upstream, 2 if p == "fro" else p, **dims)


@np.errstate(all="ignore")
def _normalize(arrays: Arrays, upstream: Any, p: float = 2, dim: Any = 1, eps: float = 1e-12) -> Expected:
    (x,), axes = arrays, _axes(dim, arrays)
    upstream = upstream_for(x.shape) if upstream is None else upstream
    norms = _vector_norm(arrays, None, p, dim, keepdim=True).values
    divisor = np.maximum(norms.exact, eps)
    out = np.asarray(x / divisor)
    # The gradient has a direct term, and one through the norm unless the floor hides it.
    is_free = norms.exact >= eps
    through = _vector_norm(arrays, -(upstream * out).sum(axes, keepdims=True) * is_free, p, dim, True).gradients[0]
    sizes = _vector_norm(arrays, np.abs(upstream * out).sum(axes, keepdims=True), p, dim, True).gradients[0]
    direct_size = np.sqrt(np.square(upstream).sum(axes, keepdims=True))
    exact, error_scale = (upstream + through.exact) / divisor, (direct_size + sizes.error_scale) / divisor
    gradient = ExpectedGradient(np.asarray(exact), np.asarray(error_scale), through.row)
    return Expected(ExpectedValues(out, np.asarray(np.abs(out) / min(abs(p) or 1, 1))), upstream, (gradient,))


def _small(random: Generator, shapes: Sequence[Shape]) -> list[Floats]:
    """Norms on both sides of a floor of 0.5."""
    return [0.25 * array for array in normal(random, shapes)]


def _orders(*orders: Any, name: str = "p") -> dict[str, dict[str, Any]]:
    return {f"p{p}": {name: p} for p in orders}


_COSINE_LAYOUTS = (
    twice((3, 4)),
    twice((5, 5), dim=1),
    twice((5, 5), dim=-1),
    twice((5,), dim=0, eps=0.5),
    twice((67, 4), eps=0.5, draw=_small),
    twice((67, 4), eps=0, draw=tied),
    twice((), dim=0),
    twice((), dim=-1),
    twice((5, 6, 7), dim=0),
    twice((5, 6, 7), dim=2),
    sample((1, 2, 3), (2, 1, 3)),
    sample((1, 2, 3), (2, 1, 3), dim=-1),
    sample((1, 2, 3), (2, 1, 3), dim=0),
    sample((4, 19), (4, 1)),
    sample((), (4, 19)),
    sample((19,), (4, 19), dim=0),
    twice((35, 130)),
    twice((0, 4)),
    sample((3, 0), (3, 1)),
)

_PAIRWISE_LAYOUTS = (
    twice((3, 4)),
    twice((5,), keepdim=True),
    twice((), keepdim=True),
    twice((301, 3), eps=0.25),
    twice((35, 130), draw=far),
    twice((19, 33), draw=identical),
    twice((150, 2), draw=tied, eps=-1.0),
    sample((2, 7, 19), (19,)),
    sample((4, 19), (4, 1), keepdim=True),
    sample((), (4, 19)),
    twice((0, 4)),
)

_NORM_LAYOUTS = (
    sample((3, 4), dim=1),
    sample(()),
    sample((), dim=0, keepdim=True),
    sample((2100,)),
    sample((4, 3, 5), keepdim=True),
    sample((4, 3, 5), dim=()),
    sample((4, 3, 5), dim=(2, 0)),
    sample((37, 21), dim=0, keepdim=True),
    sample((150, 2), dim=-1, draw=tied),
    sample((0, 4), dim=1),
)

_NORMALIZE_LAYOUTS = (
    sample((3, 4)),
    sample((), dim=0),
    sample((35, 130)),
    sample((2, 19, 5, 7)),
    sample((4, 3, 5), dim=(0, 2)),
    sample((33, 18), transposed=True),
    sample((67, 4), eps=0.5, draw=_small),
    sample((0, 4)),
)

_INTEGER, _COMPLEX = ("int64", "int64"), ("complex64", "complex64")
_NO_BROADCAST = Refusal(sample((3, 4), (3, 5)), RuntimeError, r"broadcast, got \(3, 4\) and \(3, 5\)")


def _norm_refusals(order: str) -> tuple[Refusal, ...]:
    return (
        Refusal(sample((3, 4)), RuntimeError, "floating dtype.*int64", _INTEGER),
        Refusal(sample((3, 4), dim=2), IndexError, r"Dimension out of range.*\[-2, 1\], but got 2"),
        Refusal(sample((3, 4), dim=(1, -1)), RuntimeError, "appears multiple times"),
        Refusal(sample((3, 4), dim=1.0), TypeError, "dim must be an integer, got 1.0"),
        Refusal(sample((3, 0), dim=1, **{order: math.inf}), RuntimeError, "does not have an identity"),
        Refusal(sample((3, 0), dim=1, **{order: -1}), RuntimeError, "does not have an identity"),
        Refusal(sample((3, 4), **{order: 1j}), RuntimeError, f"{order} must be a real number, got 1j"),
    )


def _drop_in(name: str, *fields: Any, **options: Any) -> Operator:
    shared: dict[str, Any] = {"frameworks": ("torch",), "input_types": FLOATS, "keeps_type": True}
    return Operator(f"compat.torch.{name}", *fields, **shared | options)


TORCH_DROP_INS = (
    _drop_in(
        "cosine_similarity",
        _cosine_similarity,
        _COSINE_LAYOUTS,
        (
            _NO_BROADCAST,
            Refusal(twice((3, 4)), RuntimeError, "floating dtype.*int64", _INTEGER),
            Refusal(twice((3, 4)), RuntimeError, "floating dtype.*complex64", _COMPLEX),
            Refusal(twice((3, 4), dim=2), IndexError, r"Dimension out of range.*\[-2, 1\], but got 2"),
            Refusal(twice(()), IndexError, r"Dimension out of range.*\[-1, 0\], but got 1"),
            Refusal(twice((3, 4), dim=None), TypeError, "dim must be an integer, got None"),
            Refusal(twice((3, 4), eps=-1), RuntimeError, "eps must be non-negative, got -1"),
            Refusal(twice((3, 4), eps="a"), TypeError, "eps must be a real number, got 'a'"),
        ),
    ),
    _drop_in(
        "pairwise_distance",
        _pairwise,
        _PAIRWISE_LAYOUTS,
        (
            _NO_BROADCAST,
            Refusal(twice((3, 0), p=math.inf), RuntimeError, "does not have an identity"),
            Refusal(twice((3, 4), p="a"), TypeError, "p must be a real number, got 'a'"),
        ),
        _orders(2, 1, math.inf),
        input_types=REALS,
        takes_complex=True,
    ),
    _drop_in(
        "cdist",
        _cdist,
        (
            *TWO_SET_LAYOUTS,
            sample((30, 4), (27, 4), draw=far, compute_mode="use_mm_for_euclid_dist"),
            sample((30, 4), (27, 4), draw=far, compute_mode="donot_use_mm_for_euclid_dist"),
        ),
        (
            Refusal(sample((4,), (2, 4)), RuntimeError, r"x1 must have at least 2 dimensions, got shape \(4,\)"),
            Refusal(sample((3, 4), (2, 5)), RuntimeError, r"number of columns, got \(3, 4\) and \(2, 5\)"),
            Refusal(sample((2, 3, 4), (3, 3, 4)), RuntimeError, r"broadcast, got \(2, 3, 4\) and \(3, 3, 4\)"),
            Refusal(twice((3, 4)), RuntimeError, "x2 must have a real floating dtype.*int64", ("float32", "int64")),
            Refusal(twice((3, 4), p=-1), RuntimeError, "p must be a number of at least 0, got -1"),
            Refusal(twice((3, 4), p=math.nan), RuntimeError, "p must be a number of at least 0, got nan"),
            Refusal(twice((3, 4), compute_mode="fast"), ValueError, "fast is not a valid value for compute_mode"),
        ),
        _orders(2, 0, 0.5, 1, 1.5, 2.5, 3, math.inf),
    ),
    _drop_in(
        "pdist",
        pdist_reference,
        tuple(one for one in ONE_SET_LAYOUTS if len(one.shapes[0]) == 2),
        (
            Refusal(sample((2, 3, 4)), RuntimeError, r"input must have 2 dimensions, got shape \(2, 3, 4\)"),
            Refusal(sample((3, 4)), RuntimeError, "floating dtype.*int64", _INTEGER),
            Refusal(sample((3, 4), p=-1), RuntimeError, "p must be a number of at least 0, got -1"),
        ),
        _orders(2, 0, 1, 2.5, math.inf),
    ),
    _drop_in(
        "norm",
        _norm,
        _NORM_LAYOUTS,
        (
            *_norm_refusals("p"),
            Refusal(sample((3, 4), p="max"), RuntimeError, "p must be a number, 'fro' or 'nuc', got 'max'"),
            Refusal(sample((2, 3, 4), dim=(0, 1, 2)), RuntimeError, "at most 2 dimensions for p='fro'"),
        ),
        _orders("fro", 1, 0, math.inf, -2),
        takes_complex=True,
    ),
    _drop_in(
        "vector_norm",
        _vector_norm,
        _NORM_LAYOUTS,
        (*_norm_refusals("ord"), Refusal(sample((3, 4), ord="fro"), TypeError, "ord must be a real number, got 'fro'")),
        _orders(2, 0.5, 3, -math.inf, name="ord"),
        takes_complex=True,
    ),
    _drop_in(
        "normalize",
        _normalize,
        (*_NORMALIZE_LAYOUTS, sample((40, 3), draw=vanishing, eps=1e-3)),
        _norm_refusals("p"),
        _orders(2, 1, 3, math.inf),
        takes_complex=True,
    ),
)
