"""Implements `torch.Event`: points in the stream that the host can query, wait for and time."""

import time
import weakref
from dataclasses import dataclass

from torch_vkops.runtime import api, timestamps
from torch_vkops.runtime.stream import CommandStream


@dataclass(eq=False)
class Point:
    """A recorded event. It has completed once the stream has finished `epoch`."""

    epoch: int = 0
    pool: api.Handle = None  # the query pool that holds its timestamp
    host_seconds: float | None = None  # the host's time instead, if the queue does not support timestamps

    @property
    def timed(self) -> bool:
        return self.pool is not None or self.host_seconds is not None


class Events:
    """Records points in the stream and measures the time between them. Thread-safe."""

    def __init__(self, device: api.Handle, stream: CommandStream, valid_bits: int, period_ns: float) -> None:
        self._device, self._stream = device, stream
        self._ticks, self._period_ms = 1 << valid_bits, period_ns / 1e6
        self._spare: list[api.Handle] = []  # query pools of freed points, for reuse

    def record(self, timed: bool) -> Point:
        """Returns a point after all work so far, and submits that work so that polling alone sees it complete."""
        stream, point = self._stream, Point()
        with stream.lock:
            if timed and self._ticks > 1:
                point.pool = self._spare.pop() if self._spare else timestamps.new_pool(self._device, 1)
                weakref.finalize(point, self._spare.append, point.pool).atexit = False
                timestamps.reset(stream, point.pool, 1)
                timestamps.write(stream, point.pool, 0)
            stream.flush()
            point.epoch = stream.submitted
        if timed and not point.timed:
            stream.wait(point.epoch)
            point.host_seconds = time.perf_counter()
        return point

    def milliseconds(self, start: Point, end: Point) -> float:
        """Returns the time between two completed, timed points. It is negative if `end` came first."""
        if start.host_seconds is not None and end.host_seconds is not None:
            return (end.host_seconds - start.host_seconds) * 1e3
        if end.epoch < start.epoch:
            return -self.milliseconds(end, start)
        first, last = (timestamps.read(self._device, point.pool, 1)[0] for point in (start, end))
        return (last - first) % self._ticks * self._period_ms
