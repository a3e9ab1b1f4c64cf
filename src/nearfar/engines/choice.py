"""The engine that a user has asked for by name."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

NAMES = ("cpu", "gpu", "portable")

chosen: ContextVar[str | None] = ContextVar("nearfar_engine", default=None)


@contextmanager
def engine(name: str) -> Iterator[None]:
    """Run the calls in this block on one engine: "cpu", "gpu" or "portable".

    A call that the engine cannot serve raises `ValueError`. A backward pass runs on the engine of
    its forward pass, inside the block or after it.
    """
    if name not in NAMES:
        raise ValueError(f"engine must be one of {', '.join(NAMES)}; got {name!r}")
    token = chosen.set(name)
    try:
        yield
    finally:
        chosen.reset(token)
