"""While a thread plans, its tensors have no memory, and its launches are collected instead of run."""

import threading
from typing import Any


class NeedsHost(Exception):
    """Raised while planning by work that cannot be a launch: a transfer, or a CPU fallback."""


class Placeholder:
    """Takes the place of a buffer."""

    __slots__ = ("nbytes",)

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes


class _State(threading.local):
    capture: Any = None  # the `capture.Capture` that is collecting


state = _State()


def refuse(reason: str) -> None:
    if state.capture is not None:
        raise NeedsHost(reason)
