"""Lets a process exit without crashing when it has daemon threads, or is a forked child."""

import ctypes
import sys
import threading
import time
from types import FrameType

users: set[int] = set()  # ids of the threads that have run an operator

_DRIVER_SECONDS, _USER_SECONDS = 60, 2
_IDLE_MODULES = ("threading", "queue", "selectors", "socket")


def _module(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "")


def _timeout(thread: int, top: FrameType) -> float:
    """Returns how many seconds to wait for a daemon thread whose innermost frame is `top`.

    The wait is long for a thread inside the runtime, short for a busy one that has run operators, and otherwise 0.
    """
    frame: FrameType | None = top
    while frame:
        if _module(frame).startswith(__package__):
            return _DRIVER_SECONDS
        frame = frame.f_back
    return _USER_SECONDS if thread in users and _module(top) not in _IDLE_MODULES else 0


def wait_for_daemons() -> None:
    """Waits, for a limited time, for the daemon threads that use the device to end.

    Python kills daemon threads at exit, which aborts the process if one is inside C++ code. During shutdown each one
    exits by itself when it next asks for the device.
    """
    start = time.monotonic()
    while True:
        frames, daemons = sys._current_frames(), {thread.ident for thread in threading.enumerate() if thread.daemon}
        waited = time.monotonic() - start
        if all(waited >= _timeout(thread, frame) for thread, frame in frames.items() if thread in daemons):
            return
        time.sleep(0.005)


def skip_native_exit_handlers() -> None:
    """Keeps a forked child from running the C exit handlers that are registered so far.

    NVIDIA's handlers would tear down the parent's device. Python still shuts down as usual. The C library runs the
    newest handlers first, so the two added here flush its streams and end the process before the driver's run.
    """
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit") and hasattr(libc, "__cxa_atexit"):
        libc.on_exit(libc._exit, None)  # on_exit passes the exit status to `_exit`
        libc.__cxa_atexit(libc.fflush, None, None)
