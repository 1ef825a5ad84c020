"""A caching best-fit allocator that cuts buffers out of large Vulkan allocations. It makes no Vulkan calls itself.

The source of truth is each block's linked list of spans and their owners, which is only changed in uninterruptible
steps. The pools of free spans are an index of those lists, and are rebuilt if an exception, such as Ctrl-C, has
interrupted a change.
"""

from __future__ import annotations

import bisect
import itertools
import operator
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

ALIGNMENT = 256  # so an aligned 16-byte load that overlaps a buffer lies wholly inside it
_SMALL = 1 << 20  # smaller buffers come from a separate pool, so that they do not pin large blocks
_SMALL_BLOCK = 4 << 20
_LARGE_BLOCK = 32 << 20
_BLOCK_STEP = 2 << 20
_WORTH_MERGING = 16 << 20  # if a request and the freed spans total less, it gets a new block and they stay unmerged
_rank = operator.attrgetter("rank")
_Result = TypeVar("_Result")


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
    pool: list[tuple[int, int, _Span]]
    offset: int
    size: int
    rank: int  # the negated address, so that the lowest address sorts last
    used: int = 0  # the stream epoch of the last access
    before: _Span | None = None
    after: _Span | None = None
    owner: _Lease | None = None  # still set after the buffer is freed, until the span is merged into the pool
    entry: tuple[int, int, _Span] | None = None  # its entry in the pool while it has no owner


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

    Not thread-safe: hold the context's lock. It is reentrant, since a finalizer or signal handler may call it at any
    time.
    """

    def __init__(self, create: Callable[[int], Block], destroy: Callable[[Block], None]) -> None:
        self._create, self._destroy = create, destroy
        self._firsts: list[_Span] = []  # the first span of each block
        self._small: list[tuple[int, int, _Span]] = []
        self._large: list[tuple[int, int, _Span]] = []
        self._freed: deque[_Lease] = deque()
        self._free: Callable[[Any], None] = self._freed.append
        # Freed but unmerged spans, by size. Taking the lowest address gives every loop iteration the same addresses.
        self._recent: defaultdict[int, list[_Span]] = defaultdict(list)
        self._serial = itertools.count()
        self._busy, self._consistent = False, True
        self.allocated = self.peak = self.reserved = 0

    def reuse(self, nbytes: int) -> Buffer | None:
        """The fast path: returns a freed, not yet merged span of exactly this size as a buffer, or None."""
        if self._freed:
            self._sort_freed()
        spans = self._recent.get(nbytes + ALIGNMENT - 1 & -ALIGNMENT or ALIGNMENT)
        return self._claim(spans) if spans else None

    def allocate(self, nbytes: int, exact: bool = False) -> Buffer:
        """Returns a buffer from the best-fitting free span, or from a new block.

        With `exact`, a new block is no larger than the buffer. A reentrant call always gets a new block, because the
        pools may be half updated.
        """
        size = -(-nbytes // ALIGNMENT) * ALIGNMENT or ALIGNMENT
        buffer = self._claim([self._grow(size, size)]) if self._busy else self._guarded(self._best_fit, size, exact)
        assert buffer
        return buffer

    def collect(self) -> None:
        """Returns the memory of freed buffers to the pools, merging it with free neighbours."""
        if not self._busy:
            self._guarded(self._collect)

    def release(self, wait: Callable[[int], None]) -> None:
        """Gives wholly free blocks back to the driver, oldest first, calling `wait` with each one's last epoch."""
        if not self._busy:
            self._guarded(self._release, wait)

    def buffers(self) -> list[Buffer]:
        """Returns all live buffers."""
        return [buffer for span in self._spans() if span.owner and (buffer := span.owner())]

    def _claim(self, spans: list[_Span]) -> Buffer | None:
        """Pops the last of `spans` and returns a buffer on it, or None if a finalizer has emptied the list."""
        buffer = Buffer()
        lease = _Lease(buffer, self._free)
        if not spans:
            return None
        # No calls from here on. Python runs signal handlers only at calls and loops.
        span = spans[-1]
        del spans[-1]
        self.allocated += span.size
        span.owner, lease.span = lease, span
        buffer.span, buffer.block, buffer.offset = span, span.block, span.offset
        buffer.address = -span.rank
        buffer.written = 0
        buffer.packed = buffer.token = None
        if self.allocated > self.peak:
            self.peak = self.allocated
        return buffer

    def _sort_freed(self) -> None:
        """Moves the spans of newly freed buffers to `_recent`."""
        freed = self._freed
        while True:  # a signal handler may run between a loop's test and its body
            if not freed:
                return
            lease = freed[0]
            del freed[0]
            try:
                span = lease.span
            except AttributeError:  # the buffer was freed before it was given a span
                continue
            self.allocated -= span.size
            bisect.insort(self._recent[span.size], span, key=_rank)

    def _guarded(self, change: Callable[..., _Result], *arguments: Any) -> _Result:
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

    def _best_fit(self, size: int, exact: bool) -> Buffer | None:
        """Returns a buffer cut from the smallest free span that fits, or from a new block."""
        self._sort_freed()
        pool = self._small if size < _SMALL else self._large
        if not pool or pool[-1][0] < size:  # noqa: SIM102
            # Merging leaves nothing for `reuse`, and a loop would pay for that in every iteration.
            if exact or size + sum([own * len(self._recent[own]) for own in list(self._recent)]) >= _WORTH_MERGING:
                self._collect()
        index = bisect.bisect_left(pool, (size,))
        if index < len(pool):
            span = self._take_from_pool(pool[index][2])
        else:
            usual = _SMALL_BLOCK if size < _SMALL else max(_LARGE_BLOCK, -(-size // _BLOCK_STEP) * _BLOCK_STEP)
            span = self._grow(size, size if exact else usual)
        if span.size > size:
            place = span.offset + size, span.size - size, span.rank - size
            rest = _Span(span.block, pool, *place, span.used, span, span.after)
            span.size, span.after = size, rest
            if rest.after:
                rest.after.before = rest
            self._add_to_pool(rest)
        return self._claim([span])

    def _grow(self, size: int, block_size: int) -> _Span:
        """Creates a block for a buffer of `size` bytes, and returns one span that covers the block."""
        block = self._create(block_size)
        span = _Span(block, self._small if size < _SMALL else self._large, 0, block.size, -block.address)
        self.reserved += block.size
        self._firsts.append(span)
        return span

    def _collect(self) -> None:
        self._sort_freed()
        for size in list(self._recent):
            spans = self._recent[size]
            while True:
                if not spans:
                    break
                span = spans[-1]
                del spans[-1]
                span.owner = None
                self._merge(span)
            if not spans:
                del self._recent[size]

    def _release(self, wait: Callable[[int], None]) -> None:
        self._collect()
        for span in sorted(self._firsts, key=operator.attrgetter("used")):
            if span.entry and not span.after:
                wait(span.used)
                self._firsts.remove(self._take_from_pool(span))
                self._destroy(span.block)
                self.reserved -= span.size

    def _rebuild_pools(self) -> None:
        """Rebuilds the pools from the blocks' linked lists."""
        self._small.clear()
        self._large.clear()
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

    def _merge(self, span: _Span) -> None:
        """Joins a free span with its free neighbours, and adds the result to its pool."""
        if span.after and span.after.entry:
            self._join(span, self._take_from_pool(span.after))
        if span.before and span.before.entry:
            span = self._join(self._take_from_pool(span.before), span)
        self._add_to_pool(span)

    def _add_to_pool(self, span: _Span) -> None:
        span.entry = (span.size, next(self._serial), span)
        bisect.insort(span.pool, span.entry)

    @staticmethod
    def _take_from_pool(span: _Span) -> _Span:
        assert span.entry
        del span.pool[bisect.bisect_left(span.pool, span.entry)]
        span.entry = None
        return span

    @staticmethod
    def _join(first: _Span, second: _Span) -> _Span:
        first.used = max(first.used, second.used)
        first.size, first.after = first.size + second.size, second.after
        if first.after:
            first.after.before = first
        return first
