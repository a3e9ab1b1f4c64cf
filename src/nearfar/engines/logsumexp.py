"""How an engine is asked for `log sum_j exp(scale * metric(x_i, y_j) + bias_j)`.

The job's pattern is "logsumexp", and it has four inputs, with equal batch axes and any strides, 0 included:

    x (..., n, d) and y (..., m, d), of any real type
    scale (...), one number for each batch item, of the working type and on the same device
    bias (..., m), of the working type, or None for zeros

The result is (..., n), and any size may be 0. With v the metric's value as all pairs give it:

    e[i, j] = scale * v[i, j] + bias[j], but -inf where bias[j] is -inf, whatever v is
    peak[i] = the largest e[i, j], brought into the finite range
    total[i] = sum over j of exp(e[i, j] - peak[i])
    out[i] = peak[i] + log(total[i])

So a row with no term gives -inf, and otherwise NaN and inf do what they do in the direct formula.

    w[i, j] = grad[i] * exp(e[i, j] - peak[i]) / total[i], but 0 where grad[i] is 0 or e[i, j] is -inf
    dx, dy = those of all pairs for the gradient scale * w
    dscale = sum of w * v, and dbias[j] = sum over i of w[i, j], to which a w of 0 adds 0

The residual is `peak` and `total`, stacked: with large exponents the result is too coarse to give
weights that sum to 1. For the same reason, backward should find the very bits of e that forward did.
A residual goes back only to the engine that made it, though perhaps as an item of a larger batch.
"""

from typing import Protocol

from nearfar.engines.job import Array, Gradients, Job, Needs


class LogSumExp(Protocol):
    """The module `engines.<engine>.logsumexp`: a `Pattern` with two more inputs.

    Everything that it returns is fresh and C-contiguous.
    """

    def forward(
        self, job: Job, x: Array, y: Array, scale: Array, bias: Array | None, keep: bool
    ) -> tuple[Array, Array | None]:
        """The result and, if `keep` is set, the residual, both of the working type."""

    def backward(
        self, job: Job, x: Array, y: Array, scale: Array, bias: Array | None, residual: Array, grad: Array, needs: Needs
    ) -> Gradients:
        """For each of the four inputs, None or, if `needs` asks for it, a gradient of its shape and type."""
