"""Whatever belongs to no other framework, as a NumPy array, or an error that says why it is not one."""

import math
import numbers
import sys
from collections.abc import Iterator, Sequence
from decimal import Decimal
from itertools import chain
from typing import Any

import numpy as np

from nearfar.engines.job import Array
from nearfar.frameworks import frames

_NESTS = (list, tuple)
_NUMBERS = (numbers.Complex, Decimal, np.bool_)
_OBJECT_KINDS = "OSTU"  # text goes with objects, so that a refusal can quote it
_MOST_AXES = 64  # NumPy's, which also ends the walk through a list that holds itself


def adopt(value: Any, name: str) -> Array:
    if type(value) is not np.ndarray:
        value = _converted(value, name)
    if is_readable(value.dtype):
        return value
    return _from_objects(value, name) if value.dtype.kind in _OBJECT_KINDS else value.astype(value.dtype.newbyteorder())


def is_readable(dtype: Any) -> bool:
    """Whether an array of this type is adopted as it is."""
    return bool(dtype.isnative) and dtype.kind not in _OBJECT_KINDS


def describes_itself(value: Any) -> bool:
    """Whether `shape` and `dtype` are there, and are those of the array that the value would be adopted as."""
    if not (hasattr(value, "shape") and hasattr(value, "dtype")) or frames.is_labelled(value):
        return False
    return not (isinstance(value, np.ndarray) and value.dtype.hasobject) and _refusal(type(value)) is None


def check_dense(value: Any, name: str) -> None:
    """NumPy's conversion would drop a mask, or compute a lazy array, without a word, at any depth of a list."""
    for kinds, items in _levels(value):
        for kind in kinds:
            if hasattr(kind, "__dask_graph__") and any(map(_is_lazy, items)):
                raise TypeError(
                    f"{name} must be in memory, got a lazy Dask {kind.__name__}: call its compute() first. Only the "
                    "rows of paired, cosine_similarity, vector_norm, cdist and knn may be Dask arrays"
                )
            if refusal := _refusal(kind):
                raise TypeError(f"{name} must be {refusal}")


def _is_lazy(value: Any) -> bool:
    """An xarray has the method whether or not it holds a Dask array."""
    return hasattr(value, "__dask_graph__") and value.__dask_graph__() is not None


def _refusal(kind: type) -> str | None:
    if issubclass(kind, np.ma.MaskedArray):
        return "a plain array, got a masked one: fill or drop its masked entries"
    if hasattr(kind, "todense"):
        return f"a dense array, got a sparse {kind.__name__}: convert it with todense()"
    return None


def _levels(value: Any) -> Iterator[tuple[set[type], Sequence[Any]]]:
    """The types and the items at each depth of nested lists."""
    items: Sequence[Any] = [value]
    for _ in range(_MOST_AXES + 1):
        kinds = set(map(type, items))
        yield kinds, items
        if not any(issubclass(kind, _NESTS) for kind in kinds):
            return
        items = list(chain.from_iterable(item for item in items if isinstance(item, _NESTS)))


def _converted(value: Any, name: str) -> Array:
    check_dense(value, name)
    if frames.is_labelled(value):
        return frames.as_array(value, name, adopt)
    if isinstance(value, _NESTS) and any(map(frames.is_labelled, {type(row): row for row in value}.values())):
        value = _labelled_rows(value, name)
    try:
        return np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} must be a rectangular array of numbers{_unevenness(value) or f': {error}'}") from None


def _labelled_rows(given: Sequence[Any], name: str) -> list[Array]:
    rows = [adopt(row, f"{name}[{place}]") for place, row in enumerate(given)]
    first = frames.labels_of(given[0], rows[0])
    for place, row in enumerate(rows):
        frames.check_labels(first, frames.labels_of(given[place], row), (f"{name}[0]", f"{name}[{place}]"))
    return rows


def _unevenness(value: Any) -> str | None:
    for _, items in _levels(value):
        lengths = [len(item) if isinstance(item, _NESTS) or np.ndim(item) else None for item in items]
        for place, length in enumerate(lengths):
            if length != lengths[0]:
                first, other = ("a single value" if one is None else f"length {one}" for one in (lengths[0], length))
                return f", got ragged rows: row 0 has {first}, and row {place} has {other}"
    return None


def _from_objects(objects: Array, name: str) -> Array:
    """Numbers of any class, or rows of them. A missing number becomes NaN."""
    items = objects.ravel().tolist()
    kinds = set(map(type, items))
    if any(issubclass(kind, (*_NESTS, np.ndarray)) for kind in kinds):
        rows = adopt(items, name)
        return rows.reshape((*objects.shape, *rows.shape[1:]))
    check_dense(items, name)
    missing = {type(None), type(getattr(sys.modules.get("pandas"), "NA", None))}
    strangers = {kind for kind in kinds - missing if issubclass(kind, np.timedelta64) or not issubclass(kind, _NUMBERS)}
    if objects.ndim == 0 and kinds & (strangers | missing):
        raise TypeError(f"{name} must be a dense array of numbers, got {type(items[0]).__name__}")
    if strangers:
        stranger = next(item for item in items if type(item) in strangers)
        what = "the text" if isinstance(stranger, (str, bytes)) else f"the {type(stranger).__name__}"
        raise TypeError(f"{name} must hold real numbers, got {what} {stranger!r:.60}")
    array = np.array([math.nan if type(item) in missing else item for item in items] if kinds & missing else items)
    widest = np.complex128 if any(issubclass(kind, (complex, np.complexfloating)) for kind in kinds) else np.float64
    try:
        return (array.astype(widest) if array.dtype.hasobject else array).reshape(objects.shape)
    except OverflowError:
        raise ValueError(f"{name} must hold numbers that fit float64, got one beyond 1.8e308") from None
