"""Decides for which sizes a dynamic graph keeps a replay.

Recording costs as much as tens of eager calls. So only a size that keeps coming back is recorded, and it displaces only
a recording that has long been unused.
"""

import collections
import itertools
from collections.abc import Hashable
from typing import Any

SIZES_KEPT = 8
RECORDED_AT = 4  # a size is recorded on this call, counted among the last `_WINDOW` calls that had no recording
_WINDOW = 32
_IDLE_LOOKUPS = 512


class Recordings:
    """The recordings of one segment, by key. Calls of `wants` and `add` must not overlap, but `get` may."""

    def __init__(self) -> None:
        self._kept: dict[Hashable, list[Any]] = {}  # each recording, and the number of the call that last used it
        self._calls = itertools.count()
        self._missed: collections.deque[int] = collections.deque(maxlen=_WINDOW)  # hashes of keys

    def get(self, key: Hashable, default: Any) -> Any:
        """Returns the recording for `key`, or `default`."""
        call, entry = next(self._calls), self._kept.get(key)
        if entry is None:
            return default
        entry[1] = call
        return entry[0]

    def wants(self, key: Hashable) -> bool:
        """Counts a call that had no recording, and returns whether to record it."""
        self._missed.append(found := hash(key))
        if self._missed.count(found) < RECORDED_AT:
            return False
        return len(self._kept) < SIZES_KEPT or self._kept[self._oldest()][1] + _IDLE_LOOKUPS < next(self._calls)

    def add(self, key: Hashable, recording: Any) -> None:
        if len(self._kept) >= SIZES_KEPT:
            del self._kept[self._oldest()]
        self._kept[key] = [recording, next(self._calls)]

    def _oldest(self) -> Hashable:
        return min(self._kept, key=lambda key: self._kept[key][1])
