"""Chooses among an operator's candidate plans by timing them, and remembers the choice on disk."""

import functools
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

from torch_vkops import runtime
from torch_vkops.execution.bound import BoundPlan, recipes
from torch_vkops.execution.console import ProgressBar
from torch_vkops.plan.planner import Plan
from torch_vkops.runtime import disk
from torch_vkops.runtime.allocator import Buffer
from torch_vkops.shaders import catalog

_CHOICES_KEPT = 20_000
_FINALISTS = 4
_ROUND_US = 500  # how long each finalist runs in a round: enough to tell close candidates apart
_unsaved: dict[Path | None, dict[str, int]] = {}  # choices that could not be written to disk, by file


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


def _time_candidates(title: str, plans: Sequence[Plan], places: Sequence[tuple[Buffer, int]]) -> int:
    """Times the candidates and returns the index of the fastest.

    Each is timed briefly, and then the best few are timed for three more rounds.
    """
    context = runtime.context()
    wanted = {recipe for plan in plans for recipe in recipes(plan, context.limits)}
    bar = ProgressBar(len(wanted) + len(plans))
    with bar.shown():
        bar.say(f"tuning {title}")
        context.pipelines.prepare(wanted, bar.advance)
        runs = [functools.partial(BoundPlan(plan).run, places) for plan in plans]
        times = []
        for run in runs:
            run()  # packs the weights
            times += context.time_us([run], 2)
            bar.advance()
        finalists = sorted(range(len(plans)), key=times.__getitem__)[:_FINALISTS]
        repeats = max(1, min(20, round(_ROUND_US / max(min(times), 1))))
        rounds = [context.time_us([runs[index] for index in finalists], repeats) for _ in range(3)]
    return min(zip(map(min, zip(*rounds, strict=True)), finalists, strict=True))[1]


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
