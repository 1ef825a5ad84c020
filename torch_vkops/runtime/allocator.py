"""A caching best-fit allocator over large Vulkan allocations. It makes no Vulkan call itself.

The truth is each block's chain of spans and their owners, which changes in single steps. The pools are an index of
it, and are made again if an exception, such as Ctrl-C, has cut a change short.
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

ALIGNMENT = 256  # so an aligned 16-byte load that holds one byte of a buffer never leaves it
_SMALL = 1 << 20  # smaller buffers get blocks of their own, so that they do not pin large ones
_SMALL_BLOCK = 4 << 20
_LARGE_BLOCK = 32 << 20
_BLOCK_STEP = 2 << 20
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
    """A run of bytes in a block, linked to its neighbours."""

    block: Block
    pool: list[tuple[int, int, _Span]]
    offset: int
    size: int
    rank: int  # its address, negated
    used: int = 0
    before: _Span | None = None
    after: _Span | None = None
    owner: _Lease | None = None  # until it is joined to its neighbours, which is some time after its buffer dies
    entry: tuple[int, int, _Span] | None = None  # its entry in the pool while it has no owner


class _Lease(weakref.ref):
    """Reports a buffer's death without running Python code. A `__del__` would swallow Ctrl-C."""

    __slots__ = ("span",)
    span: _Span


class _Token:
    __slots__ = ("__weakref__",)


class Buffer:
    """Device memory that returns to the allocator with its last reference.

    `used` and `written` are the stream epochs of the last access and the last write. `used` belongs to the memory,
    which orders a new buffer's first write after the work of the previous owners.
    """

    __slots__ = ("__weakref__", "address", "block", "offset", "packed", "span", "token", "written")
    span: _Span
    block: Block
    offset: int
    address: int
    written: int
    token: _Token | None  # any write drops it
    packed: dict[object, Buffer] | None  # rearranged copies; any write drops them

    @property
    def nbytes(self) -> int:
        return self.span.size

    @property
    def used(self) -> int:
        return self.span.used

    def watch(self, on_write: Callable[[Any], object] | None = None) -> weakref.ref[_Token]:
        """A weak reference that dies at the next write, or with the buffer."""
        token = self.token = self.token or _Token()
        return weakref.ref(token, on_write)


class Allocator:
    """Not thread-safe: the context's lock guards it. A finalizer or signal handler may enter it again at any time."""

    def __init__(self, create: Callable[[int], Block], destroy: Callable[[Block], None]) -> None:
        self._create, self._destroy = create, destroy
        self._firsts: list[_Span] = []  # of each block
        self._small: list[tuple[int, int, _Span]] = []
        self._large: list[tuple[int, int, _Span]] = []
        self._freed: deque[_Lease] = deque()
        self._free: Callable[[Any], None] = self._freed.append
        # Dead but not yet joined, by size. Taking the lowest address gives each turn of a loop the same addresses.
        self._recent: defaultdict[int, list[_Span]] = defaultdict(list)
        self._serial = itertools.count()
        self._busy, self._sound = False, True
        self.allocated = self.peak = self.reserved = 0

    def reuse(self, nbytes: int) -> Buffer | None:
        """The quick way: memory of just this size that has died since free spans were last joined."""
        if self._freed:
            self._sort_freed()
        spans = self._recent.get(nbytes + ALIGNMENT - 1 & -ALIGNMENT or ALIGNMENT)
        return self._lend(spans) if spans else None

    def allocate(self, nbytes: int, exact: bool = False) -> Buffer:
        """With `exact`, a new block is no larger than the buffer."""
        size = -(-nbytes // ALIGNMENT) * ALIGNMENT or ALIGNMENT
        buffer = self._lend([self._grow(size, size)]) if self._busy else self._alone(self._cut, size, exact)
        assert buffer
        return buffer

    def collect(self) -> None:
        """Takes back the memory of dead buffers, joining it to free neighbours."""
        if not self._busy:
            self._alone(self._collect)

    def release(self, wait: Callable[[int], None]) -> None:
        """Gives wholly free blocks back to the driver, oldest first, each after `wait` for its last use."""
        if not self._busy:
            self._alone(self._release, wait)

    def buffers(self) -> list[Buffer]:
        return [buffer for span in self._spans() if span.owner and (buffer := span.owner())]

    def _lend(self, spans: list[_Span]) -> Buffer | None:
        """Takes the last, unless a finalizer has got there first."""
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
        freed = self._freed
        while True:  # a signal handler may run between a loop's test and its body
            if not freed:
                return
            lease = freed[0]
            del freed[0]
            try:
                span = lease.span
            except AttributeError:  # its buffer died before it had memory
                continue
            self.allocated -= span.size
            bisect.insort(self._recent[span.size], span, key=_rank)

    def _alone(self, change: Callable[..., _Result], *arguments: Any) -> _Result:
        try:
            self._busy = True
            if not self._sound:
                self._index()
            self._sound = False
            result = change(*arguments)
            self._sound = True
            return result
        finally:
            self._busy = False

    def _cut(self, size: int, exact: bool) -> Buffer | None:
        self._sort_freed()
        pool = self._small if size < _SMALL else self._large
        if not pool or pool[-1][0] < size:  # joining ends the quick reuse of every size, so it waits until now
            self._collect()
        index = bisect.bisect_left(pool, (size,))
        if index < len(pool):
            span = self._withdraw(pool[index][2])
        else:
            usual = _SMALL_BLOCK if size < _SMALL else max(_LARGE_BLOCK, -(-size // _BLOCK_STEP) * _BLOCK_STEP)
            span = self._grow(size, size if exact else usual)
        if span.size > size:
            place = span.offset + size, span.size - size, span.rank - size
            rest = _Span(span.block, pool, *place, span.used, span, span.after)
            span.size, span.after = size, rest
            if rest.after:
                rest.after.before = rest
            self._offer(rest)
        return self._lend([span])

    def _grow(self, size: int, block_size: int) -> _Span:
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
                self._firsts.remove(self._withdraw(span))
                self._destroy(span.block)
                self.reserved -= span.size

    def _index(self) -> None:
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
        if span.after and span.after.entry:
            self._join(span, self._withdraw(span.after))
        if span.before and span.before.entry:
            span = self._join(self._withdraw(span.before), span)
        self._offer(span)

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
        first.used = max(first.used, second.used)
        first.size, first.after = first.size + second.size, second.after
        if first.after:
            first.after.before = first
        return first
