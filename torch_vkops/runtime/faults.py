"""Brings what shaders report through include/fault.glsl to the thread that made the call.

Each call that can meet an index out of range, or divide integers by 0, gets a report of its own in host memory.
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

_REPORT = struct.Struct("<qiI")  # the index, the size of its dimension, and whether there is a report
# Reports are freed at a read, so that a loop's batches repeat, or else once a thread has this many.
_UNREAD_KEPT = 256
_Results = tuple[tuple[weakref.ref[Buffer], int], ...]  # what a call wrote, each with the epoch of that write


class _Fault(NamedTuple):
    index: int  # type: ignore[assignment]
    size: int  # negative for a division by 0
    results: _Results

    def spoils(self, buffer: Buffer | None) -> bool:
        return any(buffer and result() is buffer and buffer.written == epoch for result, epoch in self.results)

    def error(self, count: int) -> Exception:
        which = "an earlier call" if count == 1 else f"one of {count} earlier calls that failed"
        where = f"in {which} on the Vulkan device. Its result is not valid; other tensors are unharmed."
        if self.size < 0:
            return RuntimeError(f"ZeroDivisionError: integers were divided by 0 {where}")
        return OutOfRangeError(f"index {self.index} is out of range for a dimension of size {self.size}, {where}")


class _Calls:
    """Those of one thread."""

    def __init__(self) -> None:
        self.pending: dict[Buffer, _Results] = {}  # by report
        self.failed: list[_Fault] = []
        self.counted: list[_Fault] = []  # by an error about another call. Reading their results raises too


class _Thread(threading.local):
    def __init__(self, ended: list[_Calls]) -> None:
        self.calls, self._life = _Calls(), _Calls()
        weakref.finalize(self._life, ended.append, self.calls).atexit = False


class Faults:
    """Hold the context's lock for `blank` and `expect`."""

    def __init__(self, stream: CommandStream, allocate: Callable[[int], Buffer]) -> None:
        self._stream, self._allocate = stream, allocate
        self._ended: list[_Calls] = []
        self._thread = _Thread(self._ended)

    def blank(self) -> Buffer:
        """A report for one call, whose launches count it among the buffers that they write."""
        report = self._allocate(_REPORT.size)
        self._stream.wait(report.used)  # an interrupted call may have left it behind
        _REPORT.pack_into(mapped(report, 0, _REPORT.size), 0, 0, 0, 0)
        return report

    def expect(self, report: Buffer, results: Iterable[Buffer]) -> None:
        """Follows the call's launches."""
        calls = self._thread.calls
        calls.pending[report] = tuple([(weakref.ref(result), result.written) for result in results])
        if len(calls.pending) % _UNREAD_KEPT == 0:
            self._collect(calls)

    def check(self, read: Buffer | None = None) -> None:
        """Raises for this thread's calls that have finished and failed. `read` is what the host has just read."""
        if self._ended:
            self._warn_of_ended_threads()
        calls = self._thread.calls
        if calls.pending:
            self._collect(calls)
        if calls.failed:
            self._stream.synchronize()  # so as to count them all
            self._collect(calls)
            failed, calls.failed = calls.failed, []
            named = next((fault for fault in failed if fault.spoils(read)), failed[0])
            calls.counted = [f for f in calls.counted + failed if f is not named and any(r() for r, _ in f.results)]
            raise named.error(len(failed))
        for fault in calls.counted:
            if fault.spoils(read):
                calls.counted.remove(fault)
                raise fault.error(1)

    def settle(self) -> None:
        """As `check`, but waits first if this thread has calls that may yet fail."""
        if self._thread.calls.pending:
            self._stream.synchronize()
        self.check()

    def _collect(self, calls: _Calls) -> None:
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
