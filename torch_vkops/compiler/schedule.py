"""Groups a plan's launches into levels, and packs its temporaries into arenas by their lifetimes.

The launches in a level are independent of each other, so barriers are needed only between levels. An arena is one
buffer, in which temporaries that are never alive at the same time can share bytes.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from torch_vkops.plan.planner import round_up
from torch_vkops.runtime.allocator import ALIGNMENT

Accesses = tuple[set[int], set[int]]  # the slots that a launch reads, and those that it writes
_HOIST = 3  # how many levels early a launch may run. More would only keep its result alive for longer


class Lifetime(NamedTuple):
    """A temporary's slot and size, and the first and last levels that use it."""

    slot: int
    nbytes: int
    first: int
    last: int


class Arena(NamedTuple):
    nbytes: int
    offsets: dict[int, int]  # the byte offset of each temporary, by its slot


def levels(accesses: Sequence[Accesses], written_once: Collection[int] = ()) -> list[list[int]]:
    """Returns the indices of the launches in each level. A launch goes as early as its data and `_HOIST` allow.

    A write to a slot in `written_once` waits for no earlier use of that slot.
    """
    found: list[list[int]] = []
    last_write: dict[int, int] = {}
    last_use: dict[int, int] = {}
    for index, (reads, writes) in enumerate(accesses):
        after = [last_write.get(slot, -1) for slot in reads]
        after += [last_use.get(slot, -1) for slot in writes if slot not in written_once]
        level = max(max(after, default=-1) + 1, len(found) - 1 - _HOIST)
        if level == len(found):
            found.append([])
        found[level].append(index)
        last_write |= {slot: max(level, last_write.get(slot, 0)) for slot in writes}
        last_use |= {slot: max(level, last_use.get(slot, 0)) for slot in reads | writes}
    return found


def lifetimes(accesses: Sequence[Accesses], order: Sequence[Sequence[int]], sizes: dict[int, int]) -> list[Lifetime]:
    """Returns the lifetimes of the used temporaries. `order` is from `levels`, and `sizes` has their bytes by slot."""
    used: dict[int, list[int]] = {}
    for level, indices in enumerate(order):
        for index in indices:
            for slot in set.union(*accesses[index]):
                used.setdefault(slot, []).append(level)
    return [
        Lifetime(slot, round_up(nbytes or 1, ALIGNMENT), used[slot][0], used[slot][-1])
        for slot, nbytes in sizes.items()
        if slot in used
    ]


class _ArenaBuilder:
    """An arena being filled. Used byte ranges are indexed by level, so placement stays fast in long models."""

    def __init__(self) -> None:
        self.nbytes = 0
        self.offsets: dict[int, int] = {}
        self._alive: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
        self._born: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)

    def lowest_free(self, lifetime: Lifetime) -> int:
        """Returns the lowest offset at which the temporary fits during all of its lifetime."""
        later = [taken for level in range(lifetime.first + 1, lifetime.last + 1) for taken in self._born[level]]
        offset = 0
        for start, end in sorted(self._alive[lifetime.first] + later):
            if start - offset >= lifetime.nbytes:
                break
            offset = max(offset, end)
        return offset

    def place(self, lifetime: Lifetime, offset: int) -> None:
        taken = offset, offset + lifetime.nbytes
        self.offsets[lifetime.slot], self.nbytes = offset, max(self.nbytes, taken[1])
        self._born[lifetime.first].append(taken)
        for level in range(lifetime.first, lifetime.last + 1):
            self._alive[level].append(taken)


def arenas(temporaries: Sequence[Lifetime], most_bytes: int) -> list[Arena]:
    """Places the temporaries, largest first, at the lowest free offsets. A new arena starts beyond `most_bytes`."""
    builders: list[_ArenaBuilder] = []
    for lifetime in sorted(temporaries, key=lambda lifetime: -lifetime.nbytes):
        for builder in builders:
            if (offset := builder.lowest_free(lifetime)) + lifetime.nbytes <= most_bytes:
                break
        else:
            builders.append(builder := _ArenaBuilder())
            offset = 0
        builder.place(lifetime, offset)
    return [Arena(builder.nbytes, builder.offsets) for builder in builders]
