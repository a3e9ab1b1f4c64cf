"""Worst-case rounding bounds, and the guards that every engine derives from them.

A sum in which no term passes through more than c roundings is off by at most c * u times the sum
of the terms' sizes, where u is the unit roundoff. Engines sum in nested blocks to keep c small.
"""

UNIT_ROUNDOFF = {"float32": 2.0**-24, "float64": 2.0**-53}
VALUE_TOLERANCE = {"float32": 1e-5, "float64": 1e-12}
GRADIENT_TOLERANCE = {"float32": 1e-4, "float64": 1e-10}


def least_trusted_gap(working_type: str, dot_error: float, square_error: float, degree: int) -> float:
    """The share of S = |x|^2 + |y|^2 above which T = S - 2 x.y meets the contract.

    x and y are the centred rows. `dot_error` bounds the error of x.y relative to |x||y|, and
    `square_error` the relative error of each squared norm. The metric's value is of the given
    `degree` in x - y: 1 for Euclidean, 2 for its square.

    As 2|x||y| <= S, the products move T by at most (dot_error + square_error) S. Centring rounds
    each coordinate once, which moves T by at most 2 sqrt(T) u (|x| + |y|) <= 4 u S, since T <= 2 S.
    Adding the three parts costs 3 u S more. The value moves by degree / 2 times T's relative error,
    and 4 u of the tolerance is left for finishing it and for terms of higher order.
    """
    unit = UNIT_ROUNDOFF[working_type]
    error = dot_error + square_error + 7 * unit
    allowed = (VALUE_TOLERANCE[working_type] - 4 * unit) * 2 / degree
    return error / allowed + error


def least_trusted_summed_gap(working_type: str, roundings: int, later_roundings: int) -> float:
    """The share of S above which T lets a block's x sum(w) - sum(w y) meet the contract, in the working type.

    A pair's term has size |w| sqrt(T). The two sums' `roundings`, and 4 more for centring and the
    last steps, each move it by at most u |w| sqrt(S). The weight is within twice the value tolerance,
    and the block's result then passes through `later_roundings` at its true size.
    """
    unit = UNIT_ROUNDOFF[working_type]
    allowed = GRADIENT_TOLERANCE[working_type] - 2 * VALUE_TOLERANCE[working_type] - later_roundings * unit
    return ((roundings + 4) * unit / allowed) ** 2


def largest_trusted_cosine(working_type: str) -> float:
    """Equal unit rows give a product within the tolerance of 1, so one below this is not theirs."""
    return 1 - 2 * VALUE_TOLERANCE[working_type]


# Bits of the significand, the hidden one included.
_HALF_BITS = {"float16": 11, "bfloat16": 8}


def tensor_core_step_error(capability: int) -> float:
    """The error of one instruction on 16 coordinates, relative to the summed sizes of what it adds.

    The products are exact. They and the running sum are aligned to the largest and cut, each
    losing less than the last bit kept, and the result is cut to float32, losing less than 2 u.
    From Hopper on, all 16 are added at once with two bits beyond float32's, so each of the 17 loses
    u / 2. Earlier cards add 8 at a time with one more bit, so each of twice 9 loses u.
    """
    unit = UNIT_ROUNDOFF["float32"]
    return (17 / 2 + 2) * unit if capability >= 90 else 2 * (9 + 2) * unit


def tensor_core_error(working_type: str, half_type: str, capability: int, depth: int, roundings: int) -> float:
    """The error of a sum of products relative to their summed sizes, so also of x.y relative to |x||y|.

    The tensor cores take `depth` coordinates at a time from zero, and these parts are added outside
    them with `roundings` roundings. In float64 they round each step as a fused multiply-add does.

    A float32 value v is split into halves of b bits: the low one is at most 2^-b |v|, and the two
    miss v by at most 2^-(2b + 1) |v|. With the product of the low halves left out, a term is off by
    2 * 2^-2b of its size. The cross terms are summed first, while the sum is 2^(1 - b) of its size.
    """
    unit = UNIT_ROUNDOFF[working_type]
    if working_type == "float64":
        return (depth + roundings) * unit
    low = 2.0 ** -_HALF_BITS[half_type]
    instructions = depth / 16 * (1 + 4 * low)
    return 2 * low**2 + instructions * tensor_core_step_error(capability) + (roundings + 1) * unit


def largest_cosine_error(working_type: str) -> float:
    """What the product may lose of a cosine or a dot product. Two unit factors and their use cost 16 u."""
    return VALUE_TOLERANCE[working_type] - 16 * UNIT_ROUNDOFF[working_type]


def packed_square_error(working_type: str, d: int) -> float:
    """The relative error of a squared norm summed in float64 on at least 32 lanes, then rounded."""
    return (d / 32 + 16) * UNIT_ROUNDOFF["float64"] + UNIT_ROUNDOFF[working_type]


def least_trusted_gradient_gap(working_type: str, dot_error: float, roundings: int) -> float:
    """The share of max(|x|^2, |y|^2) above which |x - y|^2 lets x sum(w) - sum(w y) meet the contract.

    x and y are the centred rows, and a pair's term has size |w||x - y|. Its part of the product is
    off by `dot_error` |w||y|. Its part of x sum(w) is off by |w||x| times the sum's `roundings`
    and the error of x's two bfloat16 halves. Centring and the last steps cost 4 u of each. The
    weight, made from a distance within the value tolerance, is allowed twice that.
    """
    unit = UNIT_ROUNDOFF[working_type]
    halves = 0.0 if working_type == "float64" else 2.0 ** -(2 * _HALF_BITS["bfloat16"] + 1)
    error = dot_error + halves + (roundings + 8) * unit
    return (error / (GRADIENT_TOLERANCE[working_type] - 2 * VALUE_TOLERANCE[working_type])) ** 2
