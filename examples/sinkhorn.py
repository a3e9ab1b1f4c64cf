"""Entropic optimal transport between two Gaussian clouds, whose true distance is known, with no cost matrix.

python examples/sinkhorn.py [points]
"""

import math
import sys
import time

import numpy as np

import nearfar as nf

# The blur is lowered step by step, which converges far sooner than starting at its last value.
EPSILONS = np.geomspace(20, 0.05, 30).tolist() + [0.05] * 10


def soft_minimum(x, y, potential, epsilon):
    """For each point of x, over the equally weighted points of y, of squared distance less potential."""
    bias = potential / epsilon - math.log(len(y))
    return -epsilon * nf.logsumexp(x, y, "sqeuclidean", scale=-1 / epsilon, bias=bias)


def transport_cost(x, y):
    f, g = np.zeros(len(x), x.dtype), np.zeros(len(y), y.dtype)
    for epsilon in EPSILONS:
        f = soft_minimum(x, y, g, epsilon)
        g = soft_minimum(y, x, f, epsilon)
    return f.mean() + g.mean()


def main(points=5000):
    x, y = np.random.default_rng(0).standard_normal((2, points, 3), np.float32)
    y = 0.5 * y + np.float32([2, 0, 0])
    exact = 2**2 + 3 * (1 - 0.5) ** 2  # from the means and the standard deviations
    start = time.perf_counter()
    divergence = transport_cost(x, y) - (transport_cost(x, x) + transport_cost(y, y)) / 2
    print(f"{points} points each: Sinkhorn divergence {divergence:.3f} in {time.perf_counter() - start:.1f} s")
    print(f"The squared Wasserstein distance between the two distributions is {exact:.3f}.")
    return divergence, exact


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
