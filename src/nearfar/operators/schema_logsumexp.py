"""The schema of `logsumexp`."""

import math
from dataclasses import replace
from typing import Any

from nearfar.operators.logsumexp import logsumexp
from nearfar.operators.logsumexp_plans import as_number, check_framework, check_number, plan_logsumexp
from nearfar.operators.measures import named_measure
from nearfar.operators.schema import Description, Operand, byte_count, described, operand_of
from nearfar.operators.schema_flops import forward_flops

# For each pair: the scale, the comparison with the peak, its subtraction, the exponential and the sum.
_PAIR_FLOPS = 5


def _describe(x: Operand, y: Operand, metric: Any, scale: Any, bias: Any, params: Any) -> Description:
    measure, given = named_measure(metric, params), {"scale": scale} | ({} if bias is None else {"bias": bias})
    numbers = {name: as_number(value, name) for name, value in given.items()}
    arrays = {name: operand_of(value, name) for name, value in given.items() if numbers[name] is None}
    for name, array in arrays.items():
        check_framework(x.framework, array.framework, name)
    scale, bias = (arrays[name][:2] if name in arrays else None for name in ("scale", "bias"))
    plan = plan_logsumexp(x.framework, measure, x[:2], y[:2], scale, bias, x.widest)
    job = plan.job
    for name, number in numbers.items():
        if number is not None:
            check_number(number, name, job.working_type)
    pairs = replace(job, pattern="all_pairs", out_shape=(*job.out_shape, y.shape[-2]))
    flops = forward_flops(pairs) + (_PAIR_FLOPS + ("bias" in given)) * math.prod(pairs.out_shape)
    return Description((x.result(plan.shape, job.working_type),), flops, sum(map(byte_count, arrays.values())))


described(_describe)(logsumexp)
