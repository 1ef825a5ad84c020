"""Implements `torch_vkops.profile()`, which records the launches, their device times and the CPU fallbacks."""

from __future__ import annotations

import contextlib
import json
import math
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from torch_vkops import runtime
from torch_vkops.dispatch import fallback
from torch_vkops.execution import bound, console


@dataclass(frozen=True)
class TimedLaunch:
    """One entry of `Profile.kernels`. `name` is the shader's."""

    name: str
    device_us: float
    start_us: float  # from the start of the first launch
    nbytes: int = 0  # read and written, counting each element once
    flops: int = 0  # of a convolution, matmul or attention, and otherwise 0


def _rates(launches: Sequence[TimedLaunch]) -> dict[str, str]:
    """Formats the launches' GB/s and TFLOP/s. A rate is empty if its work is not counted or its time is 0."""
    us = sum(launch.device_us for launch in launches)
    nbytes, flops = sum(launch.nbytes for launch in launches), sum(launch.flops for launch in launches)
    return {
        "GB/s": _three_digits(nbytes / us / 1e3) if nbytes and us else "",
        "TFLOP/s": _three_digits(flops / us / 1e6) if flops and us else "",
    }


def _three_digits(value: float) -> str:
    return f"{value:.{max(0, 2 - math.floor(math.log10(value)))}f}"


def _event(launch: TimedLaunch) -> dict[str, object]:
    """Converts a launch to a Chrome trace event.

    Times are rounded inward to whole nanoseconds, because Perfetto drops an event that overlaps the one before it.
    """
    start, end = math.ceil(launch.start_us * 1e3), math.floor((launch.start_us + launch.device_us) * 1e3)
    rates = {unit: float(rate) for unit, rate in _rates([launch]).items() if rate}
    span = {"ph": "X", "ts": start / 1e3, "dur": max(end - start - 1, 0) / 1e3, "pid": 0, "tid": 0}
    return {"name": launch.name, "cat": "kernel", **span, "args": {"bytes": launch.nbytes, **rates}}


@dataclass
class Profile:
    """The result of `profile()`. Its fields are filled in when the `with` block ends."""

    kernels: list[TimedLaunch] = field(default_factory=list)
    fallbacks: dict[str, int] = field(default_factory=dict)
    submits: int = 0

    def table(self) -> str:
        """Formats a table with a row for each shader, slowest first, and for each operator that fell back."""
        by_name = defaultdict(list)
        for launch in self.kernels:
            by_name[launch.name].append(launch)
        times = {name: sum(launch.device_us for launch in each) for name, each in by_name.items()}
        total = sum(times.values()) or 1.0
        rows = [
            (name, len(by_name[name]), f"{us:.1f}", f"{us / total:.1%}", *_rates(by_name[name]).values())
            for name, us in sorted(times.items(), key=lambda item: -item[1])
        ]
        rows += [(f"{name} (CPU fallback)", count, "", "", "", "") for name, count in self.fallbacks.items()]
        return console.table(("shader", "calls", "device us", "share", "GB/s", "TFLOP/s"), rows)

    def export_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes the launches as a JSON trace for Perfetto or chrome://tracing."""
        events = [_event(launch) for launch in self.kernels]
        Path(path).write_text(json.dumps({"traceEvents": events}), encoding="utf-8")


@contextlib.contextmanager
def _timed(result: Profile) -> Iterator[None]:
    """Takes a timestamp before and after each launch in the block, then fills in `result.kernels` and `submits`."""
    context = runtime.context()
    clock, observed = context.timestamps(), []

    def observe(launch: bound.BoundLaunch | None) -> None:
        if launch:
            observed.append((launch.name, launch.nbytes, launch.flops))
        clock.mark()

    with context.lock:
        context.stream.flush()
        submits = context.stream.submits
    try:
        with context.lock:
            bound.observers.append(observe)
        yield
    finally:
        with context.lock:
            with contextlib.suppress(ValueError):  # Ctrl-C came before it was added
                bound.observers.remove(observe)
            moments = clock.take()
            result.submits = context.stream.submits - submits
        spans = zip(observed, moments[::2], moments[1::2], strict=False)
        result.kernels = [TimedLaunch(name, end - start, start, *work) for (name, *work), start, end in spans]


@contextlib.contextmanager
def profile() -> Iterator[Profile]:
    """Records the launches and fallbacks of all threads. Launches do not overlap while they are being timed."""
    result = Profile()
    counter: Counter[str] = Counter()
    fallback.counters[id(counter)] = counter
    try:
        with _timed(result) if runtime.is_available() else contextlib.nullcontext():
            yield result
    finally:
        result.fallbacks = dict(fallback.counters.pop(id(counter)))
