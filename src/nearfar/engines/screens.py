"""A switch for tests, which show that turning the screens off changes no bit. It is not public."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class _Screens(threading.local):
    def __init__(self) -> None:
        self.are_on = True


screens = _Screens()


@contextmanager
def without_screens() -> Iterator[None]:
    """This thread's searches in this block rank every row by the direct formula."""
    previous, screens.are_on = screens.are_on, False
    try:
        yield
    finally:
        screens.are_on = previous
