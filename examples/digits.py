"""Distances between scikit-learn's handwritten digits, with their error and time beside SciPy's."""

import timeit
from functools import partial

import numpy as np
from scipy.spatial import distance
from sklearn.datasets import load_digits

import nearfar as nf

digits = load_digits()
images = digits.data.astype(np.float32)
print(f"{len(images)} images of {images.shape[1]} pixels, each against every other, in float32\n")
print(f"{'metric':<12}{'nearfar':>10}{'SciPy':>11}{'ratio':>8}{'error':>9}   nearest image shows the same digit")

for metric, params in [
    ("euclidean", {}),
    ("cityblock", {}),
    ("cosine", {}),
    ("chebyshev", {}),
    ("minkowski", {"p": 3}),
]:
    distances = nf.cdist(images, metric=metric, **params)  # the first call compiles, or loads from disk
    exact = distance.cdist(digits.data, digits.data, metric, **params)
    size = 1 if metric == "cosine" else np.maximum(exact, 1e-300)
    error = np.max(np.abs(distances - exact) / size)

    ours = min(timeit.repeat(partial(nf.cdist, images, metric=metric, **params), number=1, repeat=9))
    scipys = min(timeit.repeat(partial(distance.cdist, images, images, metric, **params), number=1, repeat=2))

    np.fill_diagonal(distances, np.inf)
    agreement = np.mean(digits.target[distances.argmin(axis=1)] == digits.target)
    print(f"{metric:<12}{ours * 1e3:7.1f} ms{scipys * 1e3:8.1f} ms{scipys / ours:7.0f}x{error:9.0e}   {agreement:.1%}")

print("\nThe error is the largest against SciPy's float64: relative, and for cosine absolute.")
