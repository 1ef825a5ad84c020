"""Orders the cases of a benchmark run, and keeps a failure in one case from stopping the others.

Trials run in *rounds*. All the trials of a round start their processes and compile in parallel, and are then timed one
at a time. Trials that have several turns alternate.
"""

import contextlib
import itertools
import os
import time
import traceback
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import TypeVar

import torch

from torch_vkops import runtime
from torch_vkops.tools.bench import measure, sides
from torch_vkops.tools.bench.cases import BenchCase
from torch_vkops.tools.bench.measure import Row
from torch_vkops.tools.bench.trials import Setup, Trial, lacks_library
from torch_vkops.tools.bench.workers import Worker

T = TypeVar("T")
Say = Callable[[str], None]  # shows a status message
_TRIAL_BYTES = 6 << 30  # the device memory to allow for all the processes of one trial


def _guarded(case: BenchCase | Trial, work: Callable[..., T], *arguments: object) -> T | list[Row]:
    """Returns `work(*arguments)`, or a list with one failed row for `case` if that raises."""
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
    """Measures a suite's single-operator cases in this process, and yields the rows of each."""
    say(f"{suite}: creating pipelines")
    with contextlib.suppress(Exception):  # the case at fault will fail again below, and be reported there
        measure.create_pipelines(cases, tune)
    for case in cases:
        say(f"{suite}: {case.name}")
        yield _guarded(case, _measured, case, bandwidth, tune)


def _release_resources() -> None:
    """Frees this process's cached device memory and saves its pipeline cache, so that workers can use both."""
    with contextlib.suppress(RuntimeError):  # workers open the device themselves, even if ours is lost
        runtime.context().pipelines.save()
        runtime.context().empty_cache()
        torch.cuda.empty_cache()


def _expected(trial: Trial) -> torch.Tensor:
    return torch.empty(0) if trial.self_checked else sides.reference(trial.workload)


def _alternate(workers: Sequence[tuple[Worker, torch.Tensor]], say: Say) -> Iterator[None]:
    """Gives each worker a turn with its expected result, repeatedly until all have finished. Yields after each turn."""
    for number in itertools.count(1):
        if not (workers := [(worker, expected) for worker, expected in workers if not worker.finished]):
            return
        for index, (worker, expected) in enumerate(workers, 1):
            say(f"turn {number} of process {index} of {len(workers)}")
            worker.step(expected)
            yield


def _round(
    together: Sequence[tuple[str, Trial]], tune: bool, say: Say, limit: float | None = None
) -> Generator[list[Row], None, None]:
    """Runs one round of (suite, trial) pairs, and yields each trial's rows.

    Timing starts when all the workers are ready. One that is not ready after `limit` seconds is killed, and fails.
    """
    _release_resources()
    start = time.monotonic()
    with contextlib.ExitStack() as stack:
        setup = Setup(stack, tune)
        begun, spread = [], []
        for index, (_, trial) in enumerate(together):
            first = len(setup.workers)
            begun.append(trial.begin(trial, setup))
            spread += [(worker, index) for worker in setup.workers[first:] if trial.spread]
        for worker in setup.workers:
            stack.callback(worker.request_exit)  # so that all are dismissed before any is waited for
        say(f"{together[0][0]}: starting {len(setup.workers)} processes")
        results = [_guarded(trial, _expected, trial) for _, trial in together]
        for ready, worker in enumerate(setup.workers):
            say(f"{together[0][0]}: {ready} of {len(setup.workers)} processes are ready")
            worker.wait(None if limit is None else max(0.0, start + limit - time.monotonic()))
        turns = _alternate([(w, result) for w, index in spread if not isinstance(result := results[index], list)], say)
        for index, ((suite, trial), rows, expected) in enumerate(zip(together, begun, results, strict=True)):
            # Take only the turns that this trial needs, so that an interruption loses no finished trial.
            while not isinstance(expected, list) and not all(w.finished for w, own in spread if own == index):
                next(turns)
            say(f"{suite}: {trial.name}")
            yield expected if isinstance(expected, list) else _guarded(trial, list, rows(expected))


def rounds(suites: Mapping[str, Sequence[Trial]], room: int) -> list[list[tuple[str, Trial]]]:
    """Groups the trials into rounds of at most `room`. A suite joins the previous round only if all of it fits."""
    found: list[list[tuple[str, Trial]]] = []
    for suite, trials in suites.items():
        named = [(suite, trial) for trial in trials]
        if found and len(found[-1]) + len(named) <= room:
            found[-1] += named
        else:
            found += [named[first : first + room] for first in range(0, len(named), room)]
    return found


def run(
    suites: Mapping[str, Sequence[BenchCase | Trial]],
    bandwidth: float,
    tune: bool,
    say: Say,
    limit: float | None = None,
) -> Generator[tuple[str, list[Row]], None, None]:
    """Yields the suite name and rows of each case. Single operators run first, before any worker can disturb them."""
    for suite, cases in suites.items():
        if operators := [case for case in cases if isinstance(case, BenchCase)]:
            for rows in _operators(suite, operators, bandwidth, tune, say):
                yield suite, rows
    trials: dict[str, list[Trial]] = {suite: [] for suite in suites}
    for suite, cases in suites.items():
        for trial in (case for case in cases if isinstance(case, Trial)):
            if lacks_library(trial):
                why = f"it needs {trial.library}: pip install {trial.library}"
                yield suite, [Row(trial.name, [], 0.0, failures={"ours": why})]
            else:
                trials[suite].append(trial)
    room = max(1, min(os.cpu_count() or 1, runtime.adapter().total_memory // _TRIAL_BYTES))
    for together in rounds(trials, room):
        with contextlib.closing(_round(together, tune, say, limit)) as results:
            yield from zip((suite for suite, _ in together), results, strict=True)
