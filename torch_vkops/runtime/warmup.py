"""Brings the device to a steady clock before work is timed.

A lightly used GPU may run at a sixth of its clock, and speed up only after sustained load. Vulkan does not report the
clock, so it is inferred from the time of some fixed work. An idle clock is steady too, so the first warm-up has to wait
for a rise that may never come. Later ones end as soon as the fixed work is as fast as it was then.
"""

import time
from collections.abc import Callable

_PATIENCE_SECONDS = 1.0  # a clock that has not risen under this much load is taken to be at its top
_MOST_SECONDS = 3.0
_BURST_SECONDS = 0.01  # the least load between two measurements, so that the device is seldom idle
_SAME_CLOCK = 1.1  # times within this factor count as equal
_STILL_RISING = 1.005  # a burst that gains this much is followed by another


def warm_up(load: Callable[[], object], measure: Callable[[], float], known: float = 0.0) -> float:
    """Calls `load`, which queues some work, until the clock is steady. Returns the fixed work's time at that clock.

    `measure` waits for the device and times the fixed work. `known` is what the last warm-up returned for it, if any.
    """
    start = risen = time.perf_counter()
    best = before = level = measure()
    calls = 1
    while best > known * _SAME_CLOCK or before > best * _STILL_RISING:
        now = time.perf_counter()
        if now - risen > _PATIENCE_SECONDS or now - start > _MOST_SECONDS:
            return best
        for _ in range(calls):
            load()
        before, best = best, min(best, measure())
        if time.perf_counter() - now < _BURST_SECONDS:
            calls *= 2
        if best * _SAME_CLOCK < level:
            level, risen = best, time.perf_counter()
    return best if best * _SAME_CLOCK < known else known  # noise must not set an ever harder target
