"""Where a test runs: a framework, an engine and a device. A framework is imported only when it is used."""

import importlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nearfar.frameworks.dispatch import engine
from nearfar.testing.contract import Expected
from nearfar.testing.dtypes import FLOATS, Floats, rounded, working_type
from nearfar.testing.records import Keywords, Operator

# Where float32 is the widest floating type.
_LACKING = {"torch": ("float64",), "jax": ("float64", "int64", "uint64")}


def type_of(array: Any) -> str:
    return str(array.dtype).removeprefix("torch.")


def to_float64(array: Any) -> Floats:
    """A NumPy copy of any framework's array."""
    return np.array(array.detach().cpu().double().numpy() if hasattr(array, "detach") else array, np.float64)


@dataclass(frozen=True)
class Backend:
    framework: str
    engine: str
    device: str = "cpu"

    def __str__(self) -> str:
        return f"{self.framework}-{self.engine}" + ("" if self.device == "cpu" else f"-{self.device}")

    @property
    def widest(self) -> str:
        if self.framework == "jax":
            return "float64" if importlib.import_module("jax").enable_x64.value else "float32"
        return "float32" if self.device == "mps" else "float64"

    @property
    def has_gradients(self) -> bool:
        return self.framework != "numpy"

    def takes(self, operator: Operator, dtype: str) -> bool:
        is_on_device = self.widest == "float64" or dtype not in _LACKING[self.framework]
        return is_on_device and dtype in operator.dtypes(self.engine, self.framework)

    def dtype(self, name: str) -> Any:
        if (self.framework, name) == ("numpy", "bfloat16"):
            return importlib.import_module("ml_dtypes").bfloat16
        return getattr(importlib.import_module("jax.numpy" if self.framework == "jax" else self.framework), name)

    def array(self, values: Any, dtype: str = "float32") -> Any:
        """A fresh array of this backend, with its axes in the same order in memory."""
        if self.framework == "numpy":
            return np.array(values, self.dtype(dtype))
        if self.framework == "jax":
            return importlib.import_module("jax").device_put(np.array(values, self.dtype(dtype)))
        import torch

        return torch.from_numpy(np.array(values)).to(self.dtype(dtype)).to(self.device)

    def call(self, operator: Operator, *inputs: Any, **keywords: Any) -> Any:
        with engine(self.engine):
            return operator.result(*inputs, **keywords)

    def differentiate(
        self, operator: Operator, inputs: Sequence[Any], keywords: Keywords, upstream: Any = 1.0
    ) -> tuple[Any, tuple[Any, ...]]:
        """The result and the gradient of every input."""
        if self.framework == "jax":
            import jax

            def both(upstream: Any, *arrays: Any) -> tuple[Any, tuple[Any, ...]]:
                out, pull_back = jax.vjp(lambda *arrays: self.call(operator, *arrays, **keywords), *arrays)
                return out, pull_back(jax.numpy.broadcast_to(upstream.astype(out.dtype), out.shape))

            run = jax.jit(both) if "compile" in operator.transforms else both
            return run(self.array(upstream, self.widest), *inputs)
        import torch

        leaves = [one.detach().requires_grad_() for one in inputs]
        out = self.call(operator, *leaves, **keywords)
        grad = self.array(upstream, type_of(out)).expand(out.shape)
        return out, torch.autograd.grad(out, leaves, grad)

    def check_inputs(self, operator: Operator, inputs: Sequence[Any], keywords: Keywords, expected: Expected) -> Any:
        """Assert that the result, and the gradients where there are any, meet the contract. Returns the result."""
        types = tuple(type_of(one) for one in inputs)
        working = working_type(types, self.widest)
        result_type = working
        if operator.keeps_type:
            result_type = types[0] if types[0] in FLOATS else "float32"
        out = self.call(operator, *inputs, **keywords)
        assert type_of(out) == result_type, f"result has type {type_of(out)}, expected {result_type}"
        expected.values.check(to_float64(out), working, result_type)
        if self.has_gradients and all(dtype in FLOATS for dtype in types):
            assert out.device == inputs[0].device
            # A forward pass that keeps its residual is another path, so its result is checked too.
            kept, gradients = self.differentiate(operator, inputs, keywords, expected.upstream)
            expected.values.check(to_float64(kept), working, result_type)
            for gradient, wanted, dtype in zip(gradients, expected.gradients, types, strict=True):
                assert type_of(gradient) == dtype, f"gradient has type {type_of(gradient)}, expected {dtype}"
                wanted.check(to_float64(gradient), working, dtype)
        return out

    def check(
        self, operator: Operator, *arrays: Any, dtype: str = "float32", upstream: Any = None, **keywords: Any
    ) -> Floats:
        """`check_inputs` on data rounded to a floating type, against the operator's reference."""
        exact = [rounded(array, dtype) for array in arrays]
        inputs = [self.array(array, dtype) for array in exact]
        return to_float64(self.check_inputs(operator, inputs, keywords, operator.expected(exact, keywords, upstream)))


def available_backends() -> list[Backend]:
    """NumPy and PyTorch on the CPU, and whichever of CUDA and MPS this machine has.

    JAX compiles for every shape, so its tests pick their own cases.
    """
    import torch

    backends = [Backend(framework, name) for name in ("cpu", "portable") for framework in ("numpy", "torch")]
    if torch.cuda.is_available():
        backends += [Backend("torch", "gpu", "cuda"), Backend("torch", "portable", "cuda")]
    if torch.backends.mps.is_available():
        backends.append(Backend("torch", "portable", "mps"))
    return backends
