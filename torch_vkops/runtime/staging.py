"""Moves bytes between the host and buffers: in place on unified memory, else through a ring of staging buffers."""

from collections import deque
from collections.abc import Callable

from torch_vkops.runtime.allocator import ALIGNMENT, Buffer
from torch_vkops.runtime.stream import Stream

# Large transfers go in chunks, so that the host fills or drains one while the device copies another.
CHUNK = 8 << 20
_RING = 4

# Called with host memory, and the position in the whole transfer at which that memory starts.
Visitor = Callable[[memoryview, int], None]


def _mapped(buffer: Buffer, offset: int, nbytes: int) -> memoryview:
    assert buffer.block.mapped is not None
    return buffer.block.mapped[buffer.offset + offset : buffer.offset + offset + nbytes]


class Staging:
    """Not thread-safe: the context's lock guards it."""

    def __init__(self, stream: Stream, allocate: Callable[[int], Buffer]) -> None:
        self._stream, self._allocate = stream, allocate
        self._ring: deque[Buffer] = deque()
        self._filled = CHUNK

    def upload(self, target: Buffer, offset: int, nbytes: int, fill: Visitor) -> None:
        """Returns once `fill` has supplied every byte; the device may still be copying."""
        if target.block.mapped is not None:
            self._stream.wait(target.used)
            target.version += 1
            target.packed = None
            fill(_mapped(target, offset, nbytes), 0)
            return
        self._rewind()
        for start in range(0, nbytes, CHUNK):
            size = min(CHUNK, nbytes - start)
            chunk, at = self._reserve(size)
            fill(_mapped(chunk, at, size), start)
            self._stream.copy(chunk, at, target, offset + start, size)
            if size >= CHUNK // 8:
                self._stream.flush()
        self._stream.recorded(nbytes)

    def download(self, source: Buffer, offset: int, nbytes: int, drain: Visitor) -> None:
        if source.block.mapped is not None:
            self._stream.wait(source.written)
            drain(_mapped(source, offset, nbytes), 0)
            return
        self._rewind()
        pending: deque[tuple[int, memoryview, int]] = deque()
        for start in range(0, nbytes, CHUNK):
            size = min(CHUNK, nbytes - start)
            chunk, at = self._reserve(size)
            self._stream.copy(source, offset + start, chunk, at, size)
            self._stream.flush()
            pending.append((chunk.written, _mapped(chunk, at, size), start))
            while len(pending) >= _RING or (pending and start + size == nbytes):
                epoch, memory, position = pending.popleft()
                self._stream.wait(epoch)
                drain(memory, position)

    def _rewind(self) -> None:
        """Between transfers. The start of an idle buffer is in the host's cache, and makes a loop's batches repeat."""
        if self._ring and self._stream.has_finished(self._ring[-1].used):
            self._filled = 0

    def _reserve(self, nbytes: int) -> tuple[Buffer, int]:
        """A staging buffer and an offset in it, at which no unfinished command reads or writes."""
        if self._filled + nbytes > CHUNK:
            if len(self._ring) < _RING:
                self._ring.append(self._allocate(CHUNK))
            else:
                self._stream.wait(self._ring[0].used)
                self._ring.rotate(-1)
            self._filled = 0
        at = self._filled
        self._filled += -(-nbytes // ALIGNMENT) * ALIGNMENT
        return self._ring[-1], at
