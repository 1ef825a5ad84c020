"""Raises errors that shaders detect in the thread that made the failing call.

Each call that can hit an index out of range, or divide integers by 0, gets its own report: a small buffer in host
memory, which the shader writes through csrc_shaders/include/fault.glsl.
"""

import struct
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import NamedTuple

from torch_vkops.errors import OutOfRangeError, warn
from torch_vkops.runtime.allocator import Buffer
from torch_vkops.runtime.staging import mapped
from torch_vkops.runtime.stream import CommandStream

_REPORT = struct.Struct("<qiI")  # the index, the size of its dimension, and whether a fault occurred
# Reports are collected and freed at each read-back, which keeps their addresses, and so a loop's batches, the same in
# every iteration. A thread that reads nothing back collects them whenever it has this many more.
_UNREAD_KEPT = 256
_OTHER_FAULTS = {
    -1: "ZeroDivisionError: integers were divided by 0",
    -2: "a probability or a standard deviation was out of range",
    -3: "invalid multinomial distribution: a probability was negative, inf or NaN, or all of a row's were 0,",
}
_Results = tuple[tuple[weakref.ref[Buffer], int], ...]  # the buffers that a call wrote, each with the write's epoch


class _Fault(NamedTuple):
    """The contents of a failed call's report, and the buffers that the call wrote."""

    index: int  # type: ignore[assignment]
    size: int  # or a key of `_OTHER_FAULTS`
    results: _Results

    def affects(self, buffer: Buffer | None) -> bool:
        """Whether `buffer` still holds a result of the failed call."""
        return any(buffer and result() is buffer and buffer.written == epoch for result, epoch in self.results)

    def error(self, count: int) -> Exception:
        """Builds the exception for this fault, which is one of `count` that were found together."""
        which = "an earlier call" if count == 1 else f"one of {count} earlier calls that failed"
        where = f"in {which} on the Vulkan device. Its result is not valid; other tensors are unharmed."
        if self.size < 0:
            return RuntimeError(f"{_OTHER_FAULTS[self.size]} {where}")
        return OutOfRangeError(f"index {self.index} is out of range for a dimension of size {self.size}, {where}")


class _FallibleCalls:
    """One thread's calls that may still fail, or have failed."""

    def __init__(self) -> None:
        self.pending: dict[Buffer, _Results] = {}  # not yet checked, keyed by their report
        self.failed: list[_Fault] = []  # not yet raised
        self.counted: list[_Fault] = []  # only counted in another call's error; reading their results raises again


class _PerThread(threading.local):
    """Holds each thread's `_FallibleCalls`, and appends them to `ended` when the thread exits."""

    def __init__(self, ended: list[_FallibleCalls]) -> None:
        self.calls, self._life = _FallibleCalls(), _FallibleCalls()
        weakref.finalize(self._life, ended.append, self.calls).atexit = False


class Faults:
    """Hands out reports and raises the faults found in them. Hold the context's lock for `blank` and `expect`."""

    def __init__(self, stream: CommandStream, allocate: Callable[[int], Buffer]) -> None:
        self._stream, self._allocate = stream, allocate
        self._ended: list[_FallibleCalls] = []
        self._thread = _PerThread(self._ended)

    def blank(self) -> Buffer:
        """Returns a zeroed report for one call. The call's launches must list it among the buffers they write."""
        report = self._allocate(_REPORT.size)
        self._stream.wait(report.used)  # an interrupted call may have freed this memory with launches still queued
        _REPORT.pack_into(mapped(report, 0, _REPORT.size), 0, 0, 0, 0)
        return report

    def expect(self, report: Buffer, results: Iterable[Buffer]) -> None:
        """Registers a call's report to be checked later. Call this after queuing the call's launches."""
        calls = self._thread.calls
        calls.pending[report] = tuple([(weakref.ref(result), result.written) for result in results])
        if len(calls.pending) % _UNREAD_KEPT == 0:
            self._collect(calls)

    def check(self, read: Buffer | None = None) -> None:
        """Raises if any finished call of this thread has failed.

        `read` is the buffer that the host has just read, if any. A fault that affected it is the one reported.
        """
        if self._ended:
            self._warn_of_ended_threads()
        calls = self._thread.calls
        if calls.pending:
            self._collect(calls)
        if calls.failed:
            self._stream.synchronize()  # so that the error counts every failed call
            self._collect(calls)
            failed, calls.failed = calls.failed, []
            named = next((fault for fault in failed if fault.affects(read)), failed[0])
            calls.counted = [f for f in calls.counted + failed if f is not named and any(r() for r, _ in f.results)]
            raise named.error(len(failed))
        for fault in calls.counted:
            if fault.affects(read):
                calls.counted.remove(fault)
                raise fault.error(1)

    def settle(self) -> None:
        """Like `check`, but first waits for the device if this thread has calls that may still fail."""
        if self._thread.calls.pending:
            self._stream.synchronize()
        self.check()

    def _collect(self, calls: _FallibleCalls) -> None:
        """Reads and frees the reports of finished calls, and adds their faults to `calls.failed`."""
        for report in list(calls.pending):
            if self._stream.has_finished(report.written) and (results := calls.pending.pop(report, None)) is not None:
                index, size, reported = _REPORT.unpack(mapped(report, 0, _REPORT.size))
                if reported:
                    calls.failed.append(_Fault(index, size, results))

    def _warn_of_ended_threads(self) -> None:
        with self._stream.lock:
            for calls in list(self._ended):
                self._collect(calls)
                if not calls.pending and calls in self._ended:
                    self._ended.remove(calls)
                    if calls.failed:
                        warn(f"A thread ended before it could raise this: {calls.failed[0].error(len(calls.failed))}")
