"""A caching best-fit allocator that cuts buffers out of large Vulkan allocations. It makes no Vulkan calls itself.

Freed memory is merged with its free neighbours before the next allocation, except that tiny spans are kept for
requests of just their size until memory runs short. So where a buffer goes depends on the buffers that are alive, and a
loop gets the same addresses in each iteration, whatever the mix of sizes.

The source of truth is each block's linked list of spans and their owners, which is only changed in uninterruptible
steps. The pools of free spans are an index of those lists, and are rebuilt if an exception, such as Ctrl-C, has
interrupted a change.
"""

from __future__ import annotations

import operator
import weakref
from bisect import bisect_left, insort
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from heapq import heappop, heappush
from typing import Any

ALIGNMENT = 256  # so an aligned 16-byte load that overlaps a buffer lies wholly inside it
_TINY = 64 << 10
_SMALL = 1 << 20  # smaller buffers come from a separate pool, so that they do not pin large blocks
_SMALL_BLOCK = 4 << 20
_LARGE_BLOCK = 32 << 20
_BLOCK_STEP = 2 << 20
# Called with the bytes that are wanted before free memory is used, and with -1 before it is counted. Each frees buffers
# that it no longer needs. It may instead return one of that size, if it has the only reference to it.
sweeps: list[Callable[[int], Buffer | None]] = []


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
    """A range of bytes in a block, linked to its neighbours."""

    block: Block
    pool: list[tuple[int, int, _Span]]  # the size and address of each free span, in order
    offset: int
    size: int
    used: int = 0  # the stream epoch of the last access
    before: _Span | None = None
    after: _Span | None = None
    owner: _Lease | None = None  # still set after the buffer is freed, until that is collected
    entry: tuple[int, int, _Span] | None = None  # its entry in the pool while it has no owner
    asked: int = 0  # the bytes that its last buffer was asked for, before rounding


class _Lease(weakref.ref):
    """A weak reference that reports a freed buffer without running Python code. `__del__` would swallow Ctrl-C."""

    __slots__ = ("span",)
    span: _Span


class _Token:
    """The target of the weak references that `Buffer.watch` returns."""

    __slots__ = ("__weakref__",)


class Buffer:
    """A piece of device memory, which returns to the allocator when its last reference is dropped.

    `used` and `written` are the stream epochs of the last access and the last write. `used` is stored on the span and
    outlives the buffer, so the next owner's first write is ordered after the previous owners' work.
    """

    __slots__ = ("__weakref__", "address", "block", "offset", "packed", "span", "token", "written")
    span: _Span
    block: Block
    offset: int
    address: int
    written: int
    token: _Token | None  # reset by any write
    packed: dict[object, Buffer] | None  # cached copies in other layouts; reset by any write

    @property
    def nbytes(self) -> int:
        return self.span.size

    @property
    def used(self) -> int:
        return self.span.used

    def watch(self, on_write: Callable[[Any], object] | None = None) -> weakref.ref[_Token]:
        """Returns a weak reference that dies, calling `on_write`, when the buffer is next written or is freed."""
        token = self.token = self.token or _Token()
        return weakref.ref(token, on_write)


