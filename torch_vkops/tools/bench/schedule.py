"""The order of a run: what gets ready together, and how a failure is kept to its own case."""

import contextlib
import os
import traceback
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import TypeVar

import torch

from torch_vkops import runtime
from torch_vkops.tools.bench import measure, sides
from torch_vkops.tools.bench.cases import BenchCase
from torch_vkops.tools.bench.measure import Row
from torch_vkops.tools.bench.trials import Setup, Trial

T = TypeVar("T")
Say = Callable[[str], None]
_TRIAL_BYTES = 6 << 30  # of device memory, for all of one trial's processes


def _guarded(case: BenchCase | Trial, work: Callable[..., T], *arguments: object) -> T | list[Row]:
    """An exception becomes the case's row."""
    try:
        with torch.no_grad():
            return work(*arguments)
    except Exception:
        tags = sorted(case.tags) if isinstance(case, BenchCase) else []
        return [Row(case.name, tags, 0.0, failures={"ours": traceback.format_exc(limit=-8)})]


def _measured(case: BenchCase, bandwidth: float, tune: bool) -> list[Row]:
    with measure.cudnn(benchmark=True):
        return [measure.measure(case, bandwidth, tune)]


def _operators(suite: str, cases: Sequence[BenchCase], bandwidth: float, tune: bool, say: Say) -> Iterator[list[Row]]:
    say(f"{suite}: creating pipelines")
    with contextlib.suppress(Exception):  # the case that is to blame will fail, and say why
        measure.create_pipelines(cases, tune)
    for case in cases:
        say(f"{suite}: {case.name}")
        yield _guarded(case, _measured, case, bandwidth, tune)


def _make_way() -> None:
    """Workers get the memory that this process has cached, and the pipelines that it has made."""
    with contextlib.suppress(RuntimeError):  # they have devices of their own, even if ours is lost
        runtime.context().pipelines.save()
        runtime.context().empty_cache()
        torch.cuda.empty_cache()


def _round(together: Sequence[tuple[str, Trial]], tune: bool, say: Say) -> Generator[list[Row], None, None]:
    """Nothing is timed until all of the trials are ready."""
    _make_way()
    with contextlib.ExitStack() as stack:
        setup = Setup(stack, tune)
        begun = [trial.begin(trial, setup) for _, trial in together]
        for worker in setup.workers:
            stack.callback(worker.dismiss)  # all of them, before any is waited for
        say(f"{together[0][0]}: starting {len(setup.workers)} processes")
        results = [_guarded(trial, sides.reference, trial.workload) for _, trial in together]
        for ready, worker in enumerate(setup.workers):
            say(f"{together[0][0]}: {ready} of {len(setup.workers)} processes are ready")
            worker.wait()
        for (suite, trial), rows, expected in zip(together, begun, results, strict=True):
            say(f"{suite}: {trial.name}")
            yield expected if isinstance(expected, list) else _guarded(trial, list, rows(expected))


def rounds(suites: Mapping[str, Sequence[Trial]], room: int) -> list[list[tuple[str, Trial]]]:
    """In order, with at most `room` trials each. A suite joins the round before it only if all of it fits."""
    found: list[list[tuple[str, Trial]]] = []
    for suite, trials in suites.items():
        named = [(suite, trial) for trial in trials]
        if found and len(found[-1]) + len(named) <= room:
            found[-1] += named
        else:
            found += [named[first : first + room] for first in range(0, len(named), room)]
    return found


def run(
    suites: Mapping[str, Sequence[BenchCase | Trial]], bandwidth: float, tune: bool, say: Say
) -> Generator[tuple[str, list[Row]], None, None]:
    """The rows of each case, with its suite. Single operators come first, while no worker is there."""
    for suite, cases in suites.items():
        if operators := [case for case in cases if isinstance(case, BenchCase)]:
            for rows in _operators(suite, operators, bandwidth, tune, say):
                yield suite, rows
    trials = {suite: [case for case in cases if isinstance(case, Trial)] for suite, cases in suites.items()}
    room = max(1, min(os.cpu_count() or 1, runtime.adapter().total_memory // _TRIAL_BYTES))
    for together in rounds(trials, room):
        with contextlib.closing(_round(together, tune, say)) as results:
            yield from zip((suite for suite, _ in together), results, strict=True)
