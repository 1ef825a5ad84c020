"""Decides for which sizes a dynamic graph keeps a replay.

Recording costs as much as a hundred unrecorded calls. So only a size that keeps coming back is recorded, and it
displaces only a recording that has long been unused. A replay chooses among the addresses of its state in the same way.
"""

import collections
import itertools
from collections.abc import Hashable
from typing import Any

SIZES_KEPT = 32
# A size is recorded once it has made this many of the last `_RECENT` calls that had no recording,
RECORDED_AT, _RECENT = 4, 32
# or this many of the last `_REMEMBERED`, as when a model takes turns among dozens of sizes.
_EVENTUALLY_AT, _REMEMBERED = 16, 1024
_IDLE_LOOKUPS = 2048  # a call without a recording makes up to three


class Recordings:
    """The recordings of one segment, by key. Calls of `wants` and `add` must not overlap, but `get` may."""

    def __init__(self) -> None:
        self._kept: dict[Hashable, list[Any]] = {}  # each recording, and the number of the call that last used it
        self._calls = itertools.count()
        self._missed: collections.deque[int] = collections.deque(maxlen=_REMEMBERED)  # hashes, latest first

    def get(self, key: Hashable, default: Any) -> Any:
        """Returns the recording for `key`, or `default`."""
        call, entry = next(self._calls), self._kept.get(key)
        if entry is None:
            return default
        entry[1] = call
        return entry[0]

    def wants(self, key: Hashable) -> bool:
        """Counts a call that had no recording, and returns whether to record it."""
        self._missed.appendleft(found := hash(key))
        recently = list(itertools.islice(self._missed, _RECENT)).count(found)
        if recently < RECORDED_AT and self._missed.count(found) < _EVENTUALLY_AT:
            return False
        return len(self._kept) < SIZES_KEPT or self._kept[self._oldest()][1] + _IDLE_LOOKUPS < next(self._calls)

    def add(self, key: Hashable, recording: Any) -> None:
        if len(self._kept) >= SIZES_KEPT:
            del self._kept[self._oldest()]
        self._kept[key] = [recording, next(self._calls)]

    def _oldest(self) -> Hashable:
        return min(self._kept, key=lambda key: self._kept[key][1])
