"""Orders a plan's launches into levels that need no barrier within them, and lays its temporaries out by lifetime."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from torch_vkops.plan.planner import Plan, round_up
from torch_vkops.runtime.adapters import Limits
from torch_vkops.runtime.allocator import ALIGNMENT
from torch_vkops.shaders import catalog

_HOIST = 3  # levels by which a launch may run early; further would keep its result alive for no gain


class Lifetime(NamedTuple):
    """A temporary: its slot and size, and the first and last level that use it."""

    slot: int
    nbytes: int
    first: int
    last: int


class Arena(NamedTuple):
    nbytes: int
    offsets: dict[int, int]  # by slot


def levels(plan: Plan, limits: Limits) -> list[list[int]]:
    """The indices of the launches in each level."""
    found: list[list[int]] = []
    last_write: dict[int, int] = {}
    last_use: dict[int, int] = {}
    for index, launch in enumerate(plan.launches):
        reads, writes = catalog.accesses(launch, limits)
        after = [last_write.get(slot, -1) for slot in reads] + [last_use.get(slot, -1) for slot in writes]
        level = max(max(after, default=-1) + 1, len(found) - 1 - _HOIST)
        if level == len(found):
            found.append([])
        found[level].append(index)
        last_write |= dict.fromkeys(writes, level)
        last_use |= {slot: max(level, last_use.get(slot, 0)) for slot in reads | writes}
    return found


def spans(plan: Plan, order: Sequence[Sequence[int]], operands: int, limits: Limits) -> list[Lifetime]:
    """For the scratch temporaries of a plan that has this many `operands`."""
    used: dict[int, list[int]] = {}
    for level, indices in enumerate(order):
        for index in indices:
            for slot in set.union(*catalog.accesses(plan.launches[index], limits)):
                used.setdefault(slot, []).append(level)
    return [
        Lifetime(slot, round_up(temporary.nbytes or 1, ALIGNMENT), used[slot][0], used[slot][-1])
        for slot, temporary in enumerate(plan.temporaries, operands)
        if not temporary.packing
    ]


class _ArenaBuilder:
    """An arena being filled. Taken bytes are listed by level, so that placing a span costs no more in a long model."""

    def __init__(self) -> None:
        self.nbytes = 0
        self.offsets: dict[int, int] = {}
        self._alive: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
        self._born: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)

    def lowest_free(self, span: Lifetime) -> int:
        later = [taken for level in range(span.first + 1, span.last + 1) for taken in self._born[level]]
        offset = 0
        for start, end in sorted(self._alive[span.first] + later):
            if start - offset >= span.nbytes:
                break
            offset = max(offset, end)
        return offset

    def place(self, span: Lifetime, offset: int) -> None:
        taken = offset, offset + span.nbytes
        self.offsets[span.slot], self.nbytes = offset, max(self.nbytes, taken[1])
        self._born[span.first].append(taken)
        for level in range(span.first, span.last + 1):
            self._alive[level].append(taken)


def arenas(temporaries: Sequence[Lifetime], most_bytes: int) -> list[Arena]:
    """Largest first, each at the lowest offset that is free all its life. One arena, unless that is too large."""
    layouts: list[_ArenaBuilder] = []
    for span in sorted(temporaries, key=lambda span: -span.nbytes):
        for layout in layouts:
            if (offset := layout.lowest_free(span)) + span.nbytes <= most_bytes:
                break
        else:
            layouts.append(layout := _ArenaBuilder())
            offset = 0
        layout.place(span, offset)
    return [Arena(layout.nbytes, layout.offsets) for layout in layouts]
