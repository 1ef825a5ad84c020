"""Tracks whether this thread is capturing.

During a capture, new tensors are placeholder tensors, which have a layout but no memory, and launches are collected
instead of run. See execution/capture.py.
"""

import ctypes
import gc
import os
import signal
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from torch_vkops.runtime import shutdown
from torch_vkops.torch_device import internals

_Result = TypeVar("_Result")
_SIGNALS = sorted(map(int, signal.valid_signals() & set(signal.Signals)))  # on Windows, `Signals` has console events
_sigaction: Any = ctypes.CDLL(None).sigaction if os.name == "posix" else lambda *_: 0
_lock = threading.RLock()  # gc.disable() affects all threads, so only one may capture at a time


class NeedsHost(Exception):
    """Raised during a capture by work that cannot be a launch, such as a transfer or a CPU fallback."""


class PlaceholderBuffer:
    """The buffer of a placeholder tensor: a size, with no device memory."""

    __slots__ = ("nbytes",)

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes


class _ThreadState(threading.local):
    capture: Any = None  # the `execution.capture.Capture` that collects this thread's launches, if any

    def __init__(self) -> None:
        shutdown.users.add(threading.get_ident())


state = _ThreadState()


def with_capture(capture: Any, function: Callable[..., _Result], *args: Any) -> _Result:
    """Calls `function` with its launches going to `capture`, or to the device if `capture` is None."""
    outer = state.capture
    try:
        state.capture = capture
        return function(*args)
    finally:
        state.capture = outer


def _set_handler(number: int, handler: Any) -> None:
    """Replaces a signal's Python handler. Unlike `signal.signal`, it keeps native handlers and flags (SA_RESTART)."""
    _sigaction(number, None, action := ctypes.create_string_buffer(256))
    signal.signal(number, handler)
    _sigaction(number, action, None)


def capturing(capture: Any, function: Callable[..., _Result], *args: Any) -> _Result:
    """Like `with_capture`, but keeps finalizers and signal handlers out of the capture.

    Any operators that they call must really run. So garbage collection is disabled for the duration, and signal
    handlers are wrapped to run with no capture.
    """
    on_main_thread = threading.current_thread() is threading.main_thread()
    found = {number: signal.getsignal(number) for number in _SIGNALS if on_main_thread}
    handlers: dict[int, Any] = {n: h for n, h in found.items() if callable(h) and h is not signal.default_int_handler}
    outside = {number: lambda *given, own=own: with_capture(None, own, *given) for number, own in handlers.items()}
    with _lock:
        restore_collector = gc.enable if gc.isenabled() else gc.disable
        try:
            gc.disable()
            for number, handler in outside.items():
                _set_handler(number, handler)
            with internals.without_autocast():  # a captured plan serves calls with and without it
                return with_capture(capture, function, *args)
        finally:
            restore_collector()
            for number, handler in handlers.items():
                if signal.getsignal(number) is outside[number]:
                    _set_handler(number, handler)


def needs_host(reason: str) -> None:
    """Raises `NeedsHost` during a capture."""
    if state.capture is not None:
        raise NeedsHost(reason)
