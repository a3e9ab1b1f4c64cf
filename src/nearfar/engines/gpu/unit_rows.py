"""The two ends of a cosine's backward pass, which in between works on unit rows (see `metrics.angles`).

No unit copy of an input is kept. Each row gets its scale and its scaled square, and kernels apply
them as they load it.
"""

import triton.language as tl

from nearfar.engines.gpu.formulas import bound
from nearfar.engines.gpu.language import Block, Blocks, along, jit
from nearfar.engines.gpu.layouts import ceil_div, covering
from nearfar.engines.gpu.programs import Buffer
from nearfar.engines.gpu.sums import Rows, evaluate, walk, working_params
from nearfar.engines.gpu.tiles import Pairs, item_start
from nearfar.metrics import angles

_unit_factor = bound(angles.unit_factor)
_radial_part = bound(angles.radial_part)
_unit_slope = bound(angles.unit_slope)

# A row's numbers lie together: its scale, the reciprocal of that, its unit factor and its square.
NUMBERS = tl.constexpr(4)
# Elements in a tile, 8 for each thread, and the most of them in one row.
_TILE = 1024
_MOST_DEPTH = 256


@jit
def _row_starts(matrix: Block, strides: Blocks, row: Block, sizes: Blocks) -> Block:
    """`row` counts through the whole batch."""
    return item_start(matrix, strides, row // sizes.n, sizes) + (row % sizes.n).to(tl.int64) * strides.row


@jit
def measure_rows(
    x: Block,
    norms: Block,
    strides: Blocks,
    count: Block,
    sizes: Blocks,
    params: Blocks,
    METRIC: tl.constexpr,
    WALK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(count.dtype) * ROWS + along(ROWS, 0, 2)
    exists = row < count
    rows = Rows(_row_starts(x, strides, row, sizes), exists, (strides.column,))
    params = working_params(params, METRIC)
    _, totals, scales = evaluate((rows, rows, (sizes.d,)), sizes.d, exists, params, METRIC, WALK, True)
    norms += row.to(tl.int64) * NUMBERS
    tl.store(norms, scales[0], exists)
    tl.store(norms + 1, 1.0 / scales[0], exists)
    tl.store(norms + 2, _unit_factor(totals[1], scales[0], params), exists)
    tl.store(norms + 3, totals[1], exists)


@jit
def to_unit(values: Block, norms: Block, row: Block, exists: Block) -> Block:
    norms += row.to(tl.int64) * NUMBERS
    return values * tl.load(norms + 1, exists, 0.0) * tl.load(norms + 2, exists, 0.0)


@jit
def _unit_and_gradient(source: Blocks, k: Block, d: Block) -> Blocks:
    starts, step, norms, gradients, row, exists = source
    values = tl.load(starts + k.to(tl.int64) * step, exists & (k < d), 0).to(norms.dtype.element_ty)
    return to_unit(values, norms, row, exists), tl.load(gradients + row.to(tl.int64) * d + k, exists & (k < d), 0.0)


@jit
def carry_back(
    x: Block,
    norms: Block,
    gradients: Block,
    dx: Block,
    strides: Blocks,
    count: Block,
    sizes: Blocks,
    params: Blocks,
    METRIC: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """From the gradients of the unit rows to those of the rows themselves."""
    row = tl.program_id(0).to(count.dtype) * ROWS + along(ROWS, 0, 2)
    exists = row < count
    lanes = along(DEPTH, 1, 2)
    source = (_row_starts(x, strides, row, sizes), strides.column, norms, gradients, row, exists)
    products = tl.zeros((ROWS, DEPTH), tl.float64)
    is_used = tl.zeros((ROWS, DEPTH), tl.int32)
    for first in range(0, sizes.d, DEPTH):
        unit, gradient = _unit_and_gradient(source, first + lanes, sizes.d)
        products += (unit * gradient).to(tl.float64)
        is_used |= (gradient != 0.0).to(tl.int32)
    numbers = norms + row.to(tl.int64) * NUMBERS
    scale, factor = tl.load(numbers, exists, 1.0), tl.load(numbers + 2, exists, 0.0)
    along_row = tl.sum(products, 1, keep_dims=True).to(METRIC.dtype)
    radial = _radial_part(along_row, tl.load(numbers + 3, exists, 0.0), scale, working_params(params, METRIC))
    # A row that is not finite still gets 0 if nothing used it.
    is_row_used = tl.max(is_used, 1, keep_dims=True) != 0
    for first in range(0, sizes.d, DEPTH):
        k = first + lanes
        unit, gradient = _unit_and_gradient(source, k, sizes.d)
        slope = tl.where(is_row_used, _unit_slope(unit, gradient, radial, factor, scale), 0.0)
        tl.store(dx + row.to(tl.int64) * sizes.d + k, slope, exists & (k < sizes.d))


def _depth(pairs: Pairs) -> int:
    return _MOST_DEPTH if pairs.program.is_tiny else covering(pairs.sizes.d, _MOST_DEPTH, least=4)


def launch_norms(pairs: Pairs) -> Buffer:
    """The numbers of each row of `pairs.x`."""
    job, count, d = pairs.job, pairs.items * pairs.sizes.n, pairs.sizes.d
    norms = pairs.program.scratch(count * NUMBERS.value, job.working_type)
    depth = _depth(pairs)
    pairs.program.launch(
        measure_rows,
        ceil_div(count, _TILE // depth),
        (pairs.x.buffer, norms),
        *(pairs.x.strides, count, pairs.sizes, job.params, pairs.formula(), walk(job, d, depth, 1), _TILE // depth),
    )
    return norms


def launch_carry_back(pairs: Pairs, norms: Buffer, gradients: Buffer, dx: Buffer) -> None:
    count, depth = pairs.items * pairs.sizes.n, _depth(pairs)
    pairs.program.launch(
        carry_back,
        ceil_div(count, _TILE // depth),
        (pairs.x.buffer, norms, gradients, dx),
        *(pairs.x.strides, count, pairs.sizes, pairs.job.params, pairs.formula(), _TILE // depth, depth),
    )
