"""Drop-ins for `torch.linalg.vector_norm` and `torch.norm`."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from nearfar.compat.torch import arguments
from nearfar.compat.torch.arguments import check_tensor, real
from nearfar.compat.torch.results import finished, written
from nearfar.engines.job import Array, Job, Shape
from nearfar.frameworks import torch as framework
from nearfar.frameworks.dispatch import remembered
from nearfar.frameworks.replay import replayed
from nearfar.operators import paired
from nearfar.operators.measures import norm_measure
from nearfar.operators.plans import plan_paired
from nearfar.operators.schema import Description, Operand, Spec, described
from nearfar.operators.schema_native import describe_norm

Dim: TypeAlias = int | Sequence[int] | None

_PART_TYPES = {torch.complex32: torch.float16, torch.complex64: torch.float32, torch.complex128: torch.float64}


class NormPlan(NamedTuple):
    job: Job  # for complex input, that of the elements' moduli
    dtype: torch.dtype
    is_complex: bool


def _axes(dim: Dim, rank: int) -> tuple[int, ...]:
    """No dims mean all of them."""
    given = () if dim is None else dim if isinstance(dim, (tuple, list)) else (dim,)
    axes = [arguments.axis_of(one, rank) for one in given]
    if len(set(axes)) < len(axes):
        raise RuntimeError(f"a dim appears multiple times in the list of dims {dim}")
    return tuple(axes) if axes and rank else tuple(range(rank))


@remembered
def plan_norm(shape: Shape, given: torch.dtype, p: float, dim: Dim, keepdim: bool, dtype: Any) -> NormPlan:
    arguments.check_floating(_PART_TYPES.get(given, given), "the input, or each part of a complex one,")
    dtype = given if dtype is None else dtype
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype must be a torch.dtype, got {dtype!r}")
    if dtype.is_complex != given.is_complex:
        raise RuntimeError(f"dtype must be complex exactly if the input is, got {dtype} for input of {given}")
    result = _PART_TYPES.get(dtype, dtype)
    arguments.check_floating(result, "the result")
    if torch.promote_types(given, dtype) != dtype:
        raise RuntimeError(f"the input's dtype {given} must be convertible without narrowing to dtype, got {dtype}")
    arguments.check_order(p)
    axes = _axes(dim, len(shape))
    arguments.check_identity(p, shape, axes)
    part, wider = _PART_TYPES.get(given, given), result if result is torch.float64 else None
    plan = plan_paired(framework, norm_measure(p), shape, None, part, None, axes, keepdim, wider, "float64")
    return NormPlan(plan.job, result, given.is_complex)


def unrounded_norm(x: Tensor, plan: NormPlan) -> Array:
    """In the working type."""
    job = plan.job
    if plan.is_complex:
        return paired.vector_norm(x, job.params.p, job.axes, dtype=getattr(torch, job.working_type)).reshape(
            job.out_shape
        )
    return framework.run(job, x, None)


def _norm(x: Tensor, p: float, dim: Dim, keepdim: bool, dtype: torch.dtype | None, out: Tensor | None) -> Tensor:
    plan = plan_norm(x.shape, x.dtype, p, tuple(dim) if isinstance(dim, list) else dim, keepdim, dtype)
    result = unrounded_norm(x, plan)
    if out is None:
        return finished(result, plan.dtype) if dtype is None else result.to(plan.dtype)
    if isinstance(out, Tensor) and out.dtype != plan.dtype:
        raise RuntimeError(f"out must have dtype {plan.dtype}, got {out.dtype}")
    return written(result, out)


def describe_vector_norm(x: Operand, ord: Any, dim: Dim, keepdim: bool, dtype: Any, **aliases: Any) -> Description:
    dim = dim if aliases.get("axis") is None else aliases["axis"]
    keepdim, p = bool(keepdim or aliases.get("keepdims")), real(ord, "ord")
    plan = plan_norm(x.shape, x.dtype, p, dim, keepdim, dtype)
    return describe_norm(x, p, plan.job.axes, keepdim, plan.dtype)


@described(describe_vector_norm, ("x",))
@replayed
def vector_norm(
    x: Tensor,
    ord: float = 2,
    dim: Dim = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    axis: Dim = None,
    keepdims: bool = False,
) -> Tensor:
    """`torch.linalg.vector_norm`: the norm of order `ord` over `dim`, or over everything."""
    dim, keepdim = dim if axis is None else axis, keepdim or keepdims
    if isinstance(x, Tensor) and x.is_sparse:  # PyTorch takes it from 2.14 on
        result: Tensor = torch.linalg.vector_norm(x, ord, dim, keepdim, dtype=dtype, out=out)
        return result
    check_tensor(x, "x")
    return _norm(x, real(ord, "ord"), dim, keepdim, dtype, out)


def _vector_order(p: Any, dim: Dim) -> float | None:
    """The order of the vector norm that `norm` means, or None for the nuclear norm."""
    if not isinstance(p, str):
        return 2.0 if p is None else real(p, "p")
    if p not in ("fro", "nuc"):
        raise RuntimeError(f"p must be a number, 'fro' or 'nuc', got {p!r}")
    if isinstance(dim, (tuple, list)) and len(dim) > 2:
        raise RuntimeError(f"dim must name at most 2 dimensions for p={p!r}, got {dim}")
    return 2.0 if p == "fro" else None


def _describe_norm(input: Operand, p: Any, dim: Dim, keepdim: bool, out: Any, dtype: Any) -> Description:
    order = _vector_order(p, dim)
    if order is not None:
        return describe_vector_norm(input, order, dim, keepdim, dtype)
    result = torch.norm(torch.empty(input.shape, dtype=input.dtype, device="meta"), p, dim, keepdim, dtype=dtype)
    short, long = sorted(input.shape[axis] for axis in _axes(dim, len(input.shape)))
    bidiagonalization = 4 * short * short * (3 * long - short) // 3
    return Description((Spec(tuple(result.shape), result.dtype),), math.prod(result.shape) * bidiagonalization)


@described(_describe_norm, ("input",))
@replayed
def norm(
    input: Tensor,
    p: float | str | None = "fro",
    dim: Dim = None,
    keepdim: bool = False,
    out: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`torch.norm`: a vector norm for "fro" and any numeric `p`. "nuc" and sparse input are left to PyTorch."""
    order = _vector_order(p, dim)
    if order is None or (isinstance(input, Tensor) and input.is_sparse):
        result: Tensor = torch.norm(input, p, dim, keepdim, out, dtype)
        return result
    check_tensor(input, "input")
    return _norm(input, order, dim, keepdim, dtype, out)
