"""Spares a repeated call its checks and planning, which on small input take longer than its kernel.

The first call with some shapes, types and options is watched. If it only ran one job on the
caller's own arrays and returned that job's result, later calls like it go straight to the job.
"""

import threading
from collections.abc import Callable, Hashable
from functools import wraps
from typing import Any, ParamSpec, Protocol, TypeAlias, TypeVar, cast

from nearfar.engines.choice import chosen
from nearfar.engines.job import Array, Job
from nearfar.frameworks.caching import REMEMBERED_CALLS, is_compiling

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Replay: TypeAlias = Callable[[Array, Array | None], Array]


class Replayer(Protocol):
    def form(self, x: Array, y: Array | None) -> Hashable:
        """All that a call may depend on in these arrays, their values aside; None if that cannot be told."""

    def replay(self, job: Job, x: Array, y: Array | None) -> Replay | None:
        """The quickest way to run the job on the engine now chosen, for arrays of this form."""

    def are_bare(self, x: Array, y: Array) -> bool:
        """Whether both are just C-contiguous numbers in main memory, which want no gradient."""

    def on_bare(self, run: Callable[..., tuple[Array, ...]], x: Array, y: Array, *rest: Any) -> tuple[Array, ...]:
        """The NumPy arrays that `run` makes of the addresses of x and y, and the rest, as this framework's."""


REPLAYERS: dict[type, Replayer] = {}  # by the exact type of an array


class _Watch(threading.local):
    def __init__(self) -> None:
        self.runs: list[tuple[Job, tuple[Array | None, ...], Array]] | None = None


_watch = _Watch()


def noted(job: Job, inputs: tuple[Array | None, ...], out: Array) -> Array:
    """A framework passes each job's result through this."""
    if _watch.runs is not None:
        _watch.runs.append((job, inputs, out))
    return out


def _is_constant(option: Any) -> bool:
    return (
        all(map(_is_constant, option)) if type(option) is tuple else type(option) in (type(None), bool, int, float, str)
    )


def _watched(call: Callable[[], Any], replayer: Replayer, x: Array, y: Array | None) -> tuple[Any, Replay | None]:
    outer, _watch.runs = _watch.runs, []
    try:
        result, runs = call(), _watch.runs
    finally:
        _watch.runs = outer
    if len(runs) != 1:
        return result, None
    job, (first, second, *others), out = runs[0]
    is_one_set = second is None and y is x
    if out is not result or first is not x or others or not (second is y or is_one_set):
        return result, None
    replay = replayer.replay(job, x, second)
    return result, (lambda x, _: replay(x, None)) if replay and is_one_set else replay


def replayed(operator: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """For an operator whose arrays come first, and which decides nothing by their values."""
    known: dict[Hashable, Any] = {}  # a `Replay`, or None for a call that has none
    general: Callable[..., Any] = operator

    @wraps(operator)
    def call(*arguments: Any, **keywords: Any) -> Any:
        if is_compiling() or not arguments or (replayer := REPLAYERS.get(type(x := arguments[0]))) is None:
            return general(*arguments, **keywords)
        has_y = len(arguments) > 1 and REPLAYERS.get(type(arguments[1])) is replayer
        y, options = (arguments[1], arguments[2:]) if has_y else (None, arguments[1:])
        if (form := replayer.form(x, y)) is None:
            return general(*arguments, **keywords)
        key: tuple[Any, ...] = form, x is y, chosen.name
        if options or keywords:
            options += tuple(keywords.values())
            key = key, options, *keywords, *map(type, options)
        try:
            replay = known.get(key, False)
        except TypeError:  # an option is a list or an array
            replay = None
        if replay is False and _is_constant(options):
            if len(known) >= REMEMBERED_CALLS:
                known.clear()
            result, known[key] = _watched(lambda: general(*arguments, **keywords), replayer, x, y)
            return result
        return replay(x, y) if replay else general(*arguments, **keywords)

    return cast(Callable[Arguments, Result], call)
