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


def largest_trusted_cosine(working_type: str) -> float:
    """Equal unit rows give a product within the tolerance of 1, so one below this is not theirs."""
    return 1 - 2 * VALUE_TOLERANCE[working_type]
