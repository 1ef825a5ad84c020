"""The autotuner on a simulated GPU, whose clock drops when it is idle and rises only under sustained load."""

from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import pytest
import torch

from torch_vkops.execution import autotune
from torch_vkops.runtime import warmup

IDLE = 345 / 1980


class Candidate(NamedTuple):
    """Only its `core_us` depend on the clock."""

    core_us: float
    memory_us: float = 0.0


# The third is fastest at the full clock, by 4%. The first is fastest at any clock below 0.9 of that.
LAYER = [Candidate(20, 32), Candidate(53), Candidate(50), Candidate(52.5), *(Candidate(54 + i) for i in range(12))]


class Gpu:
    """`clock(seconds)` is its share of the full clock, after it has been busy for that long."""

    def __init__(self):
        self.now = self.busy = 0.0
        self.clock = lambda seconds: 1

    def run(self, candidate):
        seconds = (candidate.core_us / self.clock(self.busy) + candidate.memory_us) / 1e6
        self.now, self.busy = self.now + seconds, self.busy + seconds

    def time_us(self, bodies, repeats):
        times = []
        for body in bodies:
            start = self.now
            for _ in range(repeats):
                body()
            times.append((self.now - start) * 1e6 / repeats)
        return times

    def tune(self, layer):
        """Pauses, and returns the choice and the seconds that it took."""
        start, self.busy = self.now, 0.0
        return autotune._time_candidates("layer", layer, []), self.now - start


@pytest.fixture
def gpu(monkeypatch):
    gpu = Gpu()
    context = mock.Mock(time_us=gpu.time_us, limits=SimpleNamespace(software=False))
    monkeypatch.setattr(autotune, "runtime", SimpleNamespace(context=lambda: context))
    monkeypatch.setattr(autotune, "BoundPlan", lambda plan: SimpleNamespace(run=lambda places: gpu.run(plan)))
    monkeypatch.setattr(autotune, "recipes", lambda plan, limits: ())
    monkeypatch.setattr(autotune, "_gauge", lambda: lambda: gpu.run(Candidate(2)))
    monkeypatch.setattr(autotune, "_steady_us", 0.0)
    for module in (autotune, warmup):
        monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: gpu.now))
    return gpu


@pytest.mark.parametrize(
    ("clock", "rise"),
    [
        (lambda seconds: IDLE if seconds < 0.6 else 1, 0.6),
        (lambda seconds: min(IDLE + seconds * 4, 1), 0.25),
        (lambda seconds: min(IDLE + seconds // 0.5 * 0.3, 1), 1.5),
    ],
    ids=["jump", "ramp", "steps"],
)
def test_every_choice_is_the_fastest_at_the_full_clock(gpu, clock, rise):
    gpu.clock = clock
    assert gpu.tune(LAYER)[0] == 2
    for _ in range(3):
        choice, seconds = gpu.tune(LAYER)
        assert choice == 2 and seconds < rise + 0.1


def test_a_steady_clock_is_waited_for_only_once(gpu):
    gpu.tune(LAYER)
    assert gpu.tune(LAYER) == (2, pytest.approx(0.03, abs=0.01))


def test_a_clock_that_stays_lower_is_waited_for_only_once(gpu):
    gpu.tune(LAYER)
    gpu.clock = lambda seconds: 0.6
    assert [gpu.tune(LAYER)[1] > 0.1 for _ in range(2)] == [True, False]


def test_a_clock_that_never_settles_is_not_waited_for(gpu):
    gpu.clock = lambda seconds: 0.01 * 2**seconds
    assert gpu.tune(LAYER)[1] < 3.5


@pytest.mark.parametrize("slope", [-10, 10])
@pytest.mark.parametrize("winner", [0, 7, 15])
def test_drift_favours_no_candidate(gpu, slope, winner):
    """The clock changes by a third or more during the rounds, and the winner is 2% faster."""
    gpu.clock = lambda seconds: 1 + slope * seconds
    with mock.patch.object(autotune, "_warm_up"):
        assert gpu.tune([Candidate(49 if index == winner else 50) for index in range(16)])[0] == winner


def test_a_slow_device_runs_each_candidate_only_a_few_times(gpu):
    layer = [Candidate(1e4 * candidate.core_us, 1e4 * candidate.memory_us) for candidate in LAYER]
    choice, seconds = gpu.tune(layer)
    assert choice == 2 and seconds < 4 * sum(map(sum, layer)) / 1e6


def test_tuning_goes_on_if_there_is_no_memory_for_the_warm_up(gpu):
    with mock.patch.object(autotune, "_gauge", side_effect=torch.OutOfMemoryError) as gauge:
        assert gpu.tune(LAYER)[0] == 2
    assert gauge.called
