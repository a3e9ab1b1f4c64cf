"""A call's allocations and kernel launches, worked out once and replayed on the current stream.

Triton's own launcher inspects every argument on every call, which takes longer than a small
kernel runs. Here all but the addresses are fixed when the program is built.
"""

import copy
import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass, is_dataclass, replace
from functools import cache, cached_property
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

from nearfar.engines.gpu.formulas import Formula
from nearfar.engines.job import Shape

_TRITON_TYPES = {
    "bool": "u1",
    **{f"int{bits}": f"i{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"u{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"fp{bits}" for bits in (16, 32, 64)},
    "bfloat16": "bf16",
}
# The widest load, in bytes.
VECTOR_BYTES = 16
# Parts of the workspace start on whole cache lines.
_LINE_BYTES = 128
# Below this, an index and the tile that overhangs it fit 32 bits.
_LARGEST_NARROW = 2**30
_address = torch.Tensor.data_ptr


class Card(NamedTuple):
    """What the tile rules know of a device."""

    ordinal: int
    capability: int
    processors: int
    shared_bytes: int


@cache
def card(ordinal: int) -> Card:
    found: Any = torch.cuda.get_device_properties(ordinal)
    return Card(
        ordinal, 10 * found.major + found.minor, found.multi_processor_count, found.shared_memory_per_block_optin
    )


class Length(int):
    """An integer of which the compiler is told whether 4 or 8 divides it, so that it can use wide loads."""


class Stride(Length):
    """A length of which the compiler is also told whether it is 1."""


@dataclass(frozen=True)
class Buffer:
    """Memory that a kernel gets a pointer to: part of the program's tensor number `slot`."""

    slot: int
    type_name: str
    is_aligned: bool = True
    offset: int = 0

    def after(self, count: int) -> "Buffer":
        """What follows the first `count` elements, which must fill whole vectors."""
        return replace(self, offset=self.offset + count * item_bytes(self.type_name))


@dataclass(frozen=True)
class _Record:
    """A compile-time record whose fields are compile-time constants too, as Triton needs to pass them on."""

    record: Any

    def __getattr__(self, name: str) -> Any:
        value = getattr(self.record, name)
        return value if name == "cache_key" else tl.constexpr(_constant(value))


def _constant(value: Any) -> Any:
    return _Record(value) if is_dataclass(value) or isinstance(value, Formula) else value


def item_bytes(type_name: str) -> int:
    return int(getattr(torch, type_name).itemsize)


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return _mapped(value, map(_plain, value))
    return int(value) if isinstance(value, Length) else value


def _mapped(original: Any, items: Iterable[Any]) -> Any:
    return original._make(items) if hasattr(original, "_fields") else tuple(items)


def _described(value: Any, path: tuple[int, ...], constants: dict[Any, Any], multiples: dict[Any, int]) -> Any:
    """The Triton type of a run-time argument. What else is known of it goes into the two tables."""
    if isinstance(value, tuple):
        items = [_described(item, (*path, place), constants, multiples) for place, item in enumerate(value)]
        return _mapped(value, items)
    if value is None or (isinstance(value, Stride) and value == 1):
        constants[path] = value and 1
        return "constexpr"
    if isinstance(value, Buffer):
        if value.is_aligned:
            multiples[path] = VECTOR_BYTES
        return f"*{_TRITON_TYPES[value.type_name]}"
    if isinstance(value, float):
        return "fp64"
    if isinstance(value, Length) and value % 4 == 0:
        multiples[path] = math.gcd(value, 8)
    return "i32" if value < _LARGEST_NARROW else "i64"


@cache
def _compiled(kernel: Any, types: Any, constants: Any, multiples: Any, options: Any, card: Card) -> Any:
    """One binary for each card, as a loaded binary belongs to the card that loaded it."""
    attributes = {path: [["tt.divisibility", multiple]] for path, multiple in multiples}
    signature = dict(zip(kernel.arg_names, types, strict=True))
    source = triton.compiler.ASTSource(kernel, signature, dict(constants), attributes)
    return triton.compile(source, target=GPUTarget("cuda", card.capability, 32), options=dict(options))


@dataclass(frozen=True)
class Launch:
    """A kernel's arguments are its buffers, then its values, of which the last are compile-time constants."""

    kernel: Any
    count: int
    buffers: tuple[Buffer | None, ...]
    values: tuple[Any, ...]
    warps: int
    stages: int
    registers: int | None  # the most that a thread may use

    def without_hints(self) -> "Launch":
        buffers = tuple(buffer and replace(buffer, is_aligned=False) for buffer in self.buffers)
        return replace(self, buffers=buffers, values=_plain(self.values))

    def compile(self, card: Card) -> Any:
        constants: dict[Any, Any] = {}
        multiples: dict[Any, int] = {}
        types = []
        for param, value in zip(self.kernel.params, (*self.buffers, *self.values), strict=True):
            if param.is_constexpr:
                constants[(param.num,)] = _constant(value)
            types.append("constexpr" if param.is_constexpr else _described(value, (param.num,), constants, multiples))
        options = (("num_warps", self.warps), ("num_stages", self.stages), ("maxnreg", self.registers))
        return _compiled(self.kernel, tuple(types), tuple(constants.items()), tuple(multiples.items()), options, card)


class Program:
    """Its tensors are numbered: the workspace, then those that it is given, then those that it makes."""

    def __init__(self, card: Card, is_tiny: bool) -> None:
        self.card = card
        # A tiny call is over before wide loads could matter, so one binary serves all its sizes and layouts.
        self.is_tiny = is_tiny
        self.launches: list[Launch] = []
        self.workspace_bytes = 0
        self._slots = 1
        self._results: list[tuple[Shape, torch.dtype, Shape | None]] = []

    def given(self, type_name: str, is_aligned: bool) -> Buffer:
        self._slots += 1
        return Buffer(self._slots - 1, type_name, is_aligned)

    def result(self, shape: Shape, type_name: str, strides: Shape | None = None) -> Buffer:
        """Without `strides`, C-contiguous."""
        self._results.append((shape, getattr(torch, type_name), strides))
        return self.given(type_name, True)

    def scratch(self, count: int, type_name: str) -> Buffer:
        offset = self.workspace_bytes
        self.workspace_bytes += -(-max(count, 1) * item_bytes(type_name) // _LINE_BYTES) * _LINE_BYTES
        return Buffer(0, type_name, True, offset)

    @property
    def result_bytes(self) -> int:
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype, _ in self._results)

    def mark(self) -> tuple[int, int]:
        return len(self.launches), self.workspace_bytes

    def rewind(self, mark: tuple[int, int]) -> None:
        """Drops the launches and the scratch planned since the mark."""
        del self.launches[mark[0] :]
        self.workspace_bytes = mark[1]

    def split_off(self) -> "Program":
        """Moves the launches so far to a program of their own. All tensors and scratch must be planned by now."""
        part = copy.copy(self)
        self.launches = []
        return part

    def launch(
        self,
        kernel: Any,
        count: int,
        buffers: tuple[Buffer | None, ...],
        *values: Any,
        warps: int = 4,
        stages: int = 1,
        registers: int | None = None,
    ) -> None:
        if count:
            launch = Launch(kernel, count, buffers, values, warps, stages, registers)
            self.launches.append(launch.without_hints() if self.is_tiny else launch)

    def __call__(self, *given: torch.Tensor) -> list[torch.Tensor]:
        first, results = given[0], []
        for shape, dtype, strides in self._results:
            fresh = (
                first.new_empty_strided(shape, strides, dtype=dtype) if strides else first.new_empty(shape, dtype=dtype)
            )
            results.append(fresh)
        self.run((self.new_workspace(first), *given, *results))
        return results

    def new_workspace(self, like: torch.Tensor) -> torch.Tensor:
        return like.new_empty(self.workspace_bytes, dtype=torch.uint8) if self.workspace_bytes else like

    def run(self, tensors: tuple[torch.Tensor, ...]) -> None:
        ordinal = self.card.ordinal
        if torch.cuda.current_device() != ordinal:
            with torch.cuda.device(ordinal):
                return self.run(tensors)
        current_stream, offsets, steps = self._loaded
        stream = current_stream(ordinal)
        addresses = [*map(_address, tensors)]
        if offsets:
            addresses += [addresses[0] + offset for offset in offsets]
        for start, count, handles, pick, values in steps:
            start(count, 1, 1, stream, *handles, *pick(addresses), *values)

    @cached_property
    def _loaded(self) -> tuple[Any, list[int], list[tuple[Any, ...]]]:
        """A launch picks its addresses from those of the tensors, followed by those of the workspace's parts."""
        offsets = sorted({buffer.offset for launch in self.launches for buffer in launch.buffers if buffer} - {0})
        steps = []
        for launch in self.launches:
            binary = launch.compile(self.card)
            start = binary.run  # loads the binary, and so sets its `function`
            handles = (binary.function, binary.packed_metadata, None, None, None)
            # The launcher ignores what it is given for an absent buffer.
            places = [
                self._slots + offsets.index(buffer.offset) if buffer and buffer.offset else buffer.slot if buffer else 0
                for buffer in launch.buffers
            ]
            steps.append((start, launch.count, handles, operator.itemgetter(*places), launch.values))
        return triton.runtime.driver.active.get_current_stream, offsets, steps
