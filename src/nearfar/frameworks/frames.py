"""Frames and series of pandas and Polars: their numbers, and the labels that say what each coordinate means.

Their own conversions would give objects for mixed columns, and numbers for dates and categories.
"""

import numbers
from collections.abc import Callable
from functools import cache
from typing import Any, TypeAlias

import numpy as np

from nearfar.engines.job import Array

Labels: TypeAlias = Any  # a pandas index, a list, or None
Adopt: TypeAlias = Callable[[Any, str], Array]

_KINDS = {
    ("pandas", "DataFrame"): "pandas frame",
    ("pandas", "Series"): "pandas series",
    ("pandas", "Index"): "pandas array",
    ("pandas", "ExtensionArray"): "pandas array",
    ("polars", "DataFrame"): "polars frame",
    ("polars", "Series"): "polars series",
}


@cache
def _kind(kind: type) -> str:
    names = ((base.__module__.partition(".")[0], base.__name__) for base in kind.__mro__)
    return next((_KINDS[name] for name in names if name in _KINDS), "")


def _kind_of(value: Any) -> str:
    kind: type = type(value)
    return _kind(kind)


def is_labelled(value: Any) -> bool:
    return bool(_kind_of(value))


def as_array(value: Any, name: str, adopt: Adopt) -> Array:
    """In the type that NumPy would promote its columns to, with NaN for what is missing."""
    kind = _kind_of(value)
    convert = _pandas_column if kind.startswith("pandas") else _polars_column
    if not kind.endswith("frame"):
        return convert(value, name)
    types = set(value.dtypes)
    if kind == "pandas frame" and len(types) == 1 and isinstance(one := types.pop(), np.dtype) and one.kind in "biufc":
        return value.to_numpy()  # a view, where the frame is one block
    columns = []
    for label, given in value.items() if kind == "pandas frame" else value.to_dict().items():
        called = f"column {label!r} of {name}"
        columns.append(adopt(convert(given, called), called))
        if columns[-1].ndim > 1:
            raise TypeError(f"{called} must hold one number in each row, got vectors: pass that column alone")
    return np.stack(columns).T if columns else np.empty(value.shape)


def _not_numbers(name: str, dtype: Any) -> TypeError:
    return TypeError(f"{name} must hold real numbers, got dtype {dtype}: drop it, or encode it as numbers")


def _pandas_column(column: Any, name: str) -> Array:
    dtype = column.dtype
    if str(dtype).startswith("Sparse"):
        raise TypeError(f"{name} must be dense, got the sparse dtype {dtype}: convert it with sparse.to_dense()")
    if dtype.kind in "mM" or str(dtype).startswith(("category", "dictionary")):
        raise _not_numbers(name, dtype)
    if isinstance(dtype, np.dtype) or dtype.kind not in "biuf":
        return column.to_numpy()
    if column.isna().any():
        return column.to_numpy(np.result_type(dtype.numpy_dtype, np.float32), na_value=np.nan)
    return column.to_numpy(dtype.numpy_dtype)


def _polars_column(column: Any, name: str) -> Array:
    import polars as pl

    dtype = column.dtype
    while isinstance(dtype, (pl.Array, pl.List)):
        dtype = dtype.inner
    if not (dtype.is_numeric() or dtype in (pl.Boolean, pl.Null, pl.Object)):
        raise _not_numbers(name, column.dtype)
    if column.dtype == pl.Boolean and column.has_nulls():
        column = column.cast(pl.Float32)
    elif column.dtype.is_decimal() or str(column.dtype).endswith("Int128"):
        column = column.cast(pl.Float64)
    return column.to_numpy()


def labels_of(value: Any, adopted: Array = None) -> Labels:
    """Those of the last axis, which a series of vectors does not have. An Arrow table has its column names."""
    kind = _kind_of(value)
    if kind == "pandas series":
        return value.index if adopted is None or adopted.ndim == 1 else None
    return value.columns if kind.endswith("frame") else getattr(value, "column_names", None)


def _comparable(labels: Labels) -> list[Any]:
    """Where pandas numbers the columns that have no names, Polars calls them column_0 and so on."""
    numbered = {f"column_{place}": place for place in range(len(labels))}
    return [numbered.get(label, label) for label in labels]


def _is_unnamed(labels: list[Any], beside: list[Any]) -> bool:
    return labels == list(range(len(labels))) and not any(isinstance(one, numbers.Integral) for one in beside)


def check_labels(first: Labels, second: Labels, names: tuple[str, str]) -> None:
    """Coordinates are matched by position, so labels that say otherwise are an error."""
    if first is None or second is None or len(first) != len(second):
        return
    if hasattr(first, "equals") and first.equals(second):
        return
    ours, theirs = _comparable(first), _comparable(second)
    if ours == theirs or _is_unnamed(ours, theirs) or _is_unnamed(theirs, ours):
        return
    place = next(place for place, (one, other) in enumerate(zip(ours, theirs, strict=True)) if one != other)
    remedy = "put them in one order" if set(ours) == set(theirs) else "give them the same names"
    raise ValueError(
        f"{names[0]} and {names[1]} must have the same labels in the same order, got {list(first)[place]!r} and "
        f"{list(second)[place]!r} at position {place}: {remedy}, or use to_numpy() to match them by position"
    )


def check_parameter_labels(params: dict[str, Any], sets: tuple[Any, ...]) -> None:
    """Weights and variances are often a frame's own statistics."""
    for name, value in params.items():
        if (labels := labels_of(value)) is not None:
            for rows in sets:
                check_labels(labels, labels_of(rows), (name, "the features"))
