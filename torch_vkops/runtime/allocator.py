"""A caching best-fit allocator over large Vulkan allocations. It makes no Vulkan call itself."""

from __future__ import annotations

import bisect
import heapq
import itertools
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

ALIGNMENT = 256  # so an aligned 16-byte load that holds one byte of a buffer never leaves it
_SMALL = 1 << 20  # smaller buffers get blocks of their own, so that they do not pin large ones
_SMALL_BLOCK = 4 << 20
_LARGE_BLOCK = 32 << 20
_BLOCK_STEP = 2 << 20


@dataclass(eq=False)
class Block:
    """One VkDeviceMemory with a VkBuffer over all of it."""

    size: int
    address: int
    handle: Any = None
    memory: Any = None
    mapped: memoryview | None = None


@dataclass(eq=False, slots=True)
class _Span:
    """A run of bytes in a block, linked to its neighbours."""

    block: Block
    pool: list[tuple[int, int, _Span]]
    offset: int
    size: int
    used: int = 0
    before: _Span | None = None
    after: _Span | None = None
    entry: tuple[int, int, _Span] | None = None  # its entry in the pool while it is free


class Buffer:
    """Device memory that returns to the allocator with its last reference.

    `used` and `written` are the stream epochs of the last access and the last write. A new buffer inherits
    `used` from the previous owners of its memory, which orders its first write after their work.
    """

    __slots__ = ("__weakref__", "_freed", "_span", "address", "block", "offset", "packed", "used", "version", "written")

    def __init__(self, span: _Span, freed: deque[_Span]) -> None:
        self._span, self._freed, self.used = span, freed, span.used  # first: `__del__` needs them after Ctrl-C
        self.block, self.offset, self.address = span.block, span.offset, span.block.address + span.offset
        self.written = 0
        self.version = 0  # counts writes
        self.packed: dict[object, Buffer] | None = None  # rearranged copies; any write drops them

    @property
    def nbytes(self) -> int:
        return self._span.size

    def __del__(self) -> None:
        # The collector can run this anywhere, even inside the allocator, so it only leaves a note.
        self._span.used = self.used
        self._freed.append(self._span)


class Allocator:
    """Not thread-safe: the context's lock guards it."""

    def __init__(self, create: Callable[[int], Block], destroy: Callable[[Block], None]) -> None:
        self._create, self._destroy = create, destroy
        self._small: list[tuple[int, int, _Span]] = []
        self._large: list[tuple[int, int, _Span]] = []
        self._freed: deque[_Span] = deque()
        # Dead but not yet joined, by size. Taking the lowest address gives each turn of a loop the same addresses.
        self._recent: defaultdict[int, list[tuple[int, _Span]]] = defaultdict(list)
        self._serial = itertools.count()
        self.allocated = self.peak = self.reserved = 0

    def reuse(self, nbytes: int) -> Buffer | None:
        """The quick way: memory of just this size that has died since free spans were last joined."""
        if self._freed:
            self._sort_freed()
        size = nbytes + ALIGNMENT - 1 & -ALIGNMENT or ALIGNMENT
        spans = self._recent.get(size)
        if not spans:
            return None
        self.allocated += size
        if self.allocated > self.peak:
            self.peak = self.allocated
        return Buffer(heapq.heappop(spans)[1], self._freed)

    def allocate(self, nbytes: int, exact: bool = False) -> Buffer:
        """With `exact`, a new block is no larger than the buffer."""
        self._sort_freed()
        size = -(-nbytes // ALIGNMENT) * ALIGNMENT or ALIGNMENT
        pool = self._small if size < _SMALL else self._large
        if not pool or pool[-1][0] < size:  # joining ends the quick reuse of every size, so it waits until now
            self.collect()
        index = bisect.bisect_left(pool, (size,))
        if index < len(pool):
            span = pool.pop(index)[2]
            span.entry = None
        else:
            usual = _SMALL_BLOCK if size < _SMALL else max(_LARGE_BLOCK, -(-size // _BLOCK_STEP) * _BLOCK_STEP)
            block = self._create(size if exact else usual)
            self.reserved += block.size
            span = _Span(block, pool, 0, block.size)
        if span.size > size:
            rest = _Span(span.block, pool, span.offset + size, span.size - size, span.used, span, span.after)
            if rest.after:
                rest.after.before = rest
            span.size, span.after = size, rest
            self._offer(rest)
        self.allocated += size
        self.peak = max(self.peak, self.allocated)
        return Buffer(span, self._freed)

    def collect(self) -> None:
        """Takes back the memory of dead buffers, joining it to free neighbours."""
        self._sort_freed()
        dead = list(itertools.chain.from_iterable(self._recent.values()))
        self._recent.clear()
        for _, span in dead:
            if span.after and span.after.entry:
                self._join(span, self._withdraw(span.after))
            if span.before and span.before.entry:
                span = self._join(self._withdraw(span.before), span)
            self._offer(span)

    def release(self, wait: Callable[[int], None]) -> None:
        """Gives wholly free blocks back to the driver, each after `wait` for its last use."""
        self.collect()
        for _, _, span in self._small + self._large:
            if span.size == span.block.size:
                wait(span.used)
                self._destroy(self._withdraw(span).block)
                self.reserved -= span.size

    def _sort_freed(self) -> None:
        while self._freed:
            span = self._freed.popleft()
            self.allocated -= span.size
            heapq.heappush(self._recent[span.size], (span.block.address + span.offset, span))

    def _offer(self, span: _Span) -> None:
        span.entry = (span.size, next(self._serial), span)
        bisect.insort(span.pool, span.entry)

    @staticmethod
    def _withdraw(span: _Span) -> _Span:
        assert span.entry
        del span.pool[bisect.bisect_left(span.pool, span.entry)]
        span.entry = None
        return span

    @staticmethod
    def _join(first: _Span, second: _Span) -> _Span:
        first.size += second.size
        first.used = max(first.used, second.used)
        first.after = second.after
        if first.after:
            first.after.before = first
        return first
