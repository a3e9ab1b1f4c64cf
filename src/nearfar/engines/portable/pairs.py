"""A metric's values and derivatives for vectors that broadcast against each other.

Every array here has one rank, and coordinates run along axis 0, so that each step of a sum is a
long elementwise operation even when vectors are short. What belongs to a pair has length 1 there.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from nearfar.engines.job import Array, Job, Needs, Shape
from nearfar.engines.portable.arrays import Arrays, arrays_for
from nearfar.engines.portable.duals import Dual, value_of, with_duals
from nearfar.engines.portable.tiles import common_shape, fold_axis, in_tiles
from nearfar.metrics.binding import bind
from nearfar.metrics.definition import Fold, Product, Values


@cache
def _bound(function: Callable[..., Any], arrays: Arrays) -> Any:
    return bind(function, {"ops": arrays})


def _pair_shape(x: Array, y: Array) -> Shape:
    return (1, *common_shape((x, y))[1:])


class Pairs:
    """One job's arithmetic on the library that holds its `operands`, the first of which is x."""

    def __init__(self, job: Job, *operands: Array | None, tiled: bool = True) -> None:
        self.job = job
        self.metric = job.metric
        self.plain = arrays_for(value_of(operands[0]).__class__)
        self.arrays = with_duals(self.plain) if any(isinstance(one, Dual) for one in operands) else self.plain
        self.limit = self.plain.tile_size(value_of(operands[0])) if tiled else None

    def values(self, x: Array, y: Array, keep: bool = False) -> Values:
        """Each pair's value, followed by its state if that is to be kept."""

        def tile(x: Array, y: Array) -> Values:
            scales = self._scales(x, y)
            totals = self._totals(x, y, scales) if keep or not self._is_its_scale else ()
            out = self._call(self.metric.finish, totals, scales)
            return (out, *(self.arrays.broadcast(one, out.shape) for one in (*totals, *scales) if keep))

        return self._by_pairs(tile, (x, y), [_pair_shape(x, y)] * (1 + keep * self.metric.state_count))

    def tangents(self, x: Array, y: Array) -> Values:
        """Each pair's derivative along the tangents that x and y carry."""

        def tile(x: Array, y: Array) -> Values:
            values = self._working(value_of(x)), self._working(value_of(y))
            ones = self.arrays.full(values[0], _pair_shape(x, y), 1.0)
            weights, scales = self._weights(*values, ones, ())

            def terms(x: Array, y: Array) -> Values:
                slopes = self._slopes(value_of(x), value_of(y), weights, scales)
                moving = ((slope, one.tangent) for slope, one in zip(slopes, (x, y), strict=True) if type(one) is Dual)
                first, *rest = (self._silenced(slope * tangent, tangent) for slope, tangent in moving)
                return (sum(rest, first),)

            return self._by_coordinates(terms, x, y, 1)

        return self._by_pairs(tile, (x, y), [_pair_shape(x, y)])

    def gradients(self, x: Array, y: Array, grad: Array, kept: Values, needs: Needs) -> Values:
        """The needed gradients in the working type. `kept` is the pairs' state, their value, or nothing."""

        def needed(both: Values) -> Values:
            return tuple(one for one, need in zip(both, needs, strict=True) if need)

        def tile(x: Array, y: Array, grad: Array, *kept: Array) -> Values:
            weights, scales = self._weights(x, y, grad, kept)

            def piece(x: Array, y: Array) -> Values:
                slopes = self._slopes(self._working(x), self._working(y), weights, scales)
                both = zip(needed(slopes), needed((x, y)), strict=True)
                return tuple(self._summed_to(self._silenced(slope, grad), one.shape) for slope, one in both)

            shapes = needed((x.shape, y.shape))
            return in_tiles(self.arrays, self.limit, (0,), piece, (x, y), shapes, unit=self.metric.width)

        return self._by_pairs(tile, (x, y, grad, *kept), needed((x.shape, y.shape)))

    def delivered(self, values: Array, shape: Shape, type_name: str) -> Array:
        """A result as the engine hands it over."""
        with self.arrays.quiet():
            return self.arrays.contiguous(self.arrays.cast(values, type_name).reshape(shape))

    @property
    def _is_its_scale(self) -> bool:
        return self.metric.scaling is not None and self.metric.scaling.suspect is None

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return _bound(function, self.arrays)(*arguments, self.job.params)

    def _on_items(self, function: Callable[..., Any], x: Array, y: Array, *rest: Any) -> Any:
        """A function of coordinates, for rows in which each may be two items."""
        if self.metric.width == 2:
            split = (one.reshape((one.shape[0] // 2, 2, *one.shape[1:])) for one in (x, y))
            x, y = (tuple(self._item(one, item) for item in range(2)) for one in split)
        return self._call(function, x, y, *rest)

    def _item(self, split: Array, item: int) -> Array:
        return self.arrays.narrow(split, 1, item, 1).reshape((split.shape[0], *split.shape[2:]))

    def _slopes(self, x: Array, y: Array, weights: Values, scales: Values) -> Values:
        """By each item of x and of y."""
        slopes: Values = self._on_items(self.metric.slopes, x, y, weights, scales)
        return tuple(map(self._interleaved, slopes)) if self.metric.width == 2 else slopes

    def _interleaved(self, items: Values) -> Array:
        count, *rest = shape = common_shape(items)
        parts = [self.arrays.broadcast(item, shape).reshape((count, 1, *rest)) for item in items]
        return self.arrays.concatenate(parts, 1).reshape((2 * count, *rest))

    def _working(self, values: Array) -> Array:
        return self.arrays.cast(values, self.job.working_type)

    def _by_pairs(self, tile: Callable[..., Values], operands: Values, shapes: Any) -> Values:
        with self.arrays.quiet():
            return in_tiles(self.arrays, self.limit, range(1, len(operands[0].shape)), tile, operands, shapes)

    def _by_coordinates(
        self, terms: Callable[[Array, Array], Values], x: Array, y: Array, count: int, fold: Fold = Fold.SUM
    ) -> Values:
        # An extreme is only ever taken of constants.
        arrays = self.arrays if fold is Fold.SUM else self.plain

        def piece(x: Array, y: Array) -> Values:
            return tuple(fold_axis(arrays, term, 0, fold) for term in terms(self._working(x), self._working(y)))

        return in_tiles(arrays, self.limit, (0,), piece, (x, y), [(1,)] * count, fold, self.metric.width)

    def _totals(self, x: Array, y: Array, scales: Values) -> Values:
        return self._by_coordinates(
            lambda x, y: self._on_items(self.metric.terms, x, y, scales), x, y, self.metric.total_count
        )

    def _scales(self, x: Array, y: Array) -> Values:
        scaling = self.metric.scaling
        if scaling is None:
            return ()
        # Unless the value is the scale, it does not depend on it, and neither does any derivative.
        x, y = (value_of(one) if scaling.suspect is None else self.arrays.detach(one) for one in (x, y))
        sizes = self._by_coordinates(partial(self._on_items, scaling.sizes), x, y, scaling.count, scaling.fold)
        scales: Values = self._call(scaling.scales, sizes)
        if scaling.suspect is None or self.metric.product is Product.ANGLE:
            return scales  # an angle's scales belong to rows, which is far cheaper than one for each pair
        # Scaling rounds. Sparing the pairs that do not need it keeps sums of small integers exact.
        is_suspect = self._call(scaling.suspect, self._totals(x, y, (1.0,) * scaling.count))
        return tuple(self.arrays.where(is_suspect, scale, 1.0) for scale in scales)

    def _weights(self, x: Array, y: Array, grad: Array, kept: Values) -> tuple[Values, Values]:
        totals: Values = ()
        scales: Values = ()
        if kept and self.job.pattern == "all_pairs" and self.metric.recover:
            totals, scales = self._call(self.metric.recover, *kept)
        elif kept:
            totals, scales = kept[: self.metric.total_count], kept[self.metric.total_count :]
        elif self.metric.derivative_reads_state:
            scales = self._scales(x, y)
            totals = self._totals(x, y, scales)
        return self._call(self.metric.weights, grad, totals, scales), scales

    def _silenced(self, product: Array, factor: Array) -> Array:
        """A zero factor cancels NaN. Other products stay, for their derivative by the factor is not 0."""
        is_nan = product != product
        if isinstance(product, Dual):
            is_nan = is_nan | (product.tangent != product.tangent)
        return self.arrays.where(is_nan & (factor == 0.0), 0.0, product)

    def _summed_to(self, values: Array, shape: Shape) -> Array:
        for axis, length in enumerate(shape):
            if values.shape[axis] != length:
                values = fold_axis(self.arrays, values, axis)
        return values
