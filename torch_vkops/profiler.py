"""`torch_vkops.profile()`: which shaders ran and for how long, and what fell back to the CPU."""

from __future__ import annotations

import contextlib
import json
import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from torch_vkops import fallback, program, runtime, tables


@dataclass(frozen=True)
class Kernel:
    name: str
    device_us: float
    start_us: float  # from the start of the first kernel


@dataclass
class Profile:
    """Complete once its `with` block has ended."""

    kernels: list[Kernel] = field(default_factory=list)
    fallbacks: dict[str, int] = field(default_factory=dict)
    submits: int = 0

    def table(self) -> str:
        """One row for each shader, slowest first, and one for each operator that fell back."""
        times = defaultdict(list)
        for kernel in self.kernels:
            times[kernel.name].append(kernel.device_us)
        total = sum(kernel.device_us for kernel in self.kernels) or 1.0
        rows = [
            (name, len(each), f"{sum(each):.1f}", f"{sum(each) / total:.1%}")
            for name, each in sorted(times.items(), key=lambda item: -sum(item[1]))
        ]
        rows += [(f"{name} (CPU fallback)", count, "", "") for name, count in self.fallbacks.items()]
        return tables.render(("kernel", "calls", "device us", "share"), rows)

    def export_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        events = [
            {"name": k.name, "cat": "kernel", "ph": "X", "ts": k.start_us, "dur": k.device_us, "pid": 0, "tid": 0}
            for k in self.kernels
        ]
        Path(path).write_text(json.dumps({"traceEvents": events}))


@contextlib.contextmanager
def _timed(result: Profile) -> Iterator[None]:
    context = runtime.context()
    clock, names = context.timestamps(), []

    def observe(step: program.Step | None) -> None:
        if step:
            names.append(step.name)
        clock.mark()

    with context.lock:
        context.stream.flush()
        submits = context.stream.submits
        program.observers.append(observe)
    try:
        yield
    finally:
        with context.lock:
            program.observers.remove(observe)
            moments = clock.take()
            result.submits = context.stream.submits - submits
        spans = zip(names, moments[::2], moments[1::2], strict=False)
        result.kernels = [Kernel(name, end - start, start) for name, start, end in spans]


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
