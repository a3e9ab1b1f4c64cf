"""Every operator's samples against its float64 reference, and the calls that it must refuse."""

import pytest

from nearfar.testing import OPERATORS, about, cases

pytestmark = pytest.mark.usefixtures("poisoned")


@pytest.mark.parametrize("case", cases(OPERATORS.values()), ids=str)
def test_values_and_gradients(case):
    case.check_samples()


@pytest.mark.parametrize("case", cases(OPERATORS.values(), ["float32"], variants=()), ids=str)
def test_refusals(case):
    assert case.operator.refusals
    for refusal in case.operator.refusals:
        arrays = zip(refusal.sample.arrays(), refusal.dtypes, strict=False)
        inputs = [case.backend.array(array, dtype) for array, dtype in arrays]
        with about(refusal.sample), pytest.raises(refusal.error, match=refusal.message):
            case.backend.call(case.operator, *inputs, **refusal.sample.keywords)
