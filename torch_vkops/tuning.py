"""Chooses among an operator's rival plans by timing them, and remembers the choice on disk."""

import contextlib
import functools
import hashlib
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from torch_vkops import runtime
from torch_vkops.kernels import catalogue
from torch_vkops.kernels.plan import Plan
from torch_vkops.program import Program, recipes
from torch_vkops.runtime import disk
from torch_vkops.runtime.allocator import Buffer

_CHOICES_KEPT = 20_000
_FINALISTS = 4
_ROUND_US = 500  # time enough to tell close rivals apart
_unsaved: dict[Path | None, dict[str, int]] = {}  # the choices that a file could not take


def _choices(path: Path | None) -> dict[str, int]:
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


@contextlib.contextmanager
def _progress(title: str, total: int) -> Iterator[Callable[[], None]]:
    """Yields a function that counts one step. Nothing is shown unless standard error is a terminal."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda: None
        return
    from rich import console, progress  # deferred, as in tables.py

    with progress.Progress(console=console.Console(stderr=True), transient=True) as bar:
        yield functools.partial(bar.advance, bar.add_task(f"tuning {title}", total=total))


def _race(title: str, plans: Sequence[Plan], places: Sequence[tuple[Buffer, int]]) -> int:
    context = runtime.context()
    wanted = {recipe for plan in plans for recipe in recipes(plan, context.limits)}
    with _progress(title, len(wanted) + len(plans)) as advance:
        context.pipelines.prepare(wanted, advance)
        runs = [functools.partial(Program(plan).run, places) for plan in plans]
        times = []
        for run in runs:
            run()  # packs the weights
            times += context.time_us([run], 2)
            advance()
        finalists = sorted(range(len(plans)), key=times.__getitem__)[:_FINALISTS]
        repeats = max(1, min(20, round(_ROUND_US / max(min(times), 1))))
        rounds = [context.time_us([runs[index] for index in finalists], repeats) for _ in range(3)]
    return min(zip(map(min, zip(*rounds, strict=True)), finalists, strict=True))[1]


def fastest(title: str, plans: Sequence[Plan], places: Sequence[tuple[Buffer, int]]) -> Plan:
    """Runs the plans on `places`, which is harmless because they all write the same result."""
    key = hashlib.sha256(repr(plans).encode()).hexdigest()[:24]
    path = disk.locate(f"tuning-{runtime.adapter().cache_id}-{catalogue.fingerprint()}.bin")
    choice = _choices(path).get(key, -1)
    if not 0 <= choice < len(plans):
        choice = _race(title, plans, places)
        _remember(path, key, choice)
    return plans[choice]
