"""The log-sum-exp pattern (`engines.logsumexp`).

Short rows take one fused kernel each way. Long rows go in *blocks* of bounded size, whose values and
gradients come from the kernels over all pairs, and so from the tensor cores where the metric has a
product. Beside that work, writing a block and reading it back costs little, and it lets the backward
pass multiply each pair once where a fused kernel would do so for every 128 coordinates.
"""

import itertools
import math
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from nearfar.engines.gpu import all_pairs, exponentials, programs
from nearfar.engines.gpu.exponentials import Steps, Tile
from nearfar.engines.gpu.layouts import ceil_div, rounded_up
from nearfar.engines.gpu.partials import add_partials, partial_tile
from nearfar.engines.gpu.programs import Buffer, Program, Stride, item_bytes
from nearfar.engines.gpu.sums import Walk
from nearfar.engines.gpu.tiles import Pairs, Strides, describe
from nearfar.engines.job import Array, Gradients, Job, Needs, Shape
from nearfar.metrics.definition import Product

# Up to this length a thread keeps its rows and their gradients in registers. Each length has a binary of
# its own, and longer ones take Triton a minute to compile.
LONGEST_FUSED_ROW = 8
# Own and other rows of a thread in the forward pass, for rows of up to four items. A scale costs registers.
PLAIN_SHARE = (8, 8)
SCALED_SHARE = (4, 8)
HEAVY_SHARE = (2, 4)
_SHORT_ROW = 4
# Rows and columns of a thread in a block of values, which keep enough loads in flight.
BLOCK_SHARE = (2, 8)
# Threads lie along the other side where the usual way would take this many times the pairs, padding included.
MOST_PADDING = 2
# Sixteen warps fit a processor, or twelve where rows are longer.
SHORT_REGISTERS = 128
LONG_REGISTERS = 168
# Warps for each processor that fill the card six times over, so that little of it idles at the end.
WAVE = 96
# With fewer steps, a split would spend more on its partial results than on its pairs.
LEAST_STEPS = 16
# All of a block's arrays of pairs together.
BLOCK_BYTES = 160 * 2**20
# Items of one input in a block. Copies of more would pass the memory that a half-precision input allows.
BLOCK_ITEMS = 3 * 2**24
# Blocks whose sizes this divides share their binaries, and get wide loads.
_ALIGNED_ROWS = 8


