"""Keeps Python's garbage collector from taking a fifth of the time of a first compile."""

import contextlib
import gc
from collections.abc import Iterator

_THRESHOLD = 200_000  # new objects between collections. The default is 700 or 2000


@contextlib.contextmanager
def collecting_rarely() -> Iterator[None]:
    """Raises the collector's threshold, for work that makes many long-lived objects.

    Those would trigger several full collections, each of which visits all of torch's objects. If the threshold is
    already high, perhaps because another thread is compiling, or is 0 (off), it is left alone.
    """
    usual = gc.get_threshold()[0]
    if not 0 < usual < _THRESHOLD:
        yield
        return
    try:
        gc.set_threshold(_THRESHOLD)
        yield
    finally:
        gc.set_threshold(usual)
