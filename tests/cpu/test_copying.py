"""The copy that makes rows contiguous, and results whose rows are narrower than a vector."""

import numpy as np
import pytest

from nearfar.engines.cpu.copying import c_ordered
from nearfar.testing import OPERATORS, Backend
from nearfar.testing.data import clustered
from nearfar.testing.records import sample

pytestmark = pytest.mark.usefixtures("poisoned")


@pytest.mark.parametrize("shape", [(3, 30_001), (30_001, 3), (1031, 131), (7, 1029, 19), (5000, 3, 5)])
@pytest.mark.parametrize("dtype", ["uint32", "uint64", "uint16"])
def test_every_bit_of_a_transposed_array_is_copied(shape, dtype):
    whole = np.random.default_rng(0).integers(np.iinfo(dtype).max, size=shape, dtype=dtype)
    for view in (whole.mT, whole[::-1].mT, whole[..., 1:].mT, whole[..., ::-1].mT):
        copy = c_ordered(view)
        assert copy.flags.c_contiguous
        np.testing.assert_array_equal(copy, view, strict=True)


@pytest.mark.parametrize("m", [1, 2, 3, 5, 7])
def test_a_narrow_row_of_results_spills_only_over_later_ones(m):
    for shapes in (((3001, 30), (m, 30)), ((3, 50, 4), (3, m, 4))):
        Backend("numpy", "cpu").check(OPERATORS["cdist"], *sample(*shapes, draw=clustered).arrays())
