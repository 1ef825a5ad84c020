"""The ways to run and measure a network, both ours and the peers'.

A function that takes `turn` first does its setup, and then calls `turn()`, which waits until the machine is idle and
returns the expected result. It checks its own result against that before it reports a figure.
"""

import functools
import gc
import statistics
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

# Each takes a model, its images and (if it compiles) a mode, and returns the callable to run.
FRONT_ENDS: dict[str, Any] = {
    "eager": lambda model, images: model,
    "torch_vkops.compile": lambda model, images, mode=None: torch_vkops.compile(model, (images,), mode=mode),
    "torch.compile": lambda model, images, mode=None: torch.compile(model, backend="vkops", dynamic=False, mode=mode),
}


def checked(
    result: torch.Tensor, expected: torch.Tensor, workload: Workload, figures: Callable[[], tuple[float, ...]]
) -> Outcome:
    """Returns an outcome with the error of `result`, and with `figures()` only if that error is within tolerance."""
    error = measure.error(result, expected)
    return Outcome(figures() if error <= workload.tolerance else (), error)


def timed(
    calls: Sequence[tuple[Call, torch.device]], expected: torch.Tensor, workload: Workload, brief: bool = False
) -> Outcome:
    """Checks and then times each call. The outcome has one latency per call, or none if any result is wrong.

    Warm up compiled calls first, so that the check covers the same code path as the timing.
    """
    results = torch.stack([call().cpu().float().reshape(expected.shape) for call, _ in calls])
    worst = results[(results - expected).flatten(1).norm(dim=1).argmax()]
    return checked(worst, expected, workload, lambda: tuple(timing.latencies_us(*calls, brief=brief)))


def in_turns(once: Callable[[], Outcome], workload: Workload, turn: Turn) -> Outcome:
    """Measures `once` in the current turn, and in each further turn of the workload. The figures are the medians."""
    outcomes = [once()]
    while outcomes[-1].figures and len(outcomes) < workload.turns:
        turn()
        outcomes.append(once())
    if not outcomes[-1].figures:
        return outcomes[-1]
    figures = zip(*(outcome.figures for outcome in outcomes), strict=True)
    return Outcome(tuple(map(statistics.median, figures)), max(outcome.error for outcome in outcomes))


def _modes(tune: bool) -> tuple[str | None, ...]:
    return (None, "max-autotune") if tune else (None,)


def with_counts(outcome: Outcome, calls: Sequence[Call]) -> Outcome:
    """Adds each call's numbers of launches and submits to `outcome`. Call it after timing, which profiling disturbs."""
    counts = []
    for call in calls:
        with torch_vkops.profile() as profile:
            call()
        counts.append((len(profile.kernels), profile.submits))
    return outcome._replace(counts=tuple(counts))


def both_eager(workload: Workload, turn: Turn) -> Outcome:
    """Times eager mode on our device and on the peer device. The figures are in that order."""
    model, images = place(*workload.build(), DEVICE, workload.dtype)
    model(images).cpu()
    peer_model, theirs = _on_peer(workload)
    calls = [(functools.partial(model, images), DEVICE), (functools.partial(peer_model, theirs), timing.peer_device())]
    expected = turn()
    with measure.cudnn(benchmark=True, tf32=workload.tf32):
        return in_turns(lambda: timed(calls, expected, workload), workload, turn)


def compiled(workload: Workload, front_ends: Sequence[str], tune: bool, turn: Turn) -> Outcome:
    """Times the model under each front end: untuned, and then tuned if `tune`. Tuning happens before the turn."""
    if workload.tf32:
        torch.set_float32_matmul_precision("high")
    model, images = place(*workload.build(), DEVICE, workload.dtype)
    calls: list[Call] = []
    for front_end in front_ends:
        for mode in _modes(tune):
            calls.append(functools.partial(FRONT_ENDS[front_end](model, images, mode), images))
            calls[-1]().cpu()
    expected = turn()

    def once() -> Outcome:
        outcomes = [timed([(call, DEVICE)], expected, workload) for call in calls]
        wrong = next((outcome for outcome in outcomes if not outcome.figures), None)
        return wrong or Outcome(tuple(o.figures[0] for o in outcomes), max(o.error for o in outcomes))

    outcome = in_turns(once, workload, turn)
    return with_counts(outcome, calls) if outcome.figures else outcome


