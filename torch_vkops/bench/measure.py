"""Checks and times one case."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from torch_vkops import runtime
from torch_vkops.backend import module
from torch_vkops.backend.registration import DEVICE
from torch_vkops.bench import timing
from torch_vkops.bench.cases import Case

_TOLERANCE = {torch.float32: 1e-5, torch.float16: 1e-3}  # of the error's norm, over the result's


@dataclass
class Row:
    """A wrong result has no time. A ratio above 1 means that we are faster; "copy" is our share of its bandwidth."""

    name: str
    tags: list[str]
    error: float
    us: float | None = None
    untuned_us: float | None = None
    tflops: float | None = None
    peers_us: dict[str, float] = field(default_factory=dict)
    ratios: dict[str, float] = field(default_factory=dict)


@contextlib.contextmanager
def _tuning(on: bool) -> Iterator[None]:
    before, module.benchmark = module.benchmark, on
    try:
        yield
    finally:
        module.benchmark = before


def copy_bandwidth(shrink: int) -> float:
    """Bytes read and written a microsecond, by the faster of our copy and CUDA's."""
    count = min(1 << 28, runtime.adapter().total_memory // 32) // shrink
    there = torch.randn(count, device=timing.peer_device())
    times = [timing.vulkan_us(there.to(DEVICE).clone)]
    if there.is_cuda:
        times.append(timing.peer_us(there.clone))
    return 2 * there.nbytes / min(times)


def inputs(case: Case) -> list[torch.Tensor]:
    """Random, and on the peer's device."""
    tensors = [torch.randn(shape, device=timing.peer_device()) for shape in case.shapes]
    tensors[0] *= case.scale
    formats = (torch.channels_last if case.channels_last and t.dim() == 4 else torch.contiguous_format for t in tensors)
    return [t.to(case.dtype, memory_format=layout) for t, layout in zip(tensors, formats, strict=True)]


def error(result: torch.Tensor, expected: torch.Tensor) -> float:
    return ((result.to(expected.device) - expected).norm() / expected.norm()).item()


def measure(case: Case, bandwidth: float, tune: bool) -> Row:
    theirs = inputs(case)
    with torch.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=False):  # it runs only once
        expected = case.reference(*(t.double() if case.dtype == torch.float32 else t.float() for t in theirs))
    ours = [t.to("cpu" if case.host_to_host else DEVICE) for t in theirs]
    clock = timing.wall_us if case.host_to_host else timing.vulkan_us
    row = Row(case.name, sorted(case.tags), error=0.0)
    times = []
    for tuned in (False, True) if tune else (False,):
        with _tuning(tuned):
            result = case.ours(*ours)
            row.error = max(error(result, expected), row.error)  # in this order, so that NaN stays
            if not row.error <= _TOLERANCE[case.dtype]:
                return row
            times.append(clock(lambda: case.ours(*ours)))
    row.us = us = times[-1]
    if case.host_to_host:
        peer = timing.peer_device()
        row.peers_us["torch"] = clock(lambda: case.reference(*(t.to(peer) for t in ours)).cpu())
        if peer.type != "cpu":
            row.peers_us["cpu"] = clock(lambda: case.reference(*ours))
    else:
        row.peers_us = {name: timing.peer_us(functools.partial(f, *theirs)) for name, f in case.peers.items()}
        row.ratios["copy"] = sum(t.nbytes for t in (*ours, result)) / us / bandwidth
        row.tflops = case.flops / us / 1e6 or None
    row.ratios |= {name: peer_us / us for name, peer_us in row.peers_us.items()}
    if tune:
        row.untuned_us = times[0]
        row.ratios["tuning"] = times[0] / us
    return row
