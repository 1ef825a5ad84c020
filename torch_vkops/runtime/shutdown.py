"""Ending a process safely: one that has daemon threads, and a forked child."""

import ctypes
import sys
import threading
import time
from types import FrameType

users: set[int] = set()  # the threads that have run an operator, by identifier

_DRIVER_SECONDS, _USER_SECONDS = 60, 2
_IDLE_MODULES = ("threading", "queue", "selectors", "socket")


def _module(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "")


def _patience(thread: int, top: FrameType) -> float:
    frame: FrameType | None = top
    while frame:
        if _module(frame).startswith(__package__):
            return _DRIVER_SECONDS
        frame = frame.f_back
    return _USER_SECONDS if thread in users and _module(top) not in _IDLE_MODULES else 0


def wait_for_daemons() -> None:
    """Python kills them where they stand, and that aborts the process if they stand in C++.

    Each ends when it next asks for the device.
    """
    start = time.monotonic()
    while True:
        frames, daemons = sys._current_frames(), {thread.ident for thread in threading.enumerate() if thread.daemon}
        waited = time.monotonic() - start
        if all(waited >= _patience(thread, frame) for thread, frame in frames.items() if thread in daemons):
            return
        time.sleep(0.005)


def skip_native_exit_handlers() -> None:
    """For a forked child, in which NVIDIA's handlers would tear down the parent's device.

    Python still ends as usual. The C library runs its handlers last first, so ours end the process before the driver's.
    """
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit") and hasattr(libc, "__cxa_atexit"):
        libc.on_exit(libc._exit, None)  # which is given the exit status
        libc.__cxa_atexit(libc.fflush, None, None)
