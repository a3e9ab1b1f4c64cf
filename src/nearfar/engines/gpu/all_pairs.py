"""The all-pairs pattern: the guarded product where it pays, and the direct kernels elsewhere."""

import math
from dataclasses import replace
from functools import lru_cache

from nearfar.engines.gpu import direct_backward, product_backward, programs
from nearfar.engines.gpu.direct import launch_direct
from nearfar.engines.gpu.layouts import Layout, ceil_div, layout_of
from nearfar.engines.gpu.packing import Packed, launch_packing
from nearfar.engines.gpu.partials import add_partials
from nearfar.engines.gpu.product import launch_product
from nearfar.engines.gpu.programs import Buffer, Length, Program
from nearfar.engines.gpu.sides import Side
from nearfar.engines.gpu.tiles import Matrix, Pairs, Strides, describe
from nearfar.engines.gpu.unit_rows import launch_carry_back, launch_norms
from nearfar.engines.job import Array, Job, Needs

# Up to this length the direct kernel keeps up with writing the result.
LONGEST_DIRECT_ROW = 16
# With fewer rows on one side, most of a product's tile would be padding.
LEAST_PRODUCT_ROWS = 32
# The direct kernel does this many terms in the time that the host takes over the product's launches.
LEAST_PRODUCT_WORK = 2**29
# A direct slope costs this many direct terms.
SLOPE_COST = 8
# Within these, the kernels end before the host has prepared its next call.
MOST_TINY_LENGTH = 512
MOST_TINY_WORK = 2**20


def _is_tiny(job: Job) -> bool:
    n, d = job.x_shape[-2:]
    longest = max(n, (job.y_shape or job.x_shape)[-2])
    return max(longest, d) <= MOST_TINY_LENGTH and math.prod(job.out_shape) * max(d, 32) <= MOST_TINY_WORK


def _suits_product(pairs: Pairs, cost: int = 1) -> bool:
    _, n, m, d = pairs.sizes
    is_large = d > LONGEST_DIRECT_ROW and min(n, m) >= LEAST_PRODUCT_ROWS and cost * pairs.work >= LEAST_PRODUCT_WORK
    return is_large and pairs.job.metric.product is not None


def _launch_values(pairs: Pairs, out: Buffer) -> None:
    before = pairs.program.mark()
    if _suits_product(pairs):
        launch_product(pairs, out)
        if pairs.has_room():
            return
    pairs.program.rewind(before)
    launch_direct(pairs, out)


@lru_cache(maxsize=1024)
def forward_program(job: Job, ordinal: int, x: Layout, y: Layout) -> Program:
    program = Program(programs.card(ordinal), _is_tiny(job))
    pairs, _ = describe(program, job, x, y)
    out = program.result(job.out_shape, job.working_type)
    if math.prod(job.out_shape):
        _launch_values(pairs, out)
    return program


def _launch_side(side: Side, packed: tuple[Packed, Packed] | None, gradient: Buffer) -> None:
    pairs = side.pairs
    size = pairs.items * pairs.sizes.n * pairs.sizes.d
    if not size:
        return
    tile, length = direct_backward.plan_direct(side)
    length = product_backward.split_length(pairs) if packed else length
    splits = max(ceil_div(pairs.sizes.m, length), 1)
    norms = side.norms[0]
    # The marked pairs are added to the product's share, which must not be rounded before that.
    is_final = splits == 1 and not norms and (not packed or gradient.type_name == pairs.job.working_type)
    partials = gradient if is_final else pairs.program.scratch(splits * size, pairs.job.working_type)
    if packed:
        product_backward.launch_product_slopes(side, packed, length, partials)
    else:
        direct_backward.launch_slopes(side, tile, length, partials)
    if norms:
        if splits > 1:
            add_partials(pairs.program, partials, partials, size, splits)
        launch_carry_back(pairs, norms, partials, gradient)
    elif not is_final:
        add_partials(pairs.program, partials, gradient, size, splits)


def _launch_gradients(side: Side, dx: Buffer | None, dy: Buffer | None, by_product: bool) -> None:
    pairs, metric = side.pairs, side.pairs.formula()
    program, job = pairs.program, pairs.job
    entries = math.prod(job.out_shape)
    if metric.is_angle:
        norms = launch_norms(pairs)
        side = replace(side, norms=(norms, launch_norms(side.exchanged().pairs) if pairs.form == "full" else norms))
    elif metric.reads_state and not metric.can_recover:
        state = program.scratch(job.metric.state_count * entries, job.working_type)
        launch_direct(pairs, replace(state, is_aligned=entries % 4 == 0), Length(entries))
        side = replace(side, saved=state)
    elif by_product and metric.is_gap and side.saved is None:
        # The guard needs the distances, even where the derivative does not.
        values = program.scratch(entries, job.working_type)
        _launch_values(pairs, values)
        side = replace(side, saved=values)
    packed = launch_packing(pairs, "bfloat16", product_backward.packed_width(pairs)) if by_product else None
    if dx:
        _launch_side(side, packed, dx)
    if dy:
        _launch_side(side.exchanged(), packed and (packed[1], packed[0]), dy)


@lru_cache(maxsize=1024)
def backward_program(
    job: Job, ordinal: int, x: Layout, y: Layout, saved_layout: Layout, grad: Layout, needs: Needs, of_shares: bool
) -> Program:
    program = Program(programs.card(ordinal), _is_tiny(job))
    pairs, (grad_batch,) = describe(program, job, x, y, grad[0])
    grad_strides = Strides(tuple(map(Length, grad_batch)), 0 if job.condensed else grad[0][-2], grad[0][-1])
    saved = program.given(job.working_type, saved_layout[1])
    upstream = Matrix(program.given(job.working_type, grad[1]), grad_strides)
    x_type, y_type = (job.working_type,) * 2 if of_shares else (job.x_type, job.y_type)
    dx = program.result(job.x_shape, x_type) if needs[0] else None
    dy = program.result(job.y_shape, y_type) if needs[1] and job.y_shape and y_type else None
    if pairs.items and pairs.sizes.d:
        side = Side(pairs, upstream, saved if job.residual_shape else None, (None, None), of_shares)
        before = program.mark()
        _launch_gradients(side, dx, dy, _suits_product(pairs, SLOPE_COST))
        if not pairs.has_room():
            program.rewind(before)
            _launch_gradients(side, dx, dy, by_product=False)
    return program


def forward(job: Job, x: Array, y: Array | None, keep: bool) -> tuple[Array, Array | None]:
    y = x if y is None else y
    (out,) = forward_program(job, x.get_device(), layout_of(x), layout_of(y))(x, y)
    return out, out if keep and job.metric.recover else None


def backward(
    job: Job, x: Array, y: Array | None, residual: Array | None, grad: Array, needs: Needs, of_shares: bool = False
) -> tuple[Array | None, Array | None]:
    """`of_shares` is for a block of log-sum-exp: `grad` is a softmax, and the gradients are of the working type."""
    needs = needs[0], needs[1] and y is not None
    y = x if y is None else y
    tensors = x, y, grad if residual is None else residual.contiguous(), grad
    results = backward_program(job, x.get_device(), *map(layout_of, tensors), needs, of_shares)(*tensors)
    return results[0] if needs[0] else None, results[-1] if needs[1] else None
