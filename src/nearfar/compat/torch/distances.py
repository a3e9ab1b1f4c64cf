"""Drop-ins for `cosine_similarity`, `pairwise_distance`, `cdist` and `pdist`.

Each looks up one remembered plan, which holds every check that shapes and types decide.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nearfar.compat.torch import arguments, norms
from nearfar.compat.torch.arguments import check_pair, check_tensor, real
from nearfar.compat.torch.results import describe, finished
from nearfar.engines.job import Shape
from nearfar.frameworks import torch as framework
from nearfar.frameworks.dispatch import remembered
from nearfar.frameworks.replay import replayed
from nearfar.metrics.catalogue import Measure
from nearfar.operators.measures import floored_measure, norm_measure
from nearfar.operators.plans import Plan, plan_all_pairs, plan_paired
from nearfar.operators.schema import Description, Operand, Spec, described

_COMPUTE_MODES = ("use_mm_for_euclid_dist_if_necessary", "use_mm_for_euclid_dist", "donot_use_mm_for_euclid_dist")


class _Matched(NamedTuple):
    """A paired plan under PyTorch's broadcasting, which also stretches the reduced axis."""

    plan: Plan  # whose result has the working type
    dtype: torch.dtype
    stretched: tuple[Shape | None, Shape | None]

    def run(self, x1: Tensor, x2: Tensor) -> Tensor:
        first, second = self.stretched
        x1 = x1 if first is None else _summable(x1).expand(first)
        x2 = x2 if second is None else _summable(x2).expand(second)
        return finished(self.plan.run(framework, x1, x2), self.dtype)


def _summable(x: Tensor) -> Tensor:
    """The gradient of a stretched tensor is a sum, whose terms must not be rounded to a half type."""
    return x.float() if x.dtype in arguments.HALVES else x


def _stretched(x: Spec, aligned: Shape, axis: int, length: int) -> tuple[Spec, Shape | None]:
    """The input as the kernel gets it, and the shape to expand it to, if any."""
    if x.shape and aligned[axis] == length:
        return x, None
    shape = (*aligned[:axis], length, *aligned[axis + 1 :])
    return Spec(shape, torch.float32 if x.dtype in arguments.HALVES else x.dtype), shape


def _matched(
    measure: Measure, x1: Spec, x2: Spec, dim: int, keepdim: bool, dtype: torch.dtype, widest: str
) -> _Matched:
    arguments.check_broadcast(x1.shape, x2.shape)
    rank = max(len(x1.shape), len(x2.shape), 1)
    axis = arguments.axis_of(dim, rank)
    first, second = ((1,) * (rank - len(x.shape)) + tuple(x.shape) for x in (x1, x2))
    length = second[axis] if first[axis] == 1 else first[axis]
    keepdim = bool(keepdim) and len(x1.shape) + len(x2.shape) > 0
    (x1, for_x1), (x2, for_x2) = _stretched(x1, first, axis, length), _stretched(x2, second, axis, length)
    wider = dtype if dtype is torch.float64 else None
    plan = plan_paired(framework, measure, x1.shape, x2.shape, x1.dtype, x2.dtype, axis, keepdim, wider, widest)
    return _Matched(plan, dtype, (for_x1, for_x2))


@remembered
def _plan_cosine(shape1: Shape, shape2: Shape, dtype1: Any, dtype2: Any, dim: int, eps: float, widest: str) -> _Matched:
    dtype = torch.promote_types(dtype1, dtype2)
    arguments.check_floating(dtype, "x1 or x2")
    if not eps >= 0:
        raise RuntimeError(f"eps must be non-negative, got {eps}")
    measure = floored_measure("cosine_similarity", float(eps))
    return _matched(measure, Spec(shape1, dtype1), Spec(shape2, dtype2), dim, False, dtype, widest)


def _describe_cosine(x1: Operand, x2: Operand, dim: int, eps: float, axis: int | None) -> Description:
    dim = dim if axis is None else axis
    call = _plan_cosine(x1.shape, x2.shape, x1.dtype, x2.dtype, dim, real(eps, "eps"), x1.widest)
    return describe(call.plan, call.dtype)


@described(_describe_cosine, ("x1", "x2"))
@replayed
def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8, *, axis: int | None = None) -> Tensor:
    """`torch.nn.functional.cosine_similarity`: along `dim` of the broadcast inputs, each norm floored at `eps`."""
    check_pair(x1, x2)
    dim, widest = dim if axis is None else axis, framework.widest_float(x1)
    return _plan_cosine(x1.shape, x2.shape, x1.dtype, x2.dtype, dim, real(eps, "eps"), widest).run(x1, x2)


@remembered
def _plan_pairwise(
    shape1: Shape,
    shape2: Shape,
    dtype1: Any,
    dtype2: Any,
    p: float,
    eps: float,
    keepdim: bool,
    default: Any,
    widest: str,
) -> _Matched:
    dtype = torch.promote_types(dtype1, dtype2)
    with_axes = dtype1 if len(shape1) > 0 else dtype2
    if (len(shape1) == 0) != (len(shape2) == 0) and with_axes.is_floating_point:
        dtype = with_axes  # a 0-d tensor does not promote a floating one
    arguments.check_order(p)
    measure = norm_measure(p, float(eps))
    dtype = dtype if dtype.is_floating_point else default
    call = _matched(measure, Spec(shape1, dtype1), Spec(shape2, dtype2), -1, keepdim, dtype, widest)
    arguments.check_identity(p, call.plan.job.x_shape, (-1,))
    return call


