"""Orders a plan's launches into levels that need no barrier within them, and lays its temporaries out by lifetime."""

from collections.abc import Sequence
from typing import NamedTuple

from torch_vkops.kernels import catalogue
from torch_vkops.kernels.plan import Plan, round_up
from torch_vkops.runtime.adapters import Limits
from torch_vkops.runtime.allocator import ALIGNMENT

_HOIST = 3  # levels by which a launch may run early; further would keep its result alive for no gain


class Span(NamedTuple):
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
        reads, writes = catalogue.accesses(launch, limits)
        after = [last_write.get(slot, -1) for slot in reads] + [last_use.get(slot, -1) for slot in writes]
        level = max(max(after, default=-1) + 1, len(found) - 1 - _HOIST)
        if level == len(found):
            found.append([])
        found[level].append(index)
        last_write |= dict.fromkeys(writes, level)
        last_use |= {slot: max(level, last_use.get(slot, 0)) for slot in reads | writes}
    return found


def spans(plan: Plan, order: Sequence[Sequence[int]], operands: int, limits: Limits) -> list[Span]:
    """For the scratch temporaries of a plan that has this many `operands`."""
    used: dict[int, list[int]] = {}
    for level, indices in enumerate(order):
        for index in indices:
            for slot in set.union(*catalogue.accesses(plan.launches[index], limits)):
                used.setdefault(slot, []).append(level)
    return [
        Span(slot, round_up(temporary.nbytes or 1, ALIGNMENT), used[slot][0], used[slot][-1])
        for slot, temporary in enumerate(plan.temporaries, operands)
        if not temporary.packing
    ]


def arenas(temporaries: Sequence[Span], most_bytes: int) -> list[Arena]:
    """Largest first, each at the lowest offset that is free all its life. One arena, unless that is too large."""
    placed: list[list[tuple[int, Span]]] = []
    for span in sorted(temporaries, key=lambda span: -span.nbytes):
        for others in placed:
            offset = 0
            for start, other in sorted(
                item for item in others if item[1].first <= span.last and span.first <= item[1].last
            ):
                if start - offset >= span.nbytes:
                    break
                offset = max(offset, start + other.nbytes)
            if offset + span.nbytes <= most_bytes:
                others.append((offset, span))
                break
        else:
            placed.append([(0, span)])
    return [
        Arena(max(start + span.nbytes for start, span in members), {span.slot: start for start, span in members})
        for members in placed
    ]
