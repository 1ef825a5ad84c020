"""`torch_vkops.explain`, which prints what a compiled model launches and what was not fused."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_vkops.compiler import segment
from torch_vkops.execution import bound, console
from torch_vkops.profiler import profile

# Why a launch of these shaders stands alone, where no pass has a more particular reason.
_REASONS = {
    "pointwise": "the launch before it has no epilogue that can compute it",
    "copy": "it changes a layout or a dtype, which the launches beside it cannot",
    "cat": "its sources are computed in their slices only in a static graph, by the placement pass",
    "pad": "only equal zero padding on both sides folds, and only into a convolution",
}


def _unexplained(rows: Sequence[tuple[str, ...]], notes: Sequence[str]) -> list[str]:
    """Returns a note for each launch that only moves data or is pointwise, unless one of its operators has a note."""
    noted = {name for note in notes for name in note.partition(":")[0].split(" + ")}
    reasons = ((label, _REASONS.get(shader.partition("_")[0])) for label, shader, _ in rows)
    return list(
        dict.fromkeys(f"{label}: {why}" for label, why in reasons if why and noted.isdisjoint(label.split(" + ")))
    )


def explain(compiled: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    """Calls a model from either front end twice, and prints the second call's launches and what was not fused."""
    labels: list[str] = []
    notes: dict[int, Sequence[str]] = {}

    def observe(launch: bound.BoundLaunch | None) -> None:
        if launch:
            labels.append(launch.label)

    def listen(graph_notes: Sequence[str]) -> None:
        notes[id(graph_notes)] = graph_notes

    with torch.no_grad():
        compiled(*args, **kwargs)
        bound.observers.append(observe)
        segment.listeners.append(listen)
        try:
            with profile() as measured:
                compiled(*args, **kwargs)
        finally:
            bound.observers.remove(observe)
            segment.listeners.remove(listen)
    timed = measured.kernels
    rows = [(label or "(eager)", t.name, f"{t.device_us:.1f}") for label, t in zip(labels, timed, strict=False)]
    print(console.table(("computes", "shader", "device us"), rows))
    print(f"{len(timed)} launches, {sum(t.device_us for t in timed):.1f} us, from {len(notes)} compiled graphs")
    lines = [note for each in notes.values() for note in each]
    lines += _unexplained(rows, lines)
    lines += [f"{name}: ran on the CPU, {count} times" for name, count in measured.fallbacks.items()]
    print("\n  ".join(["Not fused:", *lines]) if lines else "Everything that could be fused was fused.")