def _describe_pairwise(x1: Operand, x2: Operand, p: float, eps: float, keepdim: bool) -> Description:
    p, eps, default = real(p, "p"), real(eps, "eps"), torch.get_default_dtype()
    if x1.dtype.is_complex or x2.dtype.is_complex:
        arguments.check_broadcast(x1.shape, x2.shape)
        gaps = x1._replace(
            shape=torch.broadcast_shapes(x1.shape, x2.shape), dtype=torch.promote_types(x1.dtype, x2.dtype)
        )
        outputs, flops, _ = norms.describe_vector_norm(gaps, p, -1, keepdim, None)
        return Description(outputs, flops + 3 * math.prod(gaps.shape))
    call = _plan_pairwise(x1.shape, x2.shape, x1.dtype, x2.dtype, p, eps, keepdim, default, x1.widest)
    return describe(call.plan, call.dtype)


@described(_describe_pairwise, ("x1", "x2"))
@replayed
def pairwise_distance(x1: Tensor, x2: Tensor, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False) -> Tensor:
    """`torch.nn.functional.pairwise_distance`: the p-norm of x1 - x2 + eps along the last axis."""
    check_tensor(x1, "x1")
    check_tensor(x2, "x2")
    if not (x1.is_cpu and x2.is_cpu):  # a 0-d CPU tensor goes with any device
        x1 = x1.to(x2.device) if x1.is_cpu and not x1.ndim else x1
        x2 = x2.to(x1.device) if x2.is_cpu and not x2.ndim else x2
        check_pair(x1, x2)
    p, eps, first, second = real(p, "p"), real(eps, "eps"), x1.dtype, x2.dtype
    if first.is_complex or second.is_complex:
        return norms.vector_norm(x1 - x2 + eps, p, -1, keepdim)
    default, widest = torch.get_default_dtype(), framework.widest_float(x1)
    return _plan_pairwise(x1.shape, x2.shape, first, second, p, eps, keepdim, default, widest).run(x1, x2)


@remembered
def _plan_cdist(
    shape1: Shape, shape2: Shape, dtype1: Any, dtype2: Any, p: float, mode: str, is_one_set: bool
) -> tuple[Plan, torch.dtype]:
    if mode not in _COMPUTE_MODES:
        raise ValueError(f"{mode} is not a valid value for compute_mode; expected one of {', '.join(_COMPUTE_MODES)}")
    for name, shape, dtype in (("x1", shape1, dtype1), ("x2", shape2, dtype2)):
        if len(shape) < 2:
            raise RuntimeError(f"{name} must have at least 2 dimensions, got shape {tuple(shape)}")
        arguments.check_floating(dtype, name)
    if shape1[-1] != shape2[-1]:
        raise RuntimeError(f"x1 and x2 must have the same number of columns, got {tuple(shape1)} and {tuple(shape2)}")
    arguments.check_broadcast(shape1, shape2, skipped=2)
    arguments.check_order(p, 0)
    y_shape, y_dtype = (None, None) if is_one_set else (shape2, dtype2)
    plan = plan_all_pairs(framework, norm_measure(p), shape1, y_shape, dtype1, y_dtype, False, None, "float64")
    return plan, torch.promote_types(dtype1, dtype2)


def _describe_cdist(x1: Operand, x2: Operand, p: float, compute_mode: str) -> Description:
    return describe(*_plan_cdist(x1.shape, x2.shape, x1.dtype, x2.dtype, real(p, "p"), compute_mode, x1 is x2))


@described(_describe_cdist, ("x1", "x2"))
@replayed
def cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = "use_mm_for_euclid_dist_if_necessary") -> Tensor:
    """`torch.cdist`: the p-norm distance of every pair of rows. Each `compute_mode` gives the accurate result."""
    check_pair(x1, x2)
    plan, dtype = _plan_cdist(x1.shape, x2.shape, x1.dtype, x2.dtype, real(p, "p"), compute_mode, x1 is x2)
    return finished(plan.run(framework, x1, None if x1 is x2 else x2), dtype, autocasts_on_cpu=True)


@remembered
def _plan_pdist(shape: Shape, dtype: Any, p: float) -> Plan:
    if len(shape) != 2:
        raise RuntimeError(f"input must have 2 dimensions, got shape {tuple(shape)}")
    arguments.check_floating(dtype, "input")
    arguments.check_order(p, 0)
    return plan_all_pairs(framework, norm_measure(p), shape, None, dtype, None, True, None, "float64")


def _describe_pdist(input: Operand, p: float) -> Description:
    return describe(_plan_pdist(input.shape, input.dtype, real(p, "p")), input.dtype)


@described(_describe_pdist, ("input",))
@replayed
def pdist(input: Tensor, p: float = 2) -> Tensor:
    """`torch.nn.functional.pdist`: the p-norm distances between rows, as the condensed upper triangle."""
    check_tensor(input, "input")
    dtype = input.dtype
    return finished(framework.run(_plan_pdist(input.shape, dtype, real(p, "p")).job, input, None), dtype)


class CosineSimilarity(torch.nn.CosineSimilarity):
    """`torch.nn.CosineSimilarity`, on nearfar's kernels."""

    def forward(self, x1: Tensor, x2: Tensor) -> Tensor:
        return cosine_similarity(x1, x2, self.dim, self.eps)


class PairwiseDistance(torch.nn.PairwiseDistance):
    """`torch.nn.PairwiseDistance`, on nearfar's kernels."""

    def forward(self, x1: Tensor, x2: Tensor) -> Tensor:
        return pairwise_distance(x1, x2, self.norm, self.eps, self.keepdim)
