"""Estimates how long commands take, and cuts them into submits that are short enough.

Windows, and AMD's integrated GPUs, reset the device when a submit runs for about two seconds. A launch's estimated time
is its work, which the plan counts from operations and bytes, times its shader's cost per unit of work. Costs start
pessimistic, and are learned from when the host sees submits finish. Each shader has its own cost, since they differ
tenfold on one device.
"""

import time
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from torch_vkops.runtime.commands import FULL_BARRIER, Command, Cost, Launcher, Load, Recording, total

SUBMIT_SECONDS = 0.1  # the target limit for one submit
QUEUE_SECONDS = 0.5  # the target limit for all unfinished submits together
_MAX_IN_FLIGHT = 64
# Units of work per second on a slow device of each kind. These give the initial costs.
_CAUTIOUS_RATES = {"discrete": 2e11, "software": 2e9}
_CAUTIOUS_RATE = 2e10
# Caps a learned cost, as a multiple of the initial one. A stall, such as a driver compiling late, looks like slow work.
_MAX_COST_FACTOR = 64
_MIN_SAMPLE_SECONDS = 0.005  # shorter times are mostly latency, and far below the limits


def seconds_of(loads: Sequence[Load]) -> float:
    """Returns the estimated time of `loads`."""
    seconds = 0.0
    for load in loads:
        for cost, work in load:
            seconds += cost.seconds * work
    return seconds


def cut(commands: Sequence[Command], least_groups: int) -> tuple[list[Command], list[Command]]:
    """Splits `commands` into those for one submit and the rest, unpacking any recordings.

    A launch is split only if it is too long for a submit of its own. Its first part gets at least `least_groups`
    workgroups, since fewer would take just as long and leave compute units idle.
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
    """A submit that `Pace` is tracking."""

    number: int
    made: float  # when it was submitted, on the host's clock
    seconds: float  # its estimated time, as of submission
    loads: Sequence[Load]


class Pace:
    """Tracks one queue's submits, to learn each shader's cost and to limit how much work is queued.

    Thread-safe without a lock: at worst, a race makes a cost too pessimistic.
    """

    def __init__(self, kind: str) -> None:
        self._cautious = cautious = 1 / _CAUTIOUS_RATES.get(kind, _CAUTIOUS_RATE)
        self.costs: defaultdict[str, Cost] = defaultdict(lambda: Cost(cautious))  # by shader
        # The last submit with a known finish time: its number, and the earliest and latest that time can be.
        self._known = 0, 0.0, 0.0
        self._submits: list[_Submit] = []  # the submits after that one, as of the last submit
        self.light = True  # whether those are so few and short that there is room, and no cost is worth lowering

    def submitted(self, number: int, made: float, seconds: float, loads: Sequence[Load], whole: bool) -> None:
        """Starts tracking a submit. Unless it is `whole`, it may be part of a batch that a high estimate has cut.

        The bookkeeping is here and not in `finished`, since the device is now busy.
        """
        known = self._known[0]
        submits = self._submits = [s for s in self._submits if s.number > known]
        submits.append(_Submit(number, made, seconds, loads))
        self.light = whole and len(submits) < _MAX_IN_FLIGHT and sum([s.seconds for s in submits]) < SUBMIT_SECONDS

    def must_wait_for(self, finished: int) -> int:
        """Returns the number of the submit to wait for before submitting more, or 0 if the queue has room."""
        pending = [submit for submit in self._submits if submit.number > finished]
        full = len(pending) >= _MAX_IN_FLIGHT or sum([s.seconds for s in pending]) > QUEUE_SECONDS - SUBMIT_SECONDS
        return pending[0].number if pending and full else 0

    def finished(self, number: int, unfinished_at: float) -> None:
        """Updates the costs, given that the submits up to `number` have finished.

        They finished before now and, unless it is 0, after `unfinished_at`. A thread can be delayed anywhere, so these
        times are only used as bounds.
        """
        submits, (known, earliest, latest), now = self._submits, self._known, time.perf_counter()
        if not submits:
            return
        if not self.light or unfinished_at - submits[0].made > _MIN_SAMPLE_SECONDS:  # noqa: SIM102
            if done := [submit for submit in submits if known < submit.number <= number]:
                least, most = unfinished_at - max(latest, done[0].made), now - max(earliest, done[0].made)
                if least > max(sum([submit.seconds for submit in done]), _MIN_SAMPLE_SECONDS) or not self.light:
                    self._learn([load for submit in done for load in submit.loads], least, most)
        if unfinished_at or submits[-1].number <= number or len(submits) > 2 * _MAX_IN_FLIGHT:
            self._known = number, unfinished_at or earliest, now

    def _learn(self, loads: Sequence[Load], least: float, most: float) -> None:
        """Adjusts costs, given that `loads` took between `least` and `most` seconds in all.

        If the estimate was below `least`, all the costs rise by one factor. No shader can have taken more than `most`.
        """
        estimate = seconds_of(loads)
        slower = max(least / estimate, 1) if estimate and least > _MIN_SAMPLE_SECONDS else 1
        for cost, work in total(loads):
            cost.seconds = min(cost.seconds * slower, most / work, self._cautious * _MAX_COST_FACTOR)