class Allocator:
    """Hands out buffers from blocks, which it gets from `create` and gives back through `destroy`.

    It calls `make_room` with the size of a large block before creating it. Unlike `create`, that may call `release`.

    Not thread-safe: hold the context's lock. It is reentrant, since a finalizer or signal handler may call it at any
    time.
    """

    def __init__(
        self,
        create: Callable[[int], Block],
        destroy: Callable[[Block], None],
        make_room: Callable[[int], None] = lambda size: None,
    ) -> None:
        self._create, self._destroy, self._make_room = create, destroy, make_room
        self._firsts: list[_Span] = []  # the first span of each block
        self._small: list[tuple[int, int, _Span]] = []
        self._large: list[tuple[int, int, _Span]] = []
        self._tiny: defaultdict[int, list[tuple[int, _Span]]] = defaultdict(list)  # heaps, by `asked`
        self._freed: deque[_Lease] = deque()
        self._free: Callable[[Any], None] = self._freed.append
        self._busy, self._consistent = False, True
        self.allocated = self.peak = self.reserved = self.peak_reserved = 0

    def reuse(self, nbytes: int) -> Buffer | None:
        """Returns a buffer from free memory, or None if no span fits or the call is reentrant."""
        if self._busy:
            return None
        size = nbytes + ALIGNMENT - 1 & -ALIGNMENT or ALIGNMENT
        pool = self._small if size < _SMALL else self._large
        tiny = self._tiny.get(nbytes)
        for sweep in sweeps:
            buffer = sweep(nbytes)
            # A tiny buffer is taken only if it would be anyway, or a loop's addresses would keep changing.
            lowest = size > _TINY or not (self._freed or (tiny and buffer and tiny[0][0] < buffer.address))
            if buffer and lowest and buffer.span.pool is pool:
                buffer.written = 0
                buffer.packed = buffer.token = None
                return buffer
            del buffer
        try:  # `_guarded`, inlined on this hot path
            self._busy = True
            if not self._consistent:
                self._rebuild_pools()
            self._consistent = False
            if self._freed:
                self._collect()
            if tiny := self._tiny.get(nbytes):
                buffer = self._claim(heappop(tiny)[1], size, nbytes)
            else:
                if size < _SMALL and (not pool or pool[-1][0] < size):
                    self._merge_tiny(_SMALL)
                index = bisect_left(pool, (size,))
                buffer = self._claim(pool.pop(index)[2], size, nbytes) if index < len(pool) else None
            self._consistent = True
            return buffer
        finally:
            self._busy = False

    def allocate(self, nbytes: int, exact: bool = False) -> Buffer:
        """Returns a buffer from free memory, or from a new block. With `exact`, that is no larger than the buffer."""
        size = -(-nbytes // ALIGNMENT) * ALIGNMENT or ALIGNMENT
        usual = _SMALL_BLOCK if size < _SMALL else max(_LARGE_BLOCK, -(-size // _BLOCK_STEP) * _BLOCK_STEP)
        if self._busy:  # the pools may be half updated
            return self._grow(size, nbytes, size)
        if buffer := self.reuse(nbytes):
            return buffer
        block_size = size if exact else usual
        if size >= _SMALL:  # or else, over the budget, the two pools would release each other's blocks for ever
            self._make_room(block_size)
        return self._guarded(self._grow, size, nbytes, block_size)

    def collect(self) -> None:
        """Returns the memory of freed buffers to the pools."""
        if not self._busy:
            for sweep in sweeps:
                sweep(-1)
            self._guarded(self._collect)

    def release(self, wait: Callable[[int], None]) -> None:
        """Gives wholly free blocks back to the driver, oldest first, calling `wait` with each one's last epoch."""
        self.collect()
        if not self._busy:
            self._guarded(self._release, wait)

    def buffers(self) -> list[Buffer]:
        """Returns all live buffers."""
        return [buffer for span in self._spans() if span.owner and (buffer := span.owner())]

    def _guarded(self, change: Callable[..., Any], *arguments: Any) -> Any:
        """Runs a change to the pools with reentrant calls kept off them. Repairs an interrupted change first."""
        try:
            self._busy = True
            if not self._consistent:
                self._rebuild_pools()
            self._consistent = False
            result = change(*arguments)
            self._consistent = True
            return result
        finally:
            self._busy = False

    def _claim(self, span: _Span, size: int, asked: int) -> Buffer:
        """Returns a buffer on the first `size` bytes of a free span that is in no pool, and pools the rest."""
        span.entry, span.asked, address = None, asked, span.block.address + span.offset
        if span.size > size:
            rest = _Span(span.block, span.pool, span.offset + size, span.size - size, span.used, span, span.after)
            span.size, span.after = size, rest
            if rest.after:
                rest.after.before = rest
            rest.entry = rest.size, address + size, rest
            insort(rest.pool, rest.entry)
        buffer = Buffer()
        lease = _Lease(buffer, self._free)
        # No calls from here on. Python runs signal handlers only at calls and loops.
        self.allocated = allocated = self.allocated + size
        span.owner, lease.span = lease, span
        buffer.span, buffer.block, buffer.offset = span, span.block, span.offset
        buffer.address = address
        buffer.written = 0
        buffer.packed = buffer.token = None
        if allocated > self.peak:
            self.peak = allocated
        return buffer

    def _collect(self) -> None:
        """Merges the spans of freed buffers into the pools, or keeps them by size if they are tiny."""
        freed = self._freed
        while freed:
            lease = freed[0]
            del freed[0]
            try:
                span = lease.span
            except AttributeError:  # the buffer was freed before it was given a span
                continue
            self.allocated -= span.size
            span.owner = None
            if span.size <= _TINY:
                heappush(self._tiny[span.asked], (span.block.address + span.offset, span))
            else:
                self._merge(span)

    def _merge_tiny(self, least: int = 0) -> None:
        """Merges the tiny spans if they have at least `least` bytes in all. A loop then gets other addresses."""
        if sum([entries[0][1].size * len(entries) for entries in self._tiny.values() if entries]) >= least:
            for _, span in [entry for entries in self._tiny.values() for entry in entries]:
                self._merge(span)
            self._tiny.clear()

    def _merge(self, span: _Span) -> None:
        """Joins a free span with its free neighbours, and adds the result to its pool."""
        pool, before, after = span.pool, span.before, span.after
        size, used = span.size, span.used
        if after and after.entry:
            del pool[bisect_left(pool, after.entry)]
            after.entry = None
            size, used, after = size + after.size, after.used if after.used > used else used, after.after
        if before and before.entry:
            del pool[bisect_left(pool, before.entry)]
            span, size, used = before, size + before.size, before.used if before.used > used else used
        span.size, span.used, span.after = size, used, after
        if after:
            after.before = span
        span.entry = size, span.block.address + span.offset, span
        insort(pool, span.entry)

    def _grow(self, size: int, asked: int, block_size: int) -> Buffer:
        """Creates a block, and returns a buffer of `size` bytes at its start."""
        block = self._create(block_size)
        span = _Span(block, self._small if size < _SMALL else self._large, 0, block.size)
        self.reserved += block.size
        self.peak_reserved = max(self.peak_reserved, self.reserved)
        self._firsts.append(span)
        return self._claim(span, size, asked)

    def _release(self, wait: Callable[[int], None]) -> None:
        self._merge_tiny()
        for span in sorted(self._firsts, key=operator.attrgetter("used")):
            if span.entry and not span.after:
                wait(span.used)
                span.pool.remove(span.entry)
                self._firsts.remove(span)
                self._destroy(span.block)
                self.reserved -= span.size

    def _rebuild_pools(self) -> None:
        """Rebuilds the pools from the blocks' linked lists."""
        self._small.clear()
        self._large.clear()
        self._tiny.clear()
        self.reserved = sum(span.block.size for span in self._firsts)
        spans = list(self._spans())
        for span in spans:
            span.entry = None
            if span.after:
                span.after.before = span
        for span in spans:
            if not span.owner:
                self._merge(span)

    def _spans(self) -> Iterator[_Span]:
        span: _Span | None
        for span in list(self._firsts):
            while span:
                yield span
                span = span.after
