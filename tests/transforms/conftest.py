"""Each operator of the table as a function of tensors, on each device that this machine has."""

from dataclasses import dataclass, replace

import pytest
import torch

from nearfar import testing
from nearfar.engines.portable.pairs import Pairs
from nearfar.testing import Operator, Sample, available_backends
from nearfar.testing.records import TRANSFORMS

# Left out are operators whose result's size depends on the data, which must wait for it.
OPERATORS = {name: one for name, one in testing.OPERATORS.items() if one.transforms == TRANSFORMS}
DEVICES = sorted({backend.device for backend in available_backends()})


@dataclass(frozen=True)
class Call:
    operator: Operator
    sample: Sample
    device: str

    @property
    def widest(self):
        return torch.float32 if self.device == "mps" else torch.float64

    def inputs(self, dtype=None, grown=False, requires_grad=False):
        """`grown` is the same call with every length changed but those of 1."""
        shapes = tuple(tuple(1 if size == 1 else 3 * size + 1 for size in shape) for shape in self.sample.shapes)
        arrays = (replace(self.sample, shapes=shapes) if grown else self.sample).arrays("float32")
        options = {"dtype": dtype or self.widest, "device": self.device, "requires_grad": requires_grad}
        return tuple(torch.tensor(array, **options) for array in arrays)

    @property
    def function(self):
        """It closes over nothing of the table, which is no business of a compiler."""
        function, keywords = self.operator.function, dict(self.sample.keywords)

        def result(*tensors):
            out = function(*tensors, **keywords)
            return out[0] if isinstance(out, tuple) else out

        return result


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(params=OPERATORS)
def call(request, device):
    operator = OPERATORS[request.param]
    return Call(operator, operator.samples()[0], device)


@pytest.fixture(
    params=[(name, variant) for name, operator in OPERATORS.items() for variant in operator.variants], ids="-".join
)
def variant_call(request):
    name, variant = request.param
    return Call(OPERATORS[name], OPERATORS[name].samples(variant)[0], "cpu")


@pytest.fixture
def portable_calls(monkeypatch):
    """The jobs that reach the portable engine."""
    jobs, start = [], Pairs.__init__

    def recorded(pairs, job, *operands, **options):
        jobs.append(job)
        start(pairs, job, *operands, **options)

    monkeypatch.setattr(Pairs, "__init__", recorded)
    return jobs


@pytest.fixture
def tuned_only(portable_calls, device):
    yield
    assert device == "mps" or not portable_calls, "first-order work left the tuned engine"


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
