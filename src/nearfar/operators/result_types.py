"""The type that a call computes in, and the type that it returns."""

from typing import Any, NamedTuple

from nearfar.frameworks.dispatch import Framework

_FLOATS = ("float16", "bfloat16", "float32", "float64")
_FIT_FLOAT32 = ("bool", "int8", "uint8", "int16", "uint16", "float16", "bfloat16", "float32")
_NEED_FLOAT64 = ("int32", "uint32", "int64", "uint64", "float64")


class Types(NamedTuple):
    x: str
    y: str | None
    working: str
    result: str


def input_type(framework: Framework, dtype: Any, name: str) -> str:
    type_name = framework.type_name(dtype)
    if type_name not in _FIT_FLOAT32 + _NEED_FLOAT64:
        if type_name.startswith(("float", "int", "uint")) and dtype.itemsize == 1:
            raise TypeError(f"{name} has dtype {type_name}, which is not supported: convert it to float32")
        raise TypeError(f"{name} must hold real numbers of at most 64 bits, got dtype {type_name}")
    return type_name


def _requested_type(framework: Framework, dtype: Any) -> str:
    try:
        type_name = framework.type_name(dtype)
    except TypeError:
        type_name = repr(dtype)
    if type_name not in _FLOATS:
        raise TypeError(f"dtype must be a real floating type of {framework.NAME}, got {type_name}")
    return type_name


def resolve_types(
    framework: Framework, x_dtype: Any, y_dtype: Any, dtype: Any, widest: str, names: tuple[str, str] = ("x", "y")
) -> Types:
    x_type = input_type(framework, x_dtype, names[0])
    y_type = None if y_dtype is None else input_type(framework, y_dtype, names[1])
    natural = widest if x_type in _NEED_FLOAT64 or y_type in _NEED_FLOAT64 else "float32"
    result = natural if dtype is None else _requested_type(framework, dtype)
    if result == "float64" != widest:
        raise TypeError(
            f"dtype must be a type that {framework.NAME} has here, where {widest} is the widest; got float64"
        )
    return Types(x_type, y_type, "float64" if result == "float64" else natural, result)
