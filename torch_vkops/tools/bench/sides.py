"""The ways to run a network. Each gets ready, waits for its turn, and is checked before it is measured."""

import functools
import gc
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

import torch_vkops
from torch_vkops import runtime
from torch_vkops.tools.bench import measure, timing
from torch_vkops.tools.bench.networks import Workload, place
from torch_vkops.tools.bench.workers import Outcome, Turn
from torch_vkops.torch_device import internals, module
from torch_vkops.torch_device.registration import DEVICE

Call = Callable[[], torch.Tensor]
_CPU = torch.device("cpu")
_TOLERANCE = {torch.float32: 1e-4, torch.float16: 2e-2}  # of the error's norm, over the result's

# Each takes a model, its images and a mode.
ENTRANCES: dict[str, Any] = {
    "eager": lambda model, images: model,
    "torch_vkops.compile": lambda model, images, mode=None: torch_vkops.compile(model, (images,), mode=mode),
    "torch.compile": lambda model, images, mode=None: torch.compile(model, backend="vkops", dynamic=False, mode=mode),
}


def checked(
    result: torch.Tensor, expected: torch.Tensor, workload: Workload, figures: Callable[[], tuple[float, ...]]
) -> Outcome:
    error = measure.error(result, expected)
    return Outcome(figures() if error <= _TOLERANCE[workload.dtype] else (), error)


def timed(calls: Sequence[tuple[Call, torch.device]], expected: torch.Tensor, workload: Workload) -> Outcome:
    """A figure for each call, or none if one is wrong. They have run before, so what is checked is what is timed."""
    results = torch.stack([call().cpu().float().reshape(expected.shape) for call, _ in calls])
    worst = results[(results - expected).flatten(1).norm(dim=1).argmax()]
    return checked(worst, expected, workload, lambda: tuple(timing.latencies_us(*calls)))


def _modes(tune: bool) -> tuple[str | None, ...]:
    return (None, "max-autotune") if tune else (None,)


def _counted(outcome: Outcome, calls: Sequence[Call]) -> Outcome:
    """Follows the timing, which a profile would disturb."""
    counts = []
    for call in calls:
        with torch_vkops.profile() as profile:
            call()
        counts.append((len(profile.kernels), profile.submits))
    return outcome._replace(counts=tuple(counts))


def both_eager(workload: Workload, turn: Turn) -> Outcome:
    """Ours, and the peer's."""
    model, images = place(*workload.build(), DEVICE, workload.dtype)
    model(images).cpu()
    peer_model, theirs = _on_peer(workload)
    calls = [(functools.partial(model, images), DEVICE), (functools.partial(peer_model, theirs), theirs.device)]
    with measure.cudnn(benchmark=True):
        return timed(calls, turn(), workload)


def compiled(workload: Workload, entrances: Sequence[str], tune: bool, turn: Turn) -> Outcome:
    """For each entrance, untuned and then perhaps tuned. The tuner runs while other workers are getting ready."""
    model, images = place(*workload.build(), DEVICE, workload.dtype)
    calls: list[Call] = []
    for entrance in entrances:
        for mode in _modes(tune):
            calls.append(functools.partial(ENTRANCES[entrance](model, images, mode), images))
            calls[-1]().cpu()
    expected = turn()
    outcomes = [timed([(call, DEVICE)], expected, workload) for call in calls]
    wrong = next((outcome for outcome in outcomes if not outcome.figures), None)
    return wrong or _counted(Outcome(tuple(o.figures[0] for o in outcomes), max(o.error for o in outcomes)), calls)


class _InFloat32(nn.Module):
    def __init__(self, model: nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        self.model, self.dtype = model.to(dtype), dtype

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.model(images.to(self.dtype)).float()


def from_host(workload: Workload, tune: bool, turn: Turn) -> Outcome:
    """From fp32 images to fp32 scores whatever the network's type, as ncnn does."""
    model, images = workload.build()
    functions = [torch_vkops.compile(_InFloat32(model, workload.dtype), images, mode=mode) for mode in _modes(tune)]
    calls = [functools.partial(function, images) for function in functions]
    return _counted(timed([(call, _CPU) for call in calls], turn(), workload), calls)


def _on_peer(workload: Workload) -> tuple[nn.Module, torch.Tensor]:
    """The CPU runs fp32: it is slow in fp16, and has no LRN there."""
    device = timing.peer_device()
    return place(*workload.build(), device, workload.dtype if device.type == "cuda" else torch.float32)


def reference(workload: Workload) -> torch.Tensor:
    model, images = place(*workload.build(), timing.peer_device(), torch.float32)
    with measure.cudnn(benchmark=False):
        return model(images).cpu()


def peer_eager(workload: Workload, turn: Turn) -> Outcome:
    model, images = _on_peer(workload)
    with measure.cudnn(benchmark=True):
        return timed([(functools.partial(model, images), images.device)], turn(), workload)


def cuda_graph(workload: Workload, turn: Turn) -> Outcome:
    """The replay alone: no input is copied in, and no result out."""
    model, images = _on_peer(workload)
    expected, graph = turn(), torch.cuda.CUDAGraph()
    with measure.cudnn(benchmark=True):
        model(images)  # cuDNN cannot time its algorithms during a capture
        with torch.cuda.graph(graph):
            result = model(images)

    def replay() -> torch.Tensor:
        graph.replay()
        return result

    return timed([(replay, images.device)], expected, workload)


def inductor(workload: Workload, turn: Turn) -> Outcome:
    """For a process of its own, with TORCHINDUCTOR_FREEZING=1. This is `mode="reduce-overhead"`, with a pause.

    Triton and cuDNN time their candidate kernels in the first run, so the turn begins between compiling and running.
    """
    turn = functools.cache(turn)

    def backend(graph: torch.fx.GraphModule, inputs: list[torch.Tensor]) -> Any:
        compiled = internals.inductor(graph, inputs, {"triton.cudagraphs": True})
        turn()
        return compiled

    torch.backends.cudnn.benchmark = True
    model, images = _on_peer(workload)
    call = functools.partial(torch.compile(model, backend=backend, dynamic=False, fullgraph=True), images)
    for _ in range(3):  # it warms up, records, and replays
        call()
    return timed([(call, images.device)], turn(), workload)


def first_result(workload: Workload, entrance: str, turn: Turn) -> Outcome:
    """Seconds from the compile call, and those spent on pipelines. The device reads its caches only in the turn."""
    built = workload.build()
    expected = turn()
    model, images = place(*built, DEVICE, workload.dtype)
    module.synchronize()
    start = time.perf_counter()
    result = ENTRANCES[entrance](model, images)(images).cpu()
    seconds = time.perf_counter() - start, runtime.context().pipelines.seconds
    return checked(result, expected, workload, lambda: seconds)


def peak(workload: Workload, entrance: str, device: torch.device, turn: Turn) -> Outcome:
    """MiB allocated at most during a call after the first, in a process that holds nothing else.

    The images and the model's own weights count, beside any copies that a compiler keeps.
    """
    memory = torch.cuda if device.type == "cuda" else module
    model, images = place(*workload.build(), device, workload.dtype)
    run = ENTRANCES[entrance](model, images)
    run(images).cpu()
    gc.collect()
    memory.reset_peak_memory_stats()
    result = run(images).cpu()
    return checked(result, turn(), workload, lambda: (memory.max_memory_allocated() / 2**20,))
