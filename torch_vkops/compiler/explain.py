"""`torch_vkops.explain`: what a compiled model launches, and what was not fused."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_vkops.compiler import executable
from torch_vkops.execution import bound, console
from torch_vkops.profiler import profile


def explain(compiled: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    """Calls a model from either compiler twice, and prints the second call's launches and what was not fused."""
    labels: list[str] = []
    notes: dict[int, Sequence[str]] = {}

    def observe(step: bound.BoundLaunch | None) -> None:
        if step:
            labels.append(step.label)

    def listen(graph_notes: Sequence[str]) -> None:
        notes[id(graph_notes)] = graph_notes

    with torch.no_grad():
        compiled(*args, **kwargs)
        bound.observers.append(observe)
        executable.listeners.append(listen)
        try:
            with profile() as measured:
                compiled(*args, **kwargs)
        finally:
            bound.observers.remove(observe)
            executable.listeners.remove(listen)
    kernels = measured.kernels
    rows = [(label or "(eager)", k.name, f"{k.device_us:.1f}") for label, k in zip(labels, kernels, strict=False)]
    print(console.table(("computes", "kernel", "device us"), rows))
    print(f"{len(kernels)} launches, {sum(k.device_us for k in kernels):.1f} us, from {len(notes)} compiled graphs")
    lines = [note for each in notes.values() for note in each]
    lines += [f"{name}: ran on the CPU, {count} times" for name, count in measured.fallbacks.items()]
    print("\n  ".join(["Not fused:", *lines]) if lines else "Nothing that could be fused was left.")
