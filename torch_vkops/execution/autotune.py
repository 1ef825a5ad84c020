"""Chooses among an operator's candidate plans by timing them, and remembers the choice on disk."""

import contextlib
import functools
import hashlib
import json
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from torch_vkops import errors, runtime
from torch_vkops.execution.bound import BoundPlan, recipes
from torch_vkops.execution.console import ProgressBar
from torch_vkops.plan.planner import Plan
from torch_vkops.runtime import disk, warmup
from torch_vkops.runtime.allocator import Buffer
from torch_vkops.shaders import catalog
from torch_vkops.torch_device import tensors

_CHOICES_KEPT = 20_000
_FINALISTS = 4
# The rounds for all candidates and for the finalists, and how long each candidate runs in one.
_FIRST_ROUNDS, _FIRST_US = 4, 100
_FINAL_ROUNDS, _FINAL_US = 8, 500
_ROUNDS_SECONDS = 0.25  # on a slow device, the remaining rounds are skipped after this long
_MOST_REPEATS = 20
_GAUGE_ITEMS = 1 << 18
_steady_us = 0.0  # the gauge's time at a steady clock, once that is known
_unsaved: dict[Path | None, dict[str, int]] = {}  # choices that could not be written to disk, by file

_Run = Callable[[], object]


def _choices(path: Path | None) -> dict[str, int]:
    """Returns the remembered choices: the fastest candidate's index, by a hash of all the candidates."""
    try:
        stored = dict(json.loads(disk.read(path)).items())
    except (ValueError, AttributeError, RecursionError):
        stored = {}
    return {key: choice for key, choice in stored.items() if type(choice) is int} | _unsaved.get(path, {})


def _remember(path: Path | None, key: str, choice: int) -> None:
    with disk.locked(path):
        choices = dict([*_choices(path).items(), (key, choice)][-_CHOICES_KEPT:])
        saved = disk.write(path, json.dumps(choices).encode())
        _unsaved.clear()
        if not saved:
            _unsaved[path] = choices


def _repeats(run: _Run, microseconds: float) -> int:
    """Returns how many calls of `run` take about this long."""
    return max(1, min(_MOST_REPEATS, round(microseconds / max(runtime.context().time_us([run], 1)[0], 1))))


def _gauge() -> _Run:
    """Returns a small, fixed piece of arithmetic, whose time shows the device's clock."""
    return tensors.empty((_GAUGE_ITEMS,), (1,), torch.float32).zero_().sin_


def _warm_up(load: _Run) -> None:
    """Calls `load` until the device's clock is steady."""
    global _steady_us
    with contextlib.suppress(errors.OutOfMemoryError):  # the candidates can still be timed
        (gauge := _gauge())()  # creates its pipeline
        time_us = functools.partial(runtime.context().time_us, [gauge, gauge], _MOST_REPEATS)
        _steady_us = warmup.warm_up(load, lambda: time_us()[1], _steady_us)  # the first fills the device's caches


def _ranked(runs: dict[int, _Run], rounds: int, microseconds: float) -> list[int]:
    """Times the candidates in turn for some rounds, and returns their keys, the fastest first.

    Every other round goes backwards, and a time counts relative to its round, so a drifting clock favours none.
    """
    order, repeats = list(runs), _repeats(next(iter(runs.values())), microseconds)
    shares: dict[int, list[float]] = {key: [] for key in order}
    deadline = time.perf_counter() + _ROUNDS_SECONDS
    for _ in range(rounds // 2):
        for keys in (order, order[::-1]):
            times = runtime.context().time_us([runs[key] for key in keys], repeats)
            typical = statistics.median(times) or 1
            for key, taken in zip(keys, times, strict=True):
                shares[key].append(taken / typical)
        if time.perf_counter() > deadline:
            break
    return sorted(order, key=lambda key: statistics.median(shares[key]))


def _time_candidates(title: str, plans: Sequence[Plan], places: Sequence[tuple[Buffer, int]]) -> int:
    """Times the candidates and returns the index of the fastest.

    All are timed briefly, and then the best few for longer.
    """
    context = runtime.context()
    wanted = {recipe for plan in plans for recipe in recipes(plan, context.limits)}
    bar = ProgressBar(len(wanted) + 2)
    with bar.shown():
        bar.say(f"tuning {title}")
        context.pipelines.prepare(wanted, bar.advance)
        runs: dict[int, _Run] = {i: functools.partial(BoundPlan(plan).run, places) for i, plan in enumerate(plans)}
        for run in runs.values():
            run()  # packs the weights
        if not context.limits.software:  # a software driver's cores have just been busy compiling
            # The last candidate is likely the slowest, so the host can queue it faster than the device runs it.
            _warm_up(runs[len(runs) - 1])
        bar.advance()
        finalists = _ranked(runs, _FIRST_ROUNDS, _FIRST_US)[:_FINALISTS]
        bar.advance()
        return _ranked({index: runs[index] for index in finalists}, _FINAL_ROUNDS, _FINAL_US)[0]


def fastest(title: str, plans: Sequence[Plan], places: Sequence[tuple[Buffer, int]]) -> Plan:
    """Returns the fastest of `plans`, timing them unless a choice is remembered.

    Timing runs them on `places`, each operand's buffer and byte offset. They all write the same result there.
    """
    key = hashlib.sha256(repr(plans).encode()).hexdigest()[:24]
    path = disk.locate(f"tuning-{runtime.adapter().cache_id}-{catalog.fingerprint()}.bin")
    choice = _choices(path).get(key, -1)
    if not 0 <= choice < len(plans):
        choice = _time_candidates(title, plans, places)
        _remember(path, key, choice)
    return plans[choice]
