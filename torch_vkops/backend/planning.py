"""While a thread plans, its tensors have no memory, and its launches are collected instead of run.

A finalizer or a signal handler that interrupts it is no part of the plan, so its operators run as usual.
"""

import functools
import gc
import sys
import threading
from collections import OrderedDict
from types import FrameType
from typing import Any

from torch_vkops.runtime import leaving

_OWN_PACKAGES = ("torch", "torch_vkops")


class NeedsHost(Exception):
    """Raised while planning by work that cannot be a launch: a transfer, or a CPU fallback."""


class Placeholder:
    """Takes the place of a buffer."""

    __slots__ = ("nbytes",)

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes


class _State(threading.local):
    scope: "collecting | None" = None  # only a quick first test: `collector` has the answer

    def __init__(self) -> None:
        leaving.users.add(threading.get_ident())


state = _State()
# The garbage collector's latest phases, in any thread and in this one.
_phases: OrderedDict[str, Any] = OrderedDict(start=None, stop=None)
_own_phases = threading.local()


@functools.cache
def _watch_garbage() -> None:
    """With built-ins alone, since Ctrl-C is lost if it lands in a callback that is written in Python."""
    gc.callbacks.extend([_phases.__setitem__, _phases.move_to_end, functools.partial(setattr, _own_phases)])  # type: ignore[list-item]


def _garbage_collection() -> object:
    """What identifies the one that this thread is in, or None."""
    own = getattr(_own_phases, "start", None)
    return own if own is _phases["start"] and list(_phases)[-1] == "start" else None


class collecting:
    """A `with` block whose launches go to a `capture.Capture`. With None, they run as usual."""

    def __init__(self, capture: Any) -> None:
        _watch_garbage()
        self.capture, self.outer, self.collection = capture, state.scope, _garbage_collection()

    def __enter__(self) -> None:
        self.frame: FrameType | None = sys._getframe(1)
        state.scope = None if self.capture is None else self

    def __exit__(self, *exception: object) -> None:
        state.scope, self.frame = self.outer, None


def _is_handler(frame: FrameType) -> bool:
    """A signal handler is given the frame that it interrupts."""
    if frame.f_back is None or frame.f_globals.get("__name__", "").partition(".")[0] in _OWN_PACKAGES:
        return False
    values = list(frame.f_locals.values())
    return any(item is frame.f_back for value in values for item in (value if type(value) is tuple else [value]))


def collector() -> Any:
    """The `capture.Capture` that takes the caller's launches, or None."""
    scope = state.scope
    if scope is None or _garbage_collection() is not scope.collection:
        return None
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if frame is scope.frame:
            return scope.capture
        if _is_handler(frame):
            return None
        frame = frame.f_back
    state.scope = None  # Ctrl-C has skipped the block's exit
    return None


def refuse(reason: str) -> None:
    if state.scope is not None and collector() is not None:
        raise NeedsHost(reason)
