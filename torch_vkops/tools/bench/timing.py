"""Measures median device times and wall times in microseconds, on our device and on the peer device."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import TypeVar

import torch

from torch_vkops import runtime
from torch_vkops.torch_device import module

T = TypeVar("T")
Body = Callable[[], object]

_ROUNDS, _BRIEF_ROUNDS = 7, 2
_ROUND_US = 4000  # a round repeats the body for about this long, but at most `_MOST_REPEATS` times
_MOST_REPEATS = 20
_WARM_SECONDS, _TURN_SECONDS = 0.1, 0.04
_BURST, _FRESH_BURST = 1000, 100


def peer_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def _median(round_us: Callable[[], float]) -> float:
    """Returns the median of several rounds, after one to warm up. If that takes over a second, only one follows."""
    rounds = _ROUNDS if round_us() < 1e6 else 1
    return statistics.median(round_us() for _ in range(rounds))


def _repeats(once_us: float) -> int:
    return max(1, min(_MOST_REPEATS, round(_ROUND_US / max(once_us, 1))))


def wall_us(body: Body) -> float:
    """Returns the median wall time of `body`, which must not return until its work is done."""

    def once() -> float:
        start = time.perf_counter()
        body()
        return (time.perf_counter() - start) * 1e6

    body()
    return _median(once)


def _synchronizer(device: torch.device) -> Body:
    return {"cpu": lambda: None, "cuda": torch.cuda.synchronize}.get(device.type, module.synchronize)


def once_us(body: Callable[[], T], device: torch.device) -> tuple[float, T]:
    """Returns the wall time of one synchronised call on an idle device, and its result."""
    synchronize = _synchronizer(device)
    synchronize()
    start = time.perf_counter()
    result = body()
    synchronize()
    return (time.perf_counter() - start) * 1e6, result


def _repeat(body: Body, device: torch.device, seconds: float) -> list[float]:
    """Calls `body` and synchronises, repeatedly for `seconds` and at least once. Returns each call's seconds."""
    synchronize, end = _synchronizer(device), time.perf_counter() + seconds
    times: list[float] = []
    while (start := time.perf_counter()) < end or not times:
        body()
        synchronize()
        times.append(time.perf_counter() - start)
    return times


def latencies_us(*sides: tuple[Body, torch.device], brief: bool = False) -> list[float]:
    """Returns each side's median wall time for one synchronised call, after a warm-up that raises the GPU's clocks.

    The sides alternate, since the speed of a shared host can drift by more than the difference between them. `brief`
    halves the time that this takes, for callers that repeat it.
    """
    slow = max(_repeat(*side, _WARM_SECONDS)[-1] for side in sides) > 1
    times: list[list[float]] = [[] for _ in sides]
    for _ in range(1 if slow else _BRIEF_ROUNDS if brief else _ROUNDS * len(sides)):
        for found, side in zip(times, sides, strict=True):
            found += _repeat(*side, _TURN_SECONDS)
    return [statistics.median(found) * 1e6 for found in times]


def bursts_us(*sides: tuple[Body, torch.device]) -> list[float]:
    """Returns each side's wall time per call over many calls with one final sync. For tiny work that is host time."""

    def burst(body: Body) -> None:
        for _ in range(_BURST):
            body()

    return [us / _BURST for us in latencies_us(*((functools.partial(burst, body), device) for body, device in sides))]


def fresh_bursts_us(*sides: tuple[Callable[[], Body], torch.device]) -> list[float]:
    """Like `bursts_us` for calls that must not be repeated. Each side's function makes them, outside the timing."""

    def burst(bodies: list[Body]) -> None:
        for body in bodies:
            body()

    times: list[list[float]] = [[] for _ in sides]
    for _ in range(1 + _ROUNDS):
        for found, (make, device) in zip(times, sides, strict=True):
            found.append(once_us(functools.partial(burst, [make() for _ in range(_FRESH_BURST)]), device)[0])
    return [statistics.median(found[1:]) / _FRESH_BURST for found in times]


def vulkan_us(body: Body) -> float:
    """Returns the median device time of `body`, from timestamps around calls that run in order as in a CUDA stream."""
    context = runtime.context()
    body()
    repeats = _repeats(context.time_us([body], 1)[0])
    return _median(lambda: context.time_us([body], repeats)[0])


def peer_us(body: Body) -> float:
    """Returns the median device time of `body` from a CUDA graph, which excludes the host. On the CPU, wall time."""
    if peer_device().type == "cpu":
        return wall_us(body)

    def elapsed_us(work: Body) -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        work()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1e3

    for _ in range(3):
        body()
    repeats, graph = _repeats(elapsed_us(body)), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(repeats):
            body()
    return _median(lambda: elapsed_us(graph.replay) / repeats)
