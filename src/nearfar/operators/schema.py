"""What an operator returns and costs, found from shapes and types by the planning that a real call uses."""

import inspect
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from nearfar.engines.job import Shape
from nearfar.frameworks.adoption import describes_itself
from nearfar.frameworks.dispatch import Framework, framework_of, takes
from nearfar.operators.plans import Plan
from nearfar.operators.schema_flops import forward_flops

Function = TypeVar("Function", bound=Callable[..., Any])


class Spec(NamedTuple):
    """An array without its data. A schema takes one wherever the operator takes an array."""

    shape: Shape
    dtype: Any


class Cost(NamedTuple):
    """The least that a call must do: the direct formula's flops, and each input and output moved once."""

    flops: int
    bytes_read: int
    bytes_written: int


class Operand(NamedTuple):
    """An array argument, as the function that describes an operator receives it."""

    shape: Shape
    dtype: Any
    framework: Framework
    widest: str

    def result(self, shape: Shape, type_name: str) -> Spec:
        return Spec(tuple(shape), self.framework.named_type(type_name))


class Description(NamedTuple):
    outputs: tuple[Spec | None, ...]
    flops: int
    keyword_bytes: int = 0  # of arrays that are given by keyword, and so are not among the inputs


def description_of(plan: Plan, x: Operand) -> Description:
    return Description((x.result(plan.shape, plan.result_type),), forward_flops(plan.job))


def operand_of(value: Any, name: str) -> Operand:
    holder = framework_of(value)
    if not describes_itself(value):
        value = holder.adopt(value, name)
    shape, dtype, widest = tuple(value.shape), value.dtype, holder.widest_float(value)
    if isinstance(dtype, getattr(sys.modules.get("torch"), "dtype", ())):
        from nearfar.frameworks import torch

        return Operand(shape, dtype, torch, widest)
    return Operand(shape, np.dtype(dtype), holder, widest)


def _in_one_framework(operands: dict[Any, Operand]) -> dict[Any, Operand]:
    """As a call converts them, where one's framework takes the others."""
    for leader in operands.values():
        if leader.framework.TAKES_NUMPY and all(takes(leader.framework, one.framework) for one in operands.values()):
            return {key: leader._replace(shape=one.shape, dtype=one.dtype) for key, one in operands.items()}
    return operands


def byte_count(array: Operand | Spec | None) -> int:
    """A length of None depends on the data, and may be 0."""
    return 0 if array is None or None in array.shape else math.prod(array.shape) * int(array.dtype.itemsize)


@dataclass(frozen=True)
class Schema:
    """An operator's names and documentation, and its results and cost for any arguments."""

    function: Callable[..., Any]
    inputs: tuple[str, ...]  # the arguments that are arrays
    outputs: tuple[str, ...]
    _describe: Callable[..., Description]

    @property
    def name(self) -> str:
        return self.function.__name__

    @property
    def doc(self) -> str:
        return inspect.getdoc(self.function) or ""

    def __repr__(self) -> str:
        return f"<schema of {self.name}({', '.join(self.inputs)}) -> {', '.join(self.outputs)}>"

    def _describe_call(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Description, int]:
        call = inspect.signature(self.function).bind(*arguments, **keywords)
        call.apply_defaults()
        optional = [name for name, parameter in call.signature.parameters.items() if parameter.default is None]
        given = {name: call.arguments[name] for name in self.inputs}
        given = {name: value for name, value in given.items() if value is not None or name not in optional}
        # An array that is passed twice stays one operand, as `cdist(x, x)` is one set. A `Spec` is no array.
        keys = {name: name if isinstance(value, Spec) else id(value) for name, value in given.items()}
        operands = {keys[name]: operand_of(value, name) for name, value in given.items()}
        operands = _in_one_framework(operands)
        frameworks = sorted({operand.framework.NAME for operand in operands.values()})
        if len(frameworks) > 1:
            raise TypeError(f"{' and '.join(given)} must be arrays of one framework, got {' and '.join(frameworks)}")
        description = self._describe(**call.arguments | {name: operands[keys[name]] for name in given})
        return description, sum(map(byte_count, operands.values())) + description.keyword_bytes

    def infer(self, *arguments: Any, **keywords: Any) -> tuple[Spec | None, ...]:
        """The shape and type of each output, or the error that the call would raise."""
        return self._describe_call(arguments, keywords)[0].outputs

    def cost(self, *arguments: Any, **keywords: Any) -> Cost:
        description, bytes_read = self._describe_call(arguments, keywords)
        return Cost(description.flops, bytes_read, sum(map(byte_count, description.outputs)))


_SCHEMAS: dict[Callable[..., Any], Schema] = {}


def described(
    describe: Callable[..., Description], inputs: tuple[str, ...] = ("x", "y"), outputs: tuple[str, ...] = ("out",)
) -> Callable[[Function], Function]:
    """Gives an operator its schema. `describe` gets every argument by name, and an `Operand` for each array."""

    def register(function: Function) -> Function:
        _SCHEMAS[function] = Schema(function, inputs, outputs, describe)
        return function

    return register


def schema(function: Callable[..., Any]) -> Schema:
    """Describes a public operator, drop-ins included, without running it.

    `infer` and `cost` take the operator's own arguments, and read only `shape` and `dtype` from its arrays.
    """
    if not inspect.isfunction(function) or function not in _SCHEMAS:
        raise TypeError(f"function must be an operator of nearfar or nearfar.compat, got {function!r}")
    return _SCHEMAS[function]
