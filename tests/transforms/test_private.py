"""The private PyTorch APIs still mean what nearfar takes them to mean, and are used from one module."""

import ast
from pathlib import Path

import pytest
import torch
from torch import func
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import nearfar
from nearfar.frameworks.torch import private


def private_names(source):
    """Names with one leading underscore that are reached through PyTorch or through an object other than `self`."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
            names = [node.attr]
        elif isinstance(node, (ast.Import, ast.ImportFrom)):
            paths = (f"{getattr(node, 'module', None) or ''}.{alias.name}".strip(".") for alias in node.names)
            names = [part for path in paths if path.startswith("torch") for part in path.split(".")]
        else:
            names = []
        yield from (name for name in names if name.startswith("_") and not name.endswith("__"))


def test_only_one_module_uses_them():
    sources = {path: path.read_text() for path in Path(nearfar.__file__).parent.rglob("*.py")}
    with_torch = {path: text for path, text in sources.items() if "import torch" in text or "from torch" in text}
    of_named_tuples = {"_replace", "_fields", "_asdict", "_make"}
    users = [path for path, text in with_torch.items() if set(private_names(text)) - of_named_tuples]
    assert users == [Path(private.__file__)]


def test_ordinary_tensors():
    x = torch.ones(2)
    assert private.is_ordinary(x, torch.nn.Parameter(x))
    assert private.is_ordinary_gradient(x)
    assert not any((private.is_faking(), private.is_in_forward_mode(), private.is_jit_tracing()))


@pytest.mark.parametrize("mode", [forward_ad.dual_level, FakeTensorMode, lambda: FlopCounterMode(display=False)])
def test_modes_are_seen(mode):
    x = torch.ones(2)
    with mode():
        assert not private.is_ordinary(x, None)
        assert private.is_faking() == (mode is FakeTensorMode)
        assert private.is_in_forward_mode() == (mode is forward_ad.dual_level)


@pytest.mark.parametrize("transform", [func.vmap, func.jacrev, func.jacfwd])
def test_transforms_are_seen(transform):
    seen = []
    transform(lambda x: seen.append(private.is_ordinary(x, None)) or x)(torch.ones(2))
    assert seen == [False]


def test_unusual_gradients_are_seen():
    seen, x = [], torch.ones(2, requires_grad=True)
    out = 2 * x
    out.register_hook(lambda grad: seen.append(private.is_ordinary_gradient(grad)))
    torch.autograd.grad(out, x, torch.eye(2), is_grads_batched=True, retain_graph=True)
    torch.autograd.grad(out.sgn().sum(), x)
    assert seen == [False, False]


def test_bare_apply_and_below_autograd():
    class Tripled(torch.autograd.Function):
        forward = backward = staticmethod(lambda context, x: 3 * x)

    x = torch.ones((), requires_grad=True)
    assert torch.autograd.grad(private.bare_apply(Tripled)(x), x)[0] == 3
    with private.below_autograd():
        assert not (2 * x).requires_grad


def test_tangents_can_be_tracked_inside_a_function():
    seen = []

    class Watching(torch.autograd.Function):
        jvp = staticmethod(lambda context, tangent: tangent)

        @staticmethod
        def forward(context, x):
            seen.append(forward_ad.unpack_dual(2 * x).tangent)
            with private.tracking_tangents():
                seen.append(forward_ad.unpack_dual(2 * x).tangent)
            return x.clone()

    with forward_ad.dual_level():
        Watching.apply(forward_ad.make_dual(torch.ones(()), torch.ones(())))
    assert seen == [None, 2]
