"""The vectorised power function over the whole range, through norms of two coordinates."""

import numpy as np
import pytest

import nearfar as nf
from nearfar.engines.bounds import VALUE_TOLERANCE


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("p", [0.1, 0.7, 0.99, 1.01, 1.7, 45, -0.6, -3])
def test_every_exponent_of_the_type_and_subnormals(p, dtype):
    limits, random = np.finfo(dtype), np.random.default_rng(0)
    exponents = np.arange(limits.minexp - limits.nmant, limits.maxexp).repeat(8)
    size = np.ldexp(random.uniform(1, 1.99, len(exponents)), exponents).astype(dtype)
    with np.errstate(over="ignore"):
        expected = size.astype(np.float64) * 2 ** (1 / p)
        fits = expected < 0.999 * limits.max
    found = nf.vector_norm(np.stack([size, -size], axis=1), p, axis=1)
    tolerance = VALUE_TOLERANCE[dtype] / min(abs(p), 1)
    np.testing.assert_allclose(found[fits], expected[fits], rtol=tolerance, atol=4 * float(limits.smallest_subnormal))
    assert np.isinf(found[expected / 1.001 > limits.max]).all()