class _InFloat32(nn.Module):
    """Runs a model in `dtype`, with fp32 inputs and results."""

    def __init__(self, model: nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        self.model, self.dtype = model.to(dtype), dtype

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.model(images.to(self.dtype)).float()


def timed_on_host(calls: Sequence[Call], expected: torch.Tensor, workload: Workload, turn: Turn) -> Outcome:
    """Times calls from the CPU to the CPU, briefly in the current turn and in each further one."""
    return in_turns(lambda: timed([(call, _CPU) for call in calls], expected, workload, brief=True), workload, turn)


def from_host(workload: Workload, tune: bool, turn: Turn) -> Outcome:
    """Times a compiled CPU model from fp32 images to fp32 scores, whatever its dtype, as ncnn is timed."""
    model, images = workload.build()
    functions = [torch_vkops.compile(_InFloat32(model, workload.dtype), images, mode=mode) for mode in _modes(tune)]
    calls = [functools.partial(function, images) for function in functions]
    return with_counts(timed_on_host(calls, turn(), workload, turn), calls)


def _on_peer(workload: Workload) -> tuple[nn.Module, Any]:
    """Builds the workload on the peer device. The CPU gets fp32, since its fp16 is slow and lacks LRN."""
    device = timing.peer_device()
    if device.type == "cuda":  # loads cuDNN and cuBLAS now, which takes seconds, rather than while others wait
        ones = torch.ones(8, 8, 1, 1, dtype=workload.dtype, device=device)
        torch.conv2d(ones, ones).flatten(1).mm(ones.flatten(1)).cpu()
    return place(*workload.build(), device, workload.dtype if device.type == "cuda" else torch.float32)


def reference(workload: Workload) -> torch.Tensor:
    """Returns the expected result: PyTorch's, in fp32 on the peer device."""
    model, images = place(*workload.build(), timing.peer_device(), torch.float32)
    with measure.cudnn(benchmark=False):
        return model(images).cpu()


def peer_eager(workload: Workload, turn: Turn) -> Outcome:
    model, images = _on_peer(workload)
    with measure.cudnn(benchmark=True):
        return timed([(functools.partial(model, images), timing.peer_device())], turn(), workload)


def cuda_graph(workload: Workload, turn: Turn) -> Outcome:
    """Times the replay of a CUDA graph, without copying the input in or the result out."""
    model, images = _on_peer(workload)
    expected, graph = turn(), torch.cuda.CUDAGraph()
    with measure.cudnn(benchmark=True, tf32=workload.tf32):
        model(images)  # cuDNN cannot time its algorithms during a capture
        with torch.cuda.graph(graph):
            result = model(images)

    def replay() -> torch.Tensor:
        graph.replay()
        return result

    return in_turns(lambda: timed([(replay, timing.peer_device())], expected, workload), workload, turn)


def inductor(workload: Workload, turn: Turn) -> Outcome:
    """Times Inductor with CUDA graphs, as `mode="reduce-overhead"` does.

    It needs its own process, with TORCHINDUCTOR_FREEZING=1. Triton and cuDNN autotune during the first run, which needs
    an idle GPU, so it waits for its turn between compiling and running.
    """
    first_turn = functools.cache(turn)

    def backend(graph: torch.fx.GraphModule, inputs: list[torch.Tensor]) -> Any:
        compiled = internals.inductor(graph, inputs, {"triton.cudagraphs": True})
        first_turn()
        return compiled

    torch.backends.cudnn.benchmark = True
    model, images = _on_peer(workload)
    call = functools.partial(torch.compile(model, backend=backend, dynamic=False), images)
    for _ in range(3):  # one call each to warm up, record the CUDA graph, and replay it
        call()
    return in_turns(lambda: timed([(call, timing.peer_device())], first_turn(), workload), workload, turn)


def first_result(workload: Workload, front_end: str, turn: Turn) -> Outcome:
    """Measures the seconds from the compile call to the first result, and those spent waiting for pipelines.

    The device is opened only once the turn begins, so it sees the disk caches that earlier turns have written.
    """
    built = workload.build()
    expected = turn()
    model, images = place(*built, DEVICE, workload.dtype)
    module.synchronize()
    start = time.perf_counter()
    result = FRONT_ENDS[front_end](model, images)(images).cpu()
    seconds = time.perf_counter() - start, runtime.context().pipelines.seconds
    return checked(result, expected, workload, lambda: seconds)


def peak(workload: Workload, front_end: str, device: torch.device, turn: Turn) -> Outcome:
    """Measures the peak MiB allocated during the second call. The process must hold nothing else on the device.

    The figure includes the images, the model's weights, and any copies that a compiler keeps.
    """
    memory = torch.cuda if device.type == "cuda" else module
    model, images = place(*workload.build(), device, workload.dtype)
    run = FRONT_ENDS[front_end](model, images)
    run(images).cpu()
    gc.collect()
    memory.reset_peak_memory_stats()
    result = run(images).cpu()
    return checked(result, turn(), workload, lambda: (memory.max_memory_allocated() / 2**20,))
