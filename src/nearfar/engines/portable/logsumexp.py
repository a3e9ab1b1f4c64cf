"""Log-sum-exp, in tiles of whole rows of exponents, so that each tile has its own softmax.

Arrays are laid out as for all pairs: x is (d, ..., n, 1), y is (d, ..., 1, m), and the rest broadcast.
"""

import math
from collections.abc import Callable
from typing import Any

from nearfar.engines import refusals
from nearfar.engines.job import Array, Gradients, Job, Needs
from nearfar.engines.portable import triangles
from nearfar.engines.portable.all_pairs import as_columns, restored
from nearfar.engines.portable.arrays import arrays_for
from nearfar.engines.portable.duals import Dual, dual, value_of
from nearfar.engines.portable.pairs import Pairs
from nearfar.engines.portable.tiles import fold_axis, in_tiles
from nearfar.metrics.definition import Fold, Values

_LARGEST = (2 - 2.0**-23) * 2.0**127, (2 - 2.0**-52) * 2.0**1023  # float32 and float64


class _Softmax(Pairs):
    def __init__(self, job: Job, inputs: Values, grad: Array | None, tiled: bool) -> None:
        super().__init__(job, *inputs, grad, tiled=tiled)
        (x, y, scale, bias), (*batch, m, _) = inputs, inputs[1].shape
        self.constants = Pairs(job, value_of(x), tiled=tiled)
        self.last, self.row_shape = len(batch) + 2, (1, *job.out_shape, 1)
        self.x, self.y = triangles.crossed(as_columns(self, x), as_columns(self, y))
        self.scale = scale.reshape((1, *batch, 1, 1))
        shape = (1, *batch, 1, m)
        self.bias = self.arrays.full(scale, shape, 0.0) if bias is None else bias.reshape(shape)
        if bias is not None:  # or a framework's own derivatives would meet the NaN of a masked row
            self.y = self.arrays.where(self.bias == -math.inf, 0.0, self._working(self.y))

    def by_rows(self, tile: Callable[..., Values], shapes: Any, *more: Array) -> Values:
        limit = self.limit and self.limit * max(self.x.shape[0], 1)  # `Pairs` cuts the coordinates up
        with self.arrays.quiet():
            operands = self.x, self.y, self.scale, self.bias, *more
            return in_tiles(self.arrays, limit, range(1, self.last), tile, operands, shapes)

    def terms(self, x: Array, y: Array, scale: Array, bias: Array) -> tuple[Array, Array, Array, Array]:
        """The pairs' values, whether each counts, the rows' peaks, and exp(exponent - peak)."""
        arrays, plain = self.arrays, self.plain
        values = self.constants.values(value_of(x), value_of(y))[0]
        if isinstance(x, Dual) or isinstance(y, Dual):
            values = dual(values, self.tangents(x, y)[0])
        exponents = plain.where(value_of(bias) == -math.inf, -math.inf, value_of(scale) * value_of(values))
        exponents = plain.detach(exponents + value_of(bias))
        counts, largest = exponents != -math.inf, plain.constant(exponents, *_LARGEST)
        peak = fold_axis(plain, exponents, self.last, Fold.LARGEST)
        peak = plain.where(peak > largest, largest, plain.where(peak < -largest, -largest, peak))
        # Once more, without the infinities that would spoil the derivatives.
        values = arrays.where(counts, values, 0.0)
        return values, counts, peak, arrays.exp(arrays.where(counts, scale * values + bias - peak, -math.inf))

    def results(self, *operands: Array) -> Values:
        _, _, peak, terms = self.terms(*operands)
        total = fold_axis(self.arrays, terms, self.last)
        is_empty = total == 0.0
        out = peak + self.arrays.log(self.arrays.where(is_empty, 1.0, total))
        return self.arrays.where(is_empty, -math.inf, out), peak, total

    def input_gradients(self, needs: Needs, x: Array, y: Array, scale: Array, bias: Array, grad: Array) -> Values:
        values, counts, _, terms = self.terms(x, y, scale, bias)
        total = fold_axis(self.arrays, terms, self.last)
        shares = self.arrays.where(counts, terms / self.arrays.where(total == 0.0, 1.0, total), 0.0)
        weights = self.arrays.where(counts, self._silenced(shares * grad, grad), 0.0)
        sums = self.gradients(x, y, weights, (), needs[:2]) if any(needs[:2]) else ()
        # Scaling the weights instead could take them out of range.
        found = tuple(self._silenced(one * scale, one) for one in sums)
        if needs[2]:
            found += (self._summed_to(self._silenced(weights * values, weights), scale.shape),)
        return (*found, self._summed_to(weights, bias.shape)) if needs[3] else found


def forward(
    job: Job, x: Array, y: Array, scale: Array, bias: Array | None, keep: bool, tiled: bool = True
) -> tuple[Array, Array | None]:
    if tiled and refusals.is_on_host(x):
        refusals.check_result(job, keep, copies=6)  # with each row's peak and total, in tiles and joined
    softmax = _Softmax(job, (x, y, scale, bias), None, tiled)
    out, *state = softmax.by_rows(softmax.results, [softmax.row_shape] * 3)
    kept_shape = job.residual_shape if keep else None
    residual = kept_shape and softmax.delivered(softmax.arrays.concatenate(state, 0), kept_shape, job.working_type)
    return softmax.delivered(out, job.out_shape, job.working_type), residual


def tangent(job: Job, x: Array, y: Array, scale: Array, bias: Array | None, tiled: bool = True) -> Array:
    out = forward(job, x, y, scale, bias, False, tiled)[0]
    return out.tangent if isinstance(out, Dual) else arrays_for(out.__class__).full(out, out.shape, 0.0)


def backward(
    job: Job,
    x: Array,
    y: Array,
    scale: Array,
    bias: Array | None,
    residual: Array | None,
    grad: Array,
    needs: Needs,
    tiled: bool = True,
) -> Gradients:
    softmax, inputs = _Softmax(job, (x, y, scale, bias), grad, tiled), (x, y, scale, bias)
    operands = softmax.x, softmax.y, softmax.scale, softmax.bias
    shapes = [one.shape for one, need in zip(operands, needs, strict=True) if need]
    found = iter(
        softmax.by_rows(lambda *tile: softmax.input_gradients(needs, *tile), shapes, grad.reshape(softmax.row_shape))
    )

    def delivered(like: Any, type_name: str | None) -> Array:
        if type_name is None:
            return softmax.delivered(next(found), like.shape, job.working_type)
        return restored(softmax, next(found), like, type_name)

    each = zip(inputs, (job.x_type, job.y_type, None, None), needs, strict=True)
    return tuple(delivered(like, type_name) if need else None for like, type_name, need in each)
