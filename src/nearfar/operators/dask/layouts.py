"""Cuts an operator's arrays into matching blocks of a bounded size, and maps a task over them.

Axes are named by labels, as in `dask.array.blockwise`. An axis of length 1 broadcasts.
"""

import itertools
import math
import uuid
from collections.abc import Callable, Collection, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import dask
import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.core import flatten
from dask.utils import parse_bytes

from nearfar.engines.job import Array
from nearfar.frameworks import numpy
from nearfar.frameworks.dispatch import framework_of

Labels: TypeAlias = tuple[Hashable, ...]
Chunks: TypeAlias = dict[Hashable, tuple[int, ...]]

# The temporaries of a metric that prepares its rows take up to about twice this for each coordinate.
_PREPARING_BYTES = 64


class Labelled(NamedTuple):
    array: Array  # Dask's or NumPy's
    labels: Labels


def adopted(value: Any, name: str) -> Array:
    """A Dask array whose blocks the engines can read, or a NumPy array."""
    if isinstance(value, da.Array):
        if any(math.isnan(size) for size in value.shape):
            raise ValueError(f"{name} must have known chunk sizes, got shape {value.shape}: call compute_chunk_sizes()")
        if not isinstance(value._meta, np.ndarray):
            raise TypeError(f"{name} must be a Dask array of NumPy blocks, got blocks of {type(value._meta).__name__}")
        numpy.adopt(value._meta, name)
        return value
    if framework_of(value) is not numpy:
        raise TypeError(f"{name} must be a Dask or NumPy array beside a Dask array, got {type(value).__name__}")
    if isinstance(value, str):
        raise TypeError(f"{name} must be an array, got {value!r}; to name a metric, pass metric={value!r}")
    # A file stays where it is. Anything else is copied, as Dask does, so that a later write changes no result.
    return np.asarray(value) if isinstance(value, np.memmap) else numpy.adopt(value, name).copy()


def _ends(chunks: Sequence[int]) -> list[int]:
    return list(itertools.accumulate(chunks, initial=0))


def _common_chunks(sides: Sequence[Labelled], whole: Collection[Hashable]) -> Chunks:
    """Each axis is cut wherever one of the arrays is."""
    sizes: dict[Hashable, int] = {}
    cuts: dict[Hashable, set[int]] = {}
    for array, labels in sides:
        for axis, (label, size) in enumerate(zip(labels, array.shape, strict=True)):
            sizes[label] = size if sizes.get(label, 1) == 1 else sizes[label]
            if isinstance(array, da.Array) and size > 1 and label not in whole:
                cuts.setdefault(label, set()).update(_ends(array.chunks[axis]))
    ends = {label: sorted({0, size, *cuts.get(label, ())}) for label, size in sizes.items()}
    return {label: tuple(b - a for a, b in itertools.pairwise(each)) or (0,) for label, each in ends.items()}


def _split(chunks: Sequence[int], longest: int) -> tuple[int, ...]:
    counts = [max(-(-size // max(longest, 1)), 1) for size in chunks]
    return tuple((size + part) // count for size, count in zip(chunks, counts, strict=True) for part in range(count))


def bounded_chunks(
    sides: Sequence[Labelled], whole: Collection[Hashable], result: Labels, entry_bytes: int, are_prepared: bool = False
) -> Chunks:
    """Chunks that leave the `whole` axes uncut, and make no block larger than Dask's setting or than it was."""
    chunks, limit = _common_chunks(sides, whole), parse_bytes(dask.config.get("array.chunk-size"))
    longest = {label: max(sizes) for label, sizes in chunks.items()}
    limits = [(result, limit // entry_bytes)]
    for array, labels in sides:
        given = math.prod(array.chunksize) if isinstance(array, da.Array) else 0
        own = tuple(label for label, size in zip(labels, array.shape, strict=True) if size != 1)
        limits.append((own, limit // _PREPARING_BYTES if are_prepared else max(limit // array.dtype.itemsize, given)))
    for labels, most in limits:
        free = [label for label in labels if label not in whole]
        while math.prod(longest[label] for label in labels) > most and any(longest[label] > 1 for label in free):
            label = max(free, key=longest.__getitem__)
            longest[label] = -(-longest[label] // 2)
    return {label: _split(sizes, longest[label]) for label, sizes in chunks.items()}


def _token(array: Array, chunks: Any) -> Any:
    """Hashing a file would read it whole, so it gets a name of its own each time."""
    owner = array
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    return uuid.uuid4().hex if isinstance(owner, np.memmap) else tokenize(array, chunks)


def _in_blocks(side: Labelled, chunks: Chunks) -> Any:
    array = side.array
    own = tuple((1,) if size == 1 else chunks[label] for label, size in zip(side.labels, array.shape, strict=True))
    if isinstance(array, da.Array):
        return array.rechunk(own)
    # `from_array` would copy a memory-mapped file into memory.
    name = f"array-{_token(array, own)}"
    slices = [itertools.starmap(slice, itertools.pairwise(_ends(sizes))) for sizes in own]
    places = itertools.product([name], *(range(len(sizes)) for sizes in own))
    blocks = {key: array[(*part, ...)] for key, part in zip(places, itertools.product(*slices), strict=True)}
    return da.Array(blocks, name, own, meta=np.empty(0, array.dtype))


def _on_blocks(task: Callable[..., Array], *arguments: Any) -> Array:
    """An axis that the result lacks has one block, which comes in a list. Dask's `concatenate` would copy it."""
    return task(*(next(flatten([argument])) for argument in arguments))


def mapped(
    name: str,
    task: Callable[..., Array],
    sides: Sequence[Labelled],
    chunks: Chunks,
    result: Chunks,
    dtype: Any,
    starts: Labels = (),
) -> Any:
    """`task(*starts, *blocks)` for each block of a result with those labels and chunks.

    It first gets, for each label in `starts`, an array that holds the index at which its blocks start on that axis.
    """
    arguments: list[tuple[Array, Labels]]
    arguments = [(da.from_array(np.array(_ends(chunks[label])[:-1]), chunks=1), (label,)) for label in starts]
    arguments += [(_in_blocks(side, chunks), side.labels) for side in sides]
    # Dask sorts labels, so they must be of one type.
    return da.blockwise(
        partial(_on_blocks, task),
        tuple(map(str, result)),
        *itertools.chain(*((array, tuple(map(str, labels))) for array, labels in arguments)),
        token=name,
        adjust_chunks={str(label): sizes for label, sizes in result.items()},
        align_arrays=False,
        meta=np.empty((0,) * len(result), dtype),
    )
