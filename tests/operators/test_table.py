"""The table's own soundness: its references are right, and its checks can fail."""

import subprocess
import sys
from decimal import Decimal, localcontext
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.spatial import distance

from nearfar.testing import METRICS, OPERATORS, formulas
from nearfar.testing.support import support_table

EVERY_VARIANT = [(name, variant) for name, operator in OPERATORS.items() for variant in operator.variants]


def test_the_table_imports_no_framework():
    script = f"import sys; sys.path[:] = {sys.path}; import nearfar.testing; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("name", [name for name in METRICS if name not in ("dot", "cosine_similarity", "p0")])
def test_reference_values_agree_with_scipy(name):
    x, y = OPERATORS["cdist"].layouts[0].arrays()
    keywords = METRICS[name].keywords
    OPERATORS["cdist"].expected([x, y], keywords).values.check(distance.cdist(x, y, **keywords), "float64")


@pytest.mark.parametrize("p", [0.3, 2, 150, -0.5, -2])
@pytest.mark.parametrize("size", [1e-300, 1e300])
def test_reference_norms_agree_with_decimal_arithmetic(p, size):
    x = size * np.array([0.3, -1.7, 1.69, 1e-5])
    with localcontext(prec=40):
        exact = sum(Decimal(abs(one)) ** Decimal(p) for one in x) ** (1 / Decimal(p))
    assert formulas.norm(x, p) == pytest.approx(float(exact), rel=1e-13, abs=0)


@pytest.mark.parametrize(("name", "variant"), EVERY_VARIANT)
def test_reference_gradients_agree_with_finite_differences(name, variant):
    operator = OPERATORS[name]
    smooth = operator.samples(variant)[0]
    arrays = smooth.arrays()
    expected = operator.expected(arrays, smooth.keywords)
    for array, gradient in zip(arrays, expected.gradients, strict=True):
        for at in np.ndindex(array.shape):
            middle, sums = array[at], []
            for step in (1e-6, -1e-6):
                array[at] = middle + step
                sums.append((operator.expected(arrays, smooth.keywords).values.exact * expected.upstream).sum())
            array[at] = middle
            assert (sums[0] - sums[1]) / 2e-6 == pytest.approx(gradient.exact[at], rel=1e-5, abs=1e-7)


@pytest.mark.parametrize(("dtype", "for_values", "for_gradients"), [("float32", 1e-5, 1e-4), ("float64", 1e-12, 1e-10)])
def test_checks_fail_just_beyond_the_contract(dtype, for_values, for_gradients):
    expected = OPERATORS["paired"].expected(
        [np.array([[3.0, 4.0], [1.0, 1.0]]), np.array([[0.0, 0.0], [1.0, 1.0]])], {}, np.ones(2)
    )
    for wanted, tolerance in ((expected.values, for_values), (expected.gradients[0], for_gradients)):
        wanted.check(wanted.exact * (1 + 0.9 * tolerance), dtype)
        for wrong in (wanted.exact * (1 + 1.1 * tolerance), wanted.exact + 1e-30, wanted.exact * np.nan):
            with pytest.raises(AssertionError, match="break the contract"):
                wanted.check(wrong, dtype)


def test_the_docs_hold_the_current_support_table():
    page = (Path(__file__).parents[2] / "docs" / "operators.md").read_text()
    assert f"\n{support_table()}\n\n" in page, "replace the table with the output of python -m nearfar.testing.support"


def test_unwritten_memory_shows(poisoned):
    for module in (np, torch):
        assert module.isnan(module.empty((3, 2), dtype=module.float32)).all()
