"""For operators that combine several kernels' results, any of which may overflow although the answer fits."""

import math
from collections.abc import Callable

from nearfar.engines.choice import chosen
from nearfar.engines.job import Array
from nearfar.engines.refusals import is_on_host
from nearfar.frameworks.dispatch import Framework


def may_look(framework: Framework, x: Array) -> bool:
    """Only the CPU engine's concrete arrays can be asked without a wait or a broken trace."""
    return framework.is_concrete(x) and chosen.name != "portable" and is_on_host(x)


def is_finite(framework: Framework, x: Array) -> bool:
    """For an array that `may_look` allows."""
    sizes = abs(framework.arrays.detach(x))
    return 0 in x.shape or math.isfinite(sizes.max())


def quick_or_safe(framework: Framework, quick: Callable[[], Array], safe: Callable[[], Array], *inputs: Array) -> Array:
    """The quick result where it can be seen to be finite, and otherwise the safe one."""
    with framework.arrays.quiet():
        if not all(may_look(framework, one) for one in inputs):
            return safe()
        out = quick()
        if is_finite(framework, out):
            return out
        return framework.xp.where(framework.xp.isfinite(out), out, safe())
