"""The operator table: one record per public operator, from which generic tests and the support table are made.

    operator = OPERATORS["cdist"]
    for sample in operator.samples("cityblock"):
        arrays = sample.arrays("float32")
        expected = operator.expected(arrays, sample.keywords)
        out = operator.result(*(array.astype("float32") for array in arrays), **sample.keywords)
        expected.values.check(out, "float32")

`Backend.check` does all of that in one call, for gradients too. Importing this package imports no framework.
"""

from nearfar.testing.backends import Backend, available_backends, to_float64, type_of
from nearfar.testing.cases import Case, about, cases
from nearfar.testing.logsumexp import LOGSUMEXP
from nearfar.testing.metrics import FITTED_METRICS, METRICS
from nearfar.testing.native import NATIVE
from nearfar.testing.records import Operator, Refusal, Sample
from nearfar.testing.row_drop_ins import ROW_DROP_INS
from nearfar.testing.search import SEARCHES
from nearfar.testing.torch_drop_ins import TORCH_DROP_INS

OPERATORS = {operator.name: operator for operator in (*NATIVE, LOGSUMEXP, *SEARCHES, *TORCH_DROP_INS, *ROW_DROP_INS)}

__all__ = [
    "FITTED_METRICS",
    "METRICS",
    "OPERATORS",
    "Backend",
    "Case",
    "Operator",
    "Refusal",
    "Sample",
    "about",
    "available_backends",
    "cases",
    "to_float64",
    "type_of",
]
