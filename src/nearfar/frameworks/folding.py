"""Any broadcast as all pairs: an axis is a batch axis, or adds rows to x alone or to y alone."""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from nearfar.engines.job import Array, Job, Shape


class Rearrangement(NamedTuple):
    """A reshape, a permutation of the axes, and another reshape."""

    split: Shape
    order: tuple[int, ...]
    joined: Shape

    def apply(self, permute: Callable[[Array, tuple[int, ...]], Array], x: Array) -> Array:
        return permute(x.reshape(self.split), self.order).reshape(self.joined)


Folding: TypeAlias = tuple[Rearrangement, Rearrangement, Rearrangement]  # for x, y and the result


def folded(job: Job) -> tuple[Job, Folding]:
    """The all-pairs form of a paired job whose x and y have one rank, though neither has the whole shape."""
    x, y, axes = job.x_shape, job.y_shape or (), job.axes
    kept = [axis for axis in range(len(x)) if axis not in axes]
    batch = [axis for axis in kept if x[axis] == y[axis]]
    x_rows = [axis for axis in kept if axis not in batch and y[axis] == 1]
    y_rows = [axis for axis in kept if axis not in batch and axis not in x_rows]
    lengths = ([x[a] for a in batch], [x[a] for a in x_rows], [y[a] for a in y_rows], [x[a] for a in axes])
    count, n, m, d = (math.prod(group) for group in lengths)
    order = (*batch, *x_rows, *y_rows)
    for_x = Rearrangement(x, (*order, *axes), (count, n, d))
    for_y = Rearrangement(y, (*order, *axes), (count, m, d))
    for_out = Rearrangement((*lengths[0], *lengths[1], *lengths[2]), tuple(order.index(a) for a in kept), job.out_shape)
    types = (job.x_type, job.y_type, job.working_type)
    moving = [axis for axis in order if axis not in batch or x[axis] != 1]
    copied = job.copied_item_bytes if moving == sorted(moving) else 8 if job.working_type == "float64" else 4
    all_pairs = Job(
        "all_pairs", job.metric, job.params, for_x.joined, for_y.joined, *types, (count, n, m), copied_item_bytes=copied
    )
    return all_pairs, (for_x, for_y, for_out)
