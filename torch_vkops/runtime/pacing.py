"""Estimates how long commands take, and cuts them into submits that are short enough.

A submit of about two seconds loses the device on Windows and on AMD's integrated GPUs. A launch's time is its work,
which its plan counts in operations and bytes, times the cost of its shader. Costs start cautious, and are learned from
what the host sees of finished submits. Each shader has its own, since they differ tenfold on one device.
"""

import time
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from torch_vkops.runtime.commands import FULL_BARRIER, Command, Cost, Launcher, Load, Recording, total

SUBMIT_SECONDS = 0.1
QUEUE_SECONDS = 0.5
_MAX_IN_FLIGHT = 64
# Work a second that a slow device of each kind reaches.
_CAUTIOUS_RATES = {"discrete": 2e11, "software": 2e9}
_CAUTIOUS_RATE = 2e10
# How many times the cautious cost can be learned. A stall, such as a driver's late compiling, looks like slow work.
_SLOWEST = 64
_TELLING_SECONDS = 0.005  # less is mostly latency, and far from any bound


def seconds_of(loads: Sequence[Load]) -> float:
    seconds = 0.0
    for load in loads:
        for cost, work in load:
            seconds += cost.seconds * work
    return seconds


def cut(commands: Sequence[Command], least_groups: int) -> tuple[list[Command], list[Command]]:
    """The commands of one submit, and the rest. A launch is split only if it is too long for a submit of its own.

    A part of it has at least `least_groups` workgroups: fewer would take as long, with compute units idle.
    """
    flat = [part for c in commands for part in (c[0].commands if isinstance(c[0], Recording) else (c,))]
    taken = 0.0
    for index, (function, addresses) in enumerate(flat):
        if isinstance(function, Launcher):
            seconds = seconds_of([function.load])
            if taken and taken + seconds > SUBMIT_SECONDS:
                return [*flat[:index], FULL_BARRIER], flat[index:]
            if seconds > SUBMIT_SECONDS and (parts := function.split(SUBMIT_SECONDS / seconds, least_groups)):
                return [*flat[:index], (parts[0], addresses), FULL_BARRIER], [(parts[1], addresses), *flat[index + 1 :]]
            taken += seconds
    return flat, []


class _Submit(NamedTuple):
    number: int
    made: float  # on the host's clock
    seconds: float  # as estimated then
    loads: Sequence[Load]


class Pace:
    """Follows the submits of one queue. Thread-safe with no lock: a race at worst makes a cost too cautious."""

    def __init__(self, kind: str) -> None:
        self._cautious = cautious = 1 / _CAUTIOUS_RATES.get(kind, _CAUTIOUS_RATE)
        self.costs: defaultdict[str, Cost] = defaultdict(lambda: Cost(cautious))  # by shader
        # The last submit whose end we know well, the earliest and latest time of that, and the submits after it.
        self._known = 0, 0.0, 0.0
        self._submits: dict[int, _Submit] = {}

    def submitted(self, number: int, made: float, seconds: float, loads: Sequence[Load]) -> None:
        self._submits[number] = _Submit(number, made, seconds, loads)

    def in_the_way(self, finished: int) -> int:
        """The submit that must finish before the queue has room for another, or 0."""
        pending = [submit for submit in list(self._submits.values()) if submit.number > finished]
        full = len(pending) >= _MAX_IN_FLIGHT or sum([s.seconds for s in pending]) > QUEUE_SECONDS - SUBMIT_SECONDS
        return pending[0].number if full else 0

    def finished(self, number: int, unfinished_at: float) -> None:
        """The submits up to `number` have finished: after `unfinished_at`, if that is not 0, and before now.

        A thread may be held up anywhere, so each of these times is only ever used as a bound.
        """
        submits, (known, earliest, latest), now = list(self._submits.values()), self._known, time.perf_counter()
        if done := [submit for submit in submits if known < submit.number <= number]:
            least, most = unfinished_at - max(latest, done[0].made), now - max(earliest, done[0].made)
            if max(least, sum([submit.seconds for submit in done])) > _TELLING_SECONDS:
                self._learn([load for submit in done for load in submit.loads], least, most)
        idle = not submits or submits[-1].number <= number
        if unfinished_at or idle or len(done) > _MAX_IN_FLIGHT:
            self._known = number, unfinished_at or earliest, now
            for submit in submits:
                if submit.number <= number:
                    self._submits.pop(submit.number, None)

    def _learn(self, loads: Sequence[Load], least: float, most: float) -> None:
        """Together the shaders have taken at least `least` seconds, and none more than `most`."""
        estimate = seconds_of(loads)
        slower = max(least / estimate, 1) if estimate else 1
        for cost, work in total(loads):
            cost.seconds = min(cost.seconds * slower, most / work, self._cautious * _SLOWEST)
