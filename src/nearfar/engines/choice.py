"""The engine that a user has asked for by name."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

NAMES = ("cpu", "gpu", "portable")


class _Choice(threading.local):
    """Per thread, like PyTorch's own modes. `torch.compile` guards on this, and cannot read a `ContextVar`."""

    def __init__(self) -> None:
        self.name: str | None = None
        self.is_alone = False  # whether kernels must keep to this thread


chosen = _Choice()


@contextmanager
def engine(name: str) -> Iterator[None]:
    """Sets this thread's choice. `nearfar.engine` also tells the frameworks."""
    if name not in NAMES:
        raise ValueError(f"engine must be one of {', '.join(NAMES)}; got {name!r}")
    previous, chosen.name = chosen.name, name
    try:
        yield
    finally:
        chosen.name = previous


@contextmanager
def as_task(name: str | None) -> Iterator[None]:
    """For one task of a scheduler, which gives every core a task of its own: that engine, and no other thread."""
    previous, (chosen.name, chosen.is_alone) = (chosen.name, chosen.is_alone), (name, True)
    try:
        yield
    finally:
        chosen.name, chosen.is_alone = previous
