"""Copies bytes between the host and device buffers: directly on unified memory, otherwise through staging buffers."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

from torch_vkops.runtime.allocator import ALIGNMENT, Buffer

if TYPE_CHECKING:  # importing it needs a Vulkan loader
    from torch_vkops.runtime.stream import CommandStream

# Large transfers go in chunks, so that the host fills or drains one while the device copies another.
CHUNK = 8 << 20
_RING = 4
_EARLY_BYTES = 512 << 10  # copying this much takes the device longer than a submit of its own takes the host

# Fills or reads one chunk. It is called with the chunk's host memory and its byte offset in the whole transfer.
Visitor = Callable[[memoryview, int], None]


def mapped(buffer: Buffer, offset: int, nbytes: int) -> memoryview:
    """Returns a host view of part of a buffer, which must be in host-visible memory."""
    assert buffer.block.mapped is not None
    return buffer.block.mapped[buffer.offset + offset : buffer.offset + offset + nbytes]


class _Ring:
    """A ring of staging buffers, used by one transfer at a time."""

    def __init__(self, stream: CommandStream, allocate: Callable[[int], Buffer]) -> None:
        self._stream, self._allocate = stream, allocate
        self._buffers: deque[Buffer] = deque()
        self._filled = CHUNK

    def rewind(self) -> None:
        """Goes back to the start of the current buffer if it is idle. Call this only between transfers.

        That memory is likely to be in the CPU's cache, and reusing it keeps a loop's batches identical.
        """
        if self._buffers and self._stream.has_finished(self._buffers[-1].used):
            self._filled = 0

    def reserve(self, nbytes: int) -> tuple[Buffer, int]:
        """Returns a staging buffer and the offset of `nbytes` in it that no unfinished command uses."""
        if self._filled + nbytes > CHUNK:
            self._buffers.append(self._allocate(CHUNK) if len(self._buffers) < _RING else self._buffers.popleft())
            self._stream.wait(self._buffers[-1].used)
            self._filled = 0
        at = self._filled
        self._filled += -(-nbytes // ALIGNMENT) * ALIGNMENT
        return self._buffers[-1], at


class Staging:
    """Uploads and downloads buffers.

    Thread-safe. It holds the stream's lock only to add commands, and not while it waits or copies. `read` returns a
    host view of what the device has written to a staging buffer.
    """

    def __init__(
        self,
        stream: CommandStream,
        allocate: Callable[[int], Buffer],
        read: Callable[[Buffer, int, int], memoryview] = mapped,
    ) -> None:
        self._stream, self._allocate, self._read = stream, allocate, read
        self._idle: list[_Ring] = []  # a failed transfer does not put its ring back, so that ring is freed

    def upload(self, target: Buffer, offset: int, nbytes: int, fill: Visitor, early: bool = True) -> None:
        """Writes the bytes that `fill` supplies to `target`. The device may still be copying on return.

        With `early`, each large chunk is submitted at once. Without it, the copies stay in the open batch. So they do
        while that batch awaits pipelines, when even unified memory is staged if the batch uses it.
        """
        stream = self._stream
        if target.block.mapped is not None and not (stream.awaited and target.used > stream.submitted):
            stream.wait(target.used)
            try:
                fill(mapped(target, offset, nbytes), 0)
            finally:
                target.packed = target.token = None
            return
        ring = self._ring()
        for start in range(0, nbytes, CHUNK):
            size = min(CHUNK, nbytes - start)
            chunk, at = ring.reserve(size)
            fill(mapped(chunk, at, size), start)
            with stream.lock:
                stream.copy(chunk, at, target, offset + start, size)
                if early and size >= _EARLY_BYTES and not stream.awaited:
                    stream.start()
                else:
                    stream.recorded(size)
        self._idle.append(ring)

    def download(self, source: Buffer, offset: int, nbytes: int, drain: Visitor) -> None:
        """Reads bytes from `source`, and passes them to `drain` one chunk at a time."""
        stream = self._stream
        if source.block.mapped is not None:
            stream.wait(source.written)
            drain(mapped(source, offset, nbytes), 0)
            return
        ring = self._ring()
        pending: deque[tuple[int, Buffer, int, int, int]] = deque()
        for start in range(0, nbytes, CHUNK):
            size = min(CHUNK, nbytes - start)
            chunk, at = ring.reserve(size)
            with stream.lock:
                stream.copy(source, offset + start, chunk, at, size)
                stream.flush()
            pending.append((chunk.written, chunk, at, size, start))
            while len(pending) >= _RING or (pending and start + size == nbytes):
                epoch, chunk, at, length, position = pending.popleft()
                stream.wait(epoch)
                drain(self._read(chunk, at, length), position)
        self._idle.append(ring)

    def release(self) -> None:
        """Frees all idle rings but one. The others were only needed by concurrent transfers."""
        del self._idle[:-1]

    def _ring(self) -> _Ring:
        try:
            ring = self._idle.pop()
        except IndexError:
            return _Ring(self._stream, self._allocate)
        ring.rewind()
        return ring
