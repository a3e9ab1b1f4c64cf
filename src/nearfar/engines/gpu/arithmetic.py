"""The `ops` of `metrics.binding`, on Triton blocks.

CUDA's rounded float32 root and quotient each branch to a slow path, which stops the compiler from
interleaving a thread's pairs. The ones here refine the hardware's estimate without a branch.
"""

import triton.language as tl
from triton.language.extra import libdevice

from nearfar.engines.gpu.language import Block, as_bits, jit


@jit
def constant(like: Block, single: tl.constexpr, double: tl.constexpr) -> Block:
    return tl.full((), double if like.dtype == tl.float64 else single, like.dtype)


@jit
def _typed(value: Block, like: Block) -> Block:
    """Triton would round a Python float to float32 before widening it."""
    return value if isinstance(value, tl.tensor) else tl.full((), value, like.dtype)


@jit
def abs(value: Block) -> Block:
    return tl.abs(value)


@jit
def where(condition: Block, chosen: Block, otherwise: Block) -> Block:
    return tl.where(condition, chosen, otherwise)


@jit
def maximum(first: Block, second: Block) -> Block:
    return tl.maximum(first, _typed(second, first), tl.PropagateNan.ALL)


@jit
def minimum(first: Block, second: Block) -> Block:
    return tl.minimum(first, _typed(second, first), tl.PropagateNan.ALL)


@jit
def sign(value: Block) -> Block:
    if value.dtype == tl.float64:
        return tl.where(value > 0.0, 1.0, tl.where(value < 0.0, -1.0, value))
    else:
        # Comparisons and selections run at half the rate of products. Two lift even a subnormal past 1.
        return tl.clamp(value * 2.0**100 * 2.0**100, -1.0, 1.0, tl.PropagateNan.ALL)


@jit
def fma(first: Block, second: Block, third: Block) -> Block:
    """`tl.fma` does not broadcast."""
    like = first * second + third
    third = tl.broadcast_to(_typed(third, like), like.shape)
    return tl.fma(tl.broadcast_to(first, like.shape), tl.broadcast_to(second, like.shape), third)


@jit
def _or_else(refined: Block, estimate: Block) -> Block:
    """Refining 0 or infinity gives NaN, and there the estimate is exact."""
    return tl.where(refined == refined, refined, estimate)


@jit
def sqrt(value: Block) -> Block:
    if value.dtype == tl.float64:
        return tl.sqrt(value)
    else:
        inverse = tl.rsqrt(value)
        root = value * inverse
        return _or_else(tl.fma(tl.fma(root * -1.0, root, value), 0.5 * inverse, root), value)


@jit
def quick_sqrt(value: Block) -> Block:
    """One instruction, within two roundings."""
    return tl.sqrt(value)


@jit
def divide(numerator: Block, denominator: Block) -> Block:
    denominator = _typed(denominator, numerator)
    if numerator.dtype == tl.float64:
        return numerator / denominator
    else:
        # The reciprocal of a subnormal number would overflow.
        lift = tl.where(tl.abs(denominator) < 2.0**-100, 2.0**64, 1.0)
        above, below = numerator * lift, denominator * lift
        inverse = 1.0 / below
        estimate = above * inverse
        inverse = fma(fma(below * -1.0, inverse, 1.0), inverse, inverse)
        quotient = above * inverse
        quotient = _or_else(fma(fma(below * -1.0, quotient, above), inverse, quotient), estimate)
        # This lets the compiler drop all of the above for a constant scale of 1.
        return tl.where(denominator == 1.0, numerator, quotient)


@jit
def log(value: Block) -> Block:
    """Triton's would take a subnormal number for 0."""
    is_subnormal = value < constant(value, 2.0**-126, 2.0**-1022)
    logarithm = tl.log(tl.where(is_subnormal, value * 2.0**64, value))
    return tl.where(is_subnormal, logarithm - 64 * 0.6931471805599453, logarithm)


@jit
def _power(base: Block, exponent: Block, IS_QUICK: tl.constexpr) -> Block:
    """2^(exponent * log2(base)), with the rounding of that product put back, as it grows with the product."""
    IS_DOUBLE: tl.constexpr = base.dtype == tl.float64
    FRACTION_BITS: tl.constexpr = 52 if IS_DOUBLE else 23
    is_subnormal = base < constant(base, 2.0**-126, 2.0**-1022)
    bits = as_bits(tl.where(is_subnormal, base * 2.0**64, base))
    octaves = (bits - as_bits(constant(base, 0.75, 0.75))) >> FRACTION_BITS
    near_one = (bits - (octaves << FRACTION_BITS)).to(base.dtype, bitcast=True)
    if IS_QUICK and not IS_DOUBLE:
        # A huge exponent must not meet a logarithm whose error gave it the wrong sign.
        fraction = tl.abs(libdevice.fast_log2f(near_one)) * tl.where(near_one < 1.0, -1.0, 1.0)
    else:
        fraction = tl.log2(near_one)
    whole = tl.where(is_subnormal, octaves - 64, octaves).to(base.dtype)
    whole = tl.where(base == 0.0, float("-inf"), tl.where(base < float("inf"), whole, base))
    exponent, whole = tl.broadcast(_typed(exponent, base), whole)
    product = exponent * (whole + fraction)
    lost = tl.fma(exponent, fraction, tl.fma(exponent, whole, -product))
    return tl.exp2(product) * (1.0 + tl.where(tl.abs(product) < 2048.0, lost, 0.0) * 0.6931471805599453)


@jit
def power(base: Block, exponent: Block) -> Block:
    return _power(base, exponent, False)


@jit
def quick_power(base: Block, exponent: Block) -> Block:
    """On the hardware's logarithm. Its error of 3 roundings grows with the exponent, and a p-th root undoes that."""
    return _power(base, exponent, True)
