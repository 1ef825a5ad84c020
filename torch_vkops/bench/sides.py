"""The ways to run a network. Each gets ready, waits for its turn, and is checked before it is measured."""

import functools
import gc
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

import torch_vkops
from torch_vkops import runtime
from torch_vkops.backend import dispatch, module
from torch_vkops.backend.registration import DEVICE
from torch_vkops.bench import measure, timing
from torch_vkops.bench.networks import Workload, place
from torch_vkops.bench.workers import Outcome, Turn

Call = Callable[[], torch.Tensor]
_CPU = torch.device("cpu")
_TOLERANCE = {torch.float32: 1e-4, torch.float16: 2e-2}  # of the error's norm, over the result's

ENTRANCES: dict[str, Callable[[nn.Module, torch.Tensor], Any]] = {
    "eager": lambda model, images: model,
    "torch_vkops.compile": lambda model, images: torch_vkops.compile(model, (images,)),
    "torch.compile": lambda model, images: torch.compile(model, backend="vkops", dynamic=False),
}


def checked(
    result: torch.Tensor, expected: torch.Tensor, workload: Workload, figures: Callable[[], tuple[float, ...]]
) -> Outcome:
    error = measure.error(result, expected)
    return Outcome(figures() if error <= _TOLERANCE[workload.dtype] else (), error)


def timed(call: Call, device: torch.device, expected: torch.Tensor, workload: Workload) -> Outcome:
    """For a call that has run before, so that what is checked is what is timed."""
    return checked(call(), expected, workload, lambda: (timing.latency_us(call, device),))


def ours(workload: Workload, entrance: str, turn: Turn) -> Outcome:
    model, images = place(*workload.build(), DEVICE, workload.dtype)
    call = functools.partial(ENTRANCES[entrance](model, images), images)
    call().cpu()
    return timed(call, DEVICE, turn(), workload)


def ours_from_host(workload: Workload, entrance: str, turn: Turn) -> Outcome:
    """From fp32 images to fp32 scores whatever the network's type, as ncnn does."""
    model, images = workload.build()
    compiled = ENTRANCES[entrance](model.to(workload.dtype), images.to(workload.dtype))

    def call() -> torch.Tensor:
        return compiled(images.to(workload.dtype)).float()

    call()
    return timed(call, _CPU, turn(), workload)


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
        return timed(functools.partial(model, images), images.device, turn(), workload)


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

    return timed(replay, images.device, expected, workload)


def inductor(workload: Workload, turn: Turn) -> Outcome:
    """For a process of its own, with TORCHINDUCTOR_FREEZING=1. This is `mode="reduce-overhead"`, with a pause.

    Triton and cuDNN time their rival kernels in the first run, so the turn begins between compiling and running.
    """
    turn = functools.cache(turn)

    def backend(graph: torch.fx.GraphModule, inputs: list[torch.Tensor]) -> Any:
        compiled = dispatch.inductor(graph, inputs, {"triton.cudagraphs": True})
        turn()
        return compiled

    torch.backends.cudnn.benchmark = True
    model, images = _on_peer(workload)
    call = functools.partial(torch.compile(model, backend=backend, dynamic=False, fullgraph=True), images)
    for _ in range(3):  # it warms up, records, and replays
        call()
    return timed(call, images.device, turn(), workload)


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
