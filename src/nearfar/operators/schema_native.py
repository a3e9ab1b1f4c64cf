"""The schemas of nearfar's own operators."""

import math
from typing import Any

from nearfar.operators.all_pairs import cdist, pdist
from nearfar.operators.measures import named_measure, norm_measure
from nearfar.operators.paired import cosine_similarity, paired, vector_norm
from nearfar.operators.plans import plan_all_pairs, plan_paired
from nearfar.operators.schema import Description, Operand, described, description_of

_PART_TYPES = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}


def _paired(x: Operand, y: Operand, metric: Any, axis: Any, keepdims: bool, dtype: Any, params: Any) -> Description:
    measure = named_measure(metric, params)
    plan = plan_paired(x.framework, measure, x.shape, y.shape, x.dtype, y.dtype, axis, keepdims, dtype, x.widest)
    return description_of(plan, x)


def _cosine_similarity(**arguments: Any) -> Description:
    return _paired(metric="cosine_similarity", params={}, **arguments)


def describe_norm(x: Operand, p: float, axis: Any, keepdims: bool, dtype: Any) -> Description:
    part_type = _PART_TYPES.get(x.framework.type_name(x.dtype))
    real = x.result((), part_type).dtype if part_type else x.dtype
    plan = plan_paired(x.framework, norm_measure(p), x.shape, None, real, None, axis, keepdims, dtype, x.widest)
    outputs, flops, _ = description_of(plan, x)
    # The 2-norm takes both parts as coordinates. Any other first takes each element's modulus.
    modulus_flops = (2 if p == 2 else 5) * math.prod(x.shape) if part_type else 0
    return Description(outputs, flops + modulus_flops)


def _all_pairs(
    x: Operand, y: Operand | None, metric: Any, dtype: Any, params: Any, condensed: bool = False
) -> Description:
    y_shape, y_dtype = (None, None) if y is None or y is x else (y.shape, y.dtype)
    measure = named_measure(metric, params)
    plan = plan_all_pairs(x.framework, measure, x.shape, y_shape, x.dtype, y_dtype, condensed, dtype, x.widest)
    return description_of(plan, x)


def _pdist(**arguments: Any) -> Description:
    return _all_pairs(y=None, condensed=True, **arguments)


described(_paired)(paired)
described(_cosine_similarity)(cosine_similarity)
described(describe_norm, ("x",))(vector_norm)
described(_all_pairs)(cdist)
described(_pdist, ("x",))(pdist)