@dataclass(frozen=True)
class _Call:
    """A job and the inputs that both kernels take."""

    pairs: Pairs
    buffers: tuple[Buffer | None, ...]
    steps: Steps
    is_fused: bool

    def tile(self, own: int, others: int, is_backward: bool) -> Tile:
        metric, d = self.pairs.formula(), int(self.pairs.sizes.d)
        is_plain = not metric.is_heavy and (not metric.scale_count or metric.is_sum_of_squares)
        if self.is_fused:
            share = HEAVY_SHARE if metric.is_heavy else PLAIN_SHARE if is_plain else SCALED_SHARE
            halvings = (d > _SHORT_ROW) + (self.pairs.job.working_type == "float64")
            rows, columns = max(share[0] >> halvings + is_backward, 1), max(share[1] >> halvings, 2)
            walk = Walk(1, 0, 0, max(d // metric.width, 1), d, is_chained=True)
        else:
            (rows, columns), walk = BLOCK_SHARE[:: -1 if is_backward else 1], None
        tile = Tile(rows, columns, False, exponentials.SUM_STEPS, walk)
        if is_backward:
            tile = Tile(rows, 1, False, exponentials.SHARE_STEPS, walk, 2 if is_plain and d <= _SHORT_ROW else 1)
        usual, other = tile, replace(tile, is_across=True)
        if not self.is_fused and not is_backward:  # threads follow the rows of a block of values
            usual, other = other, usual
        areas = [rounded_up(own, one.rows) * rounded_up(others, one.step) for one in (usual, other)]
        return other if areas[0] > MOST_PADDING * areas[1] else usual

    def split_length(self, tile: Tile, own: int, others: int) -> int:
        wanted = WAVE * self.pairs.program.card.processors // (self.pairs.items * ceil_div(own, tile.rows))
        splits = max(min(wanted, others // (LEAST_STEPS * tile.step)), 1)
        return rounded_up(max(ceil_div(others, splits), 1), tile.step)

    def launch(self, kernel: Any, count: int, buffers: tuple[Buffer | None, ...], length: int, *last: Any) -> None:
        pairs = self.pairs
        sizes = pairs.sizes._replace(n=int(pairs.sizes.n), m=int(pairs.sizes.m), d=int(pairs.sizes.d))
        pairs.program.launch(
            kernel,
            count * pairs.items,
            (*self.buffers, *(one and replace(one, is_aligned=False) for one in buffers)),
            *(self.steps, pairs.items, length, sizes, pairs.job.params, pairs.formula(), *last),
            warps=1,
            registers=SHORT_REGISTERS if sizes.d <= _SHORT_ROW or not self.is_fused else LONG_REGISTERS,
        )


def _row_strides(strides: Strides, d: int) -> Strides:
    # Rows of one item would look contiguous to the compiler, which would lay its threads along them.
    row = None if strides.row == d > 1 else int(strides.row)
    return Strides(tuple(map(int, strides.batch)), row, Stride(1) if strides.column == 1 else int(strides.column))


def _start(job: Job, ordinal: int, x: Shape, y: Shape, others: tuple[Shape | None, ...]) -> _Call:
    """From the strides of x and y, and of the `others`: the values, the scale, the bias and the gradient.

    No thread loads a vector, so the compiler is told nothing of alignment, which would only change its layouts.
    """
    program, rank = Program(programs.card(ordinal), is_tiny=False), len(job.x_shape)
    values, scale, bias, grad = (one or (0,) * rank for one in others)
    pairs, batches = describe(program, job, (x, False), (y, False), values, scale, bias, grad)
    given = [program.given(job.working_type, False) for _ in range(3)]
    is_fused = others[0] is None
    batches = [tuple(map(int, one)) for one in batches]
    steps = Steps(
        _row_strides(pairs.x.strides, pairs.sizes.d) if is_fused else None,
        _row_strides(pairs.y.strides, pairs.sizes.d) if is_fused else None,
        None if is_fused else Strides(batches[0], values[-2], None),
        batches[1],
        Strides(batches[2], None, bias[-1]),
        Strides(batches[3], None, grad[-1]),
    )
    rows = (pairs.x.buffer, pairs.y.buffer, None) if is_fused else (None, None, given[0])
    return _Call(pairs, (*rows, given[1], None if others[2] is None else given[2]), steps, is_fused)


def _launch_merging(program: Program, partials: Buffer, count: int, shape: Shape, keep: bool) -> None:
    size, type_name = math.prod(shape), partials.type_name
    results = program.result(shape, type_name), program.result((2, *shape), type_name) if keep else None
    at_once, rows = partial_tile(size, count)
    program.launch(exponentials.merge_sums, ceil_div(size, rows), (partials, *results), size, count, at_once, rows)


@lru_cache(maxsize=1024)
def forward_program(
    job: Job, ordinal: int, x: Shape, y: Shape, others: tuple[Shape | None, ...], keep: bool
) -> Program:
    call = _start(job, ordinal, x, y, (*others, None))
    program, items, (_, n, m, _) = call.pairs.program, call.pairs.items, call.pairs.sizes
    tile = call.tile(n, m, is_backward=False)
    length = call.split_length(tile, n, m)
    splits = ceil_div(m, length)
    partials = program.scratch(splits * 2 * items * n, job.working_type)
    call.launch(exponentials.sum_exponentials, splits * ceil_div(n, tile.rows), (partials,), length, tile)
    _launch_merging(program, partials, splits, job.out_shape, keep)
    return program


@lru_cache(maxsize=1024)
def merging_program(ordinal: int, count: int, shape: Shape, working_type: str, keep: bool) -> Program:
    program = Program(programs.card(ordinal), is_tiny=False)
    _launch_merging(program, program.given(working_type, True), count, shape, keep)
    return program


def _launch_side(call: _Call, side: int, given: tuple[Buffer | None, ...], wanted: list[Buffer | None]) -> None:
    """`wanted` are the gradients of the own rows, of the scale and of the bias."""
    pairs, (_, n, m, d) = call.pairs, call.pairs.sizes
    own, others = (m, n) if side else (n, m)
    tile = call.tile(own, others, is_backward=True)
    length = call.split_length(tile, own, others)
    splits, tiles = ceil_div(others, length), ceil_div(own, tile.rows)
    shapes = (splits, pairs.items * own * d), (splits * tiles, pairs.items), (splits, pairs.items * own)
    partials = [
        pairs.program.scratch(count * size, pairs.job.working_type) if one and count > 1 else one
        for one, (count, size) in zip(wanted, shapes, strict=True)
    ]
    call.launch(exponentials.spread_shares, splits * tiles, (*given, *partials), length, tile, side)
    for partial, one, (count, size) in zip(partials, wanted, shapes, strict=True):
        if partial and one and count > 1:
            add_partials(pairs.program, partial, one, size, count)


@lru_cache(maxsize=1024)
def backward_program(
    job: Job, ordinal: int, x: Shape, y: Shape, others: tuple[Shape | None, ...], needs: Needs
) -> Program:
    """It is also given the residual, the gradient, and room for the shares, which a block makes for dx and dy."""
    call = _start(job, ordinal, x, y, others)
    program, working_type = call.pairs.program, job.working_type
    residual, grad, shares = (program.given(working_type, False) for _ in range(3))
    has_shares = any(needs[:2]) and not call.is_fused
    made = (False, False, *needs[2:]) if has_shares else needs
    types = job.x_type, job.y_type or job.x_type, working_type, working_type
    each = zip(_input_shapes(job), types, made, strict=True)
    dx, dy, dscale, dbias = (program.result(shape, type_name) if need else None for shape, type_name, need in each)
    has_y_side = bool(dy or dbias or not dx)
    if dx:
        _launch_side(call, 0, (residual, grad, None), [dx, None if has_y_side else dscale, None])
    if has_y_side:
        _launch_side(call, 1, (residual, grad, shares if has_shares else None), [dy, dscale, dbias])
    return program


def _input_shapes(job: Job) -> tuple[Shape, ...]:
    y_shape = job.y_shape or job.x_shape
    return job.x_shape, y_shape, y_shape[:-2], y_shape[:-1]


class _Block(NamedTuple):
    """Its slices of the batch axes, of the rows of x and of the rows of y."""

    batch: tuple[slice, ...]
    rows: slice
    columns: slice

    @property
    def of_x(self) -> tuple[slice, ...]:
        return *self.batch, self.rows

    @property
    def of_inputs(self) -> tuple[tuple[slice, ...], ...]:
        """x, y, the scale and the bias."""
        return self.of_x, (*self.batch, self.columns), self.batch, (*self.batch, self.columns)


def _cut(length: int, most: int, unit: int = 1) -> list[slice]:
    """As few pieces as will do, of like sizes."""
    size = min(rounded_up(ceil_div(length, ceil_div(length, max(most, 1))), unit), length)
    return [slice(first, first + size) for first in range(0, length, size)]


@lru_cache(maxsize=1024)
def blocks_of(job: Job) -> list[list[_Block]]:
    """Those that share their rows of x are listed together. No axis's cuts depend on the axes before it."""
    metric, (*batch, n, d), m = job.metric, job.x_shape, _input_shapes(job)[3][-1]
    is_angle = metric.product is Product.ANGLE
    # The values, which become the shares unless they are needed again, and any state that the backward pass finds.
    planes = 2 if metric.recover or metric.product is Product.SQUARED_GAP else 1
    planes += metric.state_count if metric.derivative_reads_state and not (metric.recover or is_angle) else 0
    pairs, side = BLOCK_BYTES // (planes * item_bytes(job.working_type)), max(BLOCK_ITEMS // d >> is_angle, 1)
    rows = _cut(n, min(side, max(math.isqrt(pairs), pairs // min(m, side))), _ALIGNED_ROWS)
    columns = _cut(m, min(side, pairs // rows[0].stop), _ALIGNED_ROWS)
    room = min(pairs // (rows[0].stop * columns[0].stop), side // max(rows[0].stop, columns[0].stop))
    cuts: list[list[slice]] = []
    for length in reversed(batch):
        cuts.insert(0, _cut(length, room))
        room //= cuts[0][0].stop
    return [[_Block(tuple(items), own, one) for one in columns] for *items, own in itertools.product(*cuts, rows)]


@lru_cache(maxsize=1024)
def _block_job(job: Job, pattern: Any, x_shape: Shape, y_shape: Shape) -> Job:
    out_shape = (*x_shape[:-1], y_shape[-2]) if pattern == "all_pairs" else x_shape[:-1]
    return replace(job, pattern=pattern, x_shape=tuple(x_shape), y_shape=tuple(y_shape), out_shape=tuple(out_shape))


def _block_values(job: Job, x: Array, y: Array) -> Array:
    """Items that share both x and y are measured once, so a batch of gradients meets the bits of its forward pass."""
    shape = (*x.shape[:-1], y.shape[-2])
    distinct = tuple(slice(None if any(both) else 1) for both in zip(x.stride()[:-2], y.stride()[:-2], strict=True))
    if distinct:
        x, y = x[distinct], y[distinct]
    values = all_pairs.forward(_block_job(job, "all_pairs", x.shape, y.shape), x, y, False)[0]
    return values if values.shape == shape else values.expand(shape)


def _strides(*tensors: Array | None) -> tuple[Shape | None, ...]:
    return tuple(None if one is None else one.stride() for one in tensors)


def _given(x: Array, *tensors: Array | None) -> list[Array]:
    return [x, *(x if one is None else one for one in tensors)]


def _sums(job: Job, x: Array, y: Array, scale: Array, bias: Array | None, keep: bool) -> list[Array]:
    """Of one block, or of all the short rows."""
    values = _block_values(job, x, y) if x.shape[-1] > LONGEST_FUSED_ROW else None
    program = forward_program(job, x.get_device(), x.stride(), y.stride(), _strides(values, scale, bias), keep)
    return program(*_given(x, y, values, scale, bias))


def _inputs_of(block: _Block, job: Job, inputs: tuple[Array, ...]) -> tuple[Job, Array, Array, Array, Array]:
    """The block's job, and then its inputs."""
    parts: list[Array] = [one if one is None else one[at] for one, at in zip(inputs, block.of_inputs, strict=True)]
    x, y, scale, bias = parts
    return _block_job(job, "logsumexp", x.shape, y.shape), x, y, scale, bias


def _is_whole(job: Job) -> bool:
    return job.x_shape[-1] <= LONGEST_FUSED_ROW or len(blocks_of(job)) == len(blocks_of(job)[0]) == 1


def forward(job: Job, x: Array, y: Array, scale: Array, bias: Array | None, keep: bool) -> tuple[Array, Array | None]:
    shapes = (job.out_shape, (2, *job.out_shape))[: 1 + keep]
    if 0 in (*job.out_shape, y.shape[-2]):
        results = [scale.new_full(shape, -math.inf) for shape in shapes]
    elif _is_whole(job):
        results = _sums(job, x, y, scale, bias, keep)
    else:
        results = [scale.new_empty(shape) for shape in shapes]
        for blocks in blocks_of(job):
            partials = torch.stack([_sums(*_inputs_of(one, job, (x, y, scale, bias)), True)[1] for one in blocks])
            program = merging_program(x.get_device(), len(blocks), partials.shape[2:], job.working_type, keep)
            for whole, part in zip(results, program(partials), strict=True):
                whole[..., *blocks[0].of_x] = part
    return results[0], results[1] if keep else None


def _gradients(
    job: Job, x: Array, y: Array, scale: Array, bias: Array | None, residual: Array, grad: Array, needs: Needs
) -> list[Array | None]:
    """Of all the short rows, or of one block. A block's dx and dy are of the working type, and not yet scaled."""
    values = shares = None
    if x.shape[-1] > LONGEST_FUSED_ROW:
        values = _block_values(job, x, y)
        if any(needs[:2]):
            is_spare = not job.metric.recover and values.is_contiguous()
            shares = values if is_spare else values.new_empty(values.shape)
    strides = _strides(values, scale, bias, grad)
    program = backward_program(job, x.get_device(), x.stride(), y.stride(), strides, needs)
    found = program(*_given(x, y, values, scale, bias, residual.contiguous(), grad, shares))
    if shares is not None:
        pairs = _block_job(job, "all_pairs", x.shape, y.shape)
        sides = all_pairs.backward(
            pairs, x, y, values if job.metric.recover else None, shares, needs[:2], of_shares=True
        )
        found = [*(one for one in sides if one is not None), *found]
    remaining = iter(found)
    return [next(remaining) if need else None for need in needs]


def _summed_gradients(job: Job, inputs: tuple[Array, ...], residual: Array, grad: Array, needs: Needs) -> list[Any]:
    # Every block adds to the scale's gradient, and only a line of them to any other.
    types = grad.dtype, grad.dtype, torch.float64, grad.dtype
    each = zip(_input_shapes(job), types, needs, strict=True)
    totals = [grad.new_zeros(shape, dtype=dtype) if need else None for shape, dtype, need in each]
    for block in itertools.chain(*blocks_of(job)):
        own = residual[:, *block.of_x], grad[block.of_x]
        parts = _gradients(*_inputs_of(block, job, inputs), *own, needs)
        for total, at, part in zip(totals, block.of_inputs, parts, strict=True):
            if total is not None:
                total[at].add_(part)
    return [*totals[:2], None if totals[2] is None else totals[2].to(grad.dtype), totals[3]]


def backward(
    job: Job, x: Array, y: Array, scale: Array, bias: Array | None, residual: Array, grad: Array, needs: Needs
) -> Gradients:
    inputs, needs = (x, y, scale, bias), tuple(needs)
    if 0 in (*job.out_shape, y.shape[-2]) or not any(needs):
        return tuple(one.new_zeros(one.shape) if need else None for one, need in zip(inputs, needs, strict=True))  # type: ignore[union-attr]
    if _is_whole(job):
        found = _gradients(job, *inputs, residual, grad, needs)
    else:
        found = _summed_gradients(job, inputs, residual, grad, needs)
    if x.shape[-1] > LONGEST_FUSED_ROW and any(needs[:2]):
        # A scale that is not finite leaves only NaN and 0, and each must stay what it is.
        factor = scale.nan_to_num()[..., None, None]
        for side, rows in enumerate((x, y)):
            if (unscaled := found[side]) is not None:
                out = unscaled if unscaled.dtype == rows.dtype else rows.new_empty(rows.shape)
                found[side] = torch.mul(unscaled, factor, out=out)
    return tuple(found)
