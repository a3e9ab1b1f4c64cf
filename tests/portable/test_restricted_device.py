"""The operator table on a device like Apple's: no float64, only MPS's operations, no reading back to the host."""

import re
from functools import cache
from importlib.resources import files

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import nearfar as nf
from nearfar import testing
from nearfar.engines.portable import torch_arrays
from nearfar.frameworks import torch as framework
from nearfar.frameworks.torch import private
from nearfar.testing import Backend, about, available_backends
from nearfar.testing.records import TRANSFORMS

# Left out are operators whose result's size depends on the data, which must wait for it.
OPERATORS = {name: one for name, one in testing.OPERATORS.items() if one.transforms == TRANSFORMS}
BACKEND = Backend("torch", "portable", "mps" if any(one.device == "mps" for one in available_backends()) else "cpu")
SYNCHRONIZING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


@cache
def mps_operations():
    """From the list of native functions that PyTorch ships. A composite operation serves every device."""
    text = files("torchgen").joinpath("packaged/ATen/native/native_functions.yaml").read_text(encoding="utf-8")
    entries = {entry.partition("(")[0]: entry for entry in re.sub("#.*", "", text).split("\n- func: ")[1:]}

    def is_implemented(entry):
        if delegate := re.search(r"structured_delegate: (\S+)", entry):
            entry += entries[delegate[1]]
        return "dispatch:" not in entry or re.search(r"\b(MPS|Composite\w+Autograd(NonFunctional)?)[,:]", entry)

    return {name for name, entry in entries.items() if is_implemented(entry)}


@cache
def check_operation(operation):
    assert operation.__name__.removesuffix(".default") in mps_operations(), f"MPS lacks {operation}"
    is_index = operation is torch.ops.aten.index.Tensor  # which is tagged for the sake of masks only
    assert is_index or not SYNCHRONIZING.intersection(operation.tags), f"{operation} waits for the device"


class Restricted(TorchDispatchMode):
    largest = 0

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        check_operation(operation)
        if operation is torch.ops.aten.index.Tensor:
            assert all(one is None or one.dtype is torch.int64 for one in arguments[1]), "a mask waits for the device"
        out = operation(*arguments, **(keywords or {}))
        for one in filter(torch.is_tensor, out if isinstance(out, (tuple, list)) else (out,)):
            assert one.dtype not in (torch.float64, torch.complex128), f"{operation} made {one.dtype}"
            self.largest = max(self.largest, one.numel())
        return out


@pytest.fixture(autouse=True)
def _as_on_mps(monkeypatch):
    # Otherwise the mode would see one operator of the library, and nothing inside it.
    monkeypatch.setattr(private, "_count_dispatch_modes", lambda: 0)
    monkeypatch.setattr(framework, "widest_float", lambda x: "float32")
    with nf.engine("portable"):
        yield


def run_restricted(operator, sample, dtype):
    inputs = [BACKEND.array(array, dtype) for array in sample.arrays(dtype)]
    moving = [one.requires_grad_() for one in inputs if one.is_floating_point()]
    with about(f"{sample} in {dtype}"), Restricted():
        out = operator.result(*inputs, **sample.keywords)
        if moving:
            assert len(torch.autograd.grad(out, moving, torch.ones_like(out))) == len(moving)


@pytest.mark.parametrize(
    ("name", "variant"), [(name, variant) for name, operator in OPERATORS.items() for variant in operator.variants]
)
def test_every_sample(name, variant):
    for sample in OPERATORS[name].samples(variant):
        run_restricted(OPERATORS[name], sample, "float32")


@pytest.mark.parametrize("name", OPERATORS)
def test_every_narrower_type(name):
    operator = OPERATORS[name]
    for dtype in operator.dtypes("portable"):
        if dtype != "float64":
            run_restricted(operator, operator.samples()[0], dtype)


def test_norm_with_dtype():
    x = BACKEND.array([[3, 4]] * 2, "float16")
    with Restricted():
        out = OPERATORS["compat.torch.norm"].result(x, dim=1, dtype=torch.float32)
    assert (out.dtype, out.tolist()) == (torch.float32, [5, 5])


@pytest.mark.parametrize(
    "function", [nf.cdist, lambda x, y: nf.pdist(x, "cosine"), lambda x, y: nf.paired(x, y, p=2.5)]
)
def test_temporaries_are_bounded_up_to_second_derivatives(function, monkeypatch):
    monkeypatch.setattr(torch_arrays, "tile_size", lambda like: 4096)
    x, y = (torch.randn(32, 64, device=BACKEND.device, requires_grad=True) for _ in "xy")
    (gradient,) = torch.autograd.grad(function(x, y).square().sum(), x, create_graph=True)
    with Restricted() as mode:
        function(x, y).sum().backward()
        gradient.square().sum().backward()
    assert x.numel() <= mode.largest <= 4096


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: x.cpu().double(), "made torch.float64"),
        (lambda x: x.sum().item(), "waits"),
        (lambda x: x.nonzero(), "waits"),
        (lambda x: x[x > 0], "waits"),
        (lambda x: torch.pdist(x), "MPS lacks"),
    ],
)
def test_the_mode_objects_to(mistake, message):
    x = torch.ones(3, 2)
    with pytest.raises(AssertionError, match=message), Restricted():
        mistake(x)
