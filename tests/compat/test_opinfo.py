"""PyTorch's own sample, reference and error inputs, through the drop-ins."""

from contextlib import nullcontext
from unittest import mock

import pytest
import torch

import nearfar as nf
from nearfar.compat import torch as drop_ins

RECORDS = (
    "cdist",
    "linalg.vector_norm",
    "nn.functional.cosine_similarity",
    "nn.functional.normalize",
    "nn.functional.pairwise_distance",
    "nn.functional.pdist",
    "norm",
    "norm.fro",
    "norm.inf",
    "norm.nuc",
)
TOLERANCES = {torch.float64: 1e-10, torch.float32: 2e-5, torch.float16: 2**-10, torch.bfloat16: 2**-7}


@pytest.fixture(scope="module")
def op_db():
    pytest.importorskip("expecttest")
    with mock.patch("torch.backends.disable_global_flags"):  # the import would freeze them for every other test
        from torch.testing._internal.common_methods_invocations import op_db
    return {record.full_name: record for record in op_db}


def drop_in_for(record):
    return getattr(drop_ins, record.name.rpartition(".")[2])


def outcome(function, sample, widen=False):
    """The result, then the gradient of each input that can have one."""

    def leaf(value):
        if not isinstance(value, torch.Tensor):
            return value
        dtype = torch.promote_types(value.dtype, torch.float64) if widen else value.dtype
        return value.detach().to(dtype).requires_grad_(value.is_floating_point() or value.is_complex())

    arguments = [leaf(value) for value in (sample.input, *sample.args)]
    leaves = [value for value in arguments if isinstance(value, torch.Tensor) and value.requires_grad]
    out = function(*arguments, **sample.kwargs)
    if not out.requires_grad:
        return [out]
    upstream = (torch.arange(out.numel(), device=out.device) % 3 - 0.5).reshape(out.shape).to(out.dtype)
    return [out.detach(), *torch.autograd.grad(out, leaves, upstream, materialize_grads=True)]


def assert_near(actual, wanted, tolerance, message):
    scale = wanted.abs().max().item() if wanted.numel() else 0.0
    torch.testing.assert_close(
        actual.to(wanted.dtype), wanted, rtol=0, atol=tolerance * max(scale, 1), msg=lambda text: f"{text}\n{message}"
    )


@pytest.mark.parametrize("name", RECORDS)
@pytest.mark.parametrize("device", ["cpu", *["cuda"] * torch.cuda.is_available()])
def test_inputs_give_pytorchs_outcome(op_db, name, device):
    """Shapes and types are PyTorch's. Values and gradients are those of PyTorch in float64, on the same inputs."""
    record, count = op_db[name], 0
    for dtype in sorted(record.supported_dtypes(device), key=str):
        # A tuned kernel for every p in every further type would take minutes to compile.
        is_usual = torch.promote_types(dtype, torch.complex64).to_real() == dtype.to_real()
        for sample in record.reference_inputs(device, dtype):  # they include the sample inputs
            with nullcontext() if is_usual else nf.engine("portable"):
                ours = outcome(drop_in_for(record), sample)
            theirs, exact = (
                record.op(sample.input, *sample.args, **sample.kwargs),
                outcome(record.op, sample, widen=True),
            )
            assert (ours[0].shape, ours[0].dtype) == (theirs.shape, theirs.dtype), sample
            for actual, wanted in zip(ours, exact, strict=True):
                assert_near(actual, wanted, TOLERANCES[actual.dtype.to_real()], sample)
            count += 1
        for error in record.error_inputs(device) if record.error_inputs_func else ():
            with pytest.raises(error.error_type):
                outcome(drop_in_for(record), error.sample_input)
    assert count
