"""One side of the backward pass over all pairs: the gradient of its *own* rows, summed over the *other* rows.

The gradient of y is that of x with the two exchanged, so every backward kernel is written for
one side. Against itself there is only one, and a pair's upstream gradient is that of both its entries.
"""

from dataclasses import dataclass, replace

import triton.language as tl

from nearfar.engines.gpu.language import Block, Blocks, jit
from nearfar.engines.gpu.programs import Buffer
from nearfar.engines.gpu.tiles import Matrix, Pairs, Sizes, Strides, condensed_index


@dataclass(frozen=True)
class Side:
    """`pairs.x` holds the own rows, and `pairs.y` the others."""

    pairs: Pairs
    grad: Matrix
    saved: Buffer | None  # the result, or each pair's state
    norms: tuple[Buffer, Buffer] | tuple[None, None]  # of the own and the other rows, for angles
    of_shares: bool = False  # whether `grad` is a softmax, whose entries reach down to the least normal number
    is_y: bool = False

    def exchanged(self) -> "Side":
        pairs, (batch, n, m, d), strides = self.pairs, self.pairs.sizes, self.grad.strides
        grad = Matrix(self.grad.buffer, Strides(strides.batch, strides.column, strides.row))
        pairs = replace(pairs, sizes=Sizes(batch, m, n, d), x=pairs.y, y=pairs.x)
        return Side(pairs, grad, self.saved, self.norms[::-1], self.of_shares, True)

    @property
    def form(self) -> str:
        """The result's form, and "transposed" where its rows are the other side's."""
        return "transposed" if self.is_y else self.pairs.form


@jit
def result_index(i: Block, j: Block, sizes: Blocks, FORM: tl.constexpr) -> Block:
    if FORM == "condensed":
        return condensed_index(tl.minimum(i, j), tl.maximum(i, j), sizes.n)
    elif FORM == "transposed":
        return j.to(tl.int64) * sizes.n + i
    else:
        return i.to(tl.int64) * sizes.m + j


@jit
def is_entry(i: Block, j: Block, sizes: Blocks, FORM: tl.constexpr) -> Block:
    exists = (i < sizes.n) & (j < sizes.m)
    return exists & (i != j) if FORM == "condensed" else exists


@jit
def load_upstream(
    grad: Block, strides: Blocks, i: Block, j: Block, mask: Block, sizes: Blocks, FORM: tl.constexpr
) -> Block:
    if FORM == "condensed":
        return tl.load(grad + result_index(i, j, sizes, FORM) * strides.column, mask, 0.0)
    else:
        upstream = tl.load(grad + i.to(tl.int64) * strides.row + j.to(tl.int64) * strides.column, mask, 0.0)
        if FORM == "mirrored":
            upstream += tl.load(grad + j.to(tl.int64) * strides.row + i.to(tl.int64) * strides.column, mask, 0.0)
        return upstream
