"""Checks one operator's result, and then times it and its peers."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from torch_vkops import runtime
from torch_vkops.execution.bound import recipes
from torch_vkops.tools.bench import timing
from torch_vkops.tools.bench.cases import BenchCase, Function
from torch_vkops.torch_device import module
from torch_vkops.torch_device.registration import DEVICE

_TOLERANCE = {torch.float32: 1e-5, torch.float16: 1e-3}  # the largest `error` that passes


@dataclass
class Row:
    """One line of a benchmark table. Figures are in the suite's unit, and `value` is None for a wrong or failed result.

    A ratio above 1 means that we are better. The exceptions are "copy", our fraction of copy bandwidth, and "memory",
    a language model's peak memory as a fraction of its fp16 weights.
    """

    name: str
    tags: list[str]
    error: float
    value: float | None = None
    untuned: float | None = None
    tflops: float | None = None
    peers: dict[str, float] = field(default_factory=dict)
    ratios: dict[str, float] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)  # the reason, for each side that has no figure
    launches: int | None = None  # in one call of a compiled model
    submits: int | None = None

    def compare(self, values: Sequence[float]) -> None:
        """Sets our figures and the ratios to the peers. `values` holds the untuned figure, then any tuned one."""
        self.value = values[-1]
        self.ratios |= {name: figure / self.value for name, figure in self.peers.items()}
        if len(values) > 1:
            self.untuned = values[0]
            self.ratios["tuning"] = self.untuned / self.value


@contextlib.contextmanager
def tuning(on: bool) -> Iterator[None]:
    """Turns the autotuner on or off inside the block."""
    before, module.benchmark = module.benchmark, on
    try:
        yield
    finally:
        module.benchmark = before


def cudnn(benchmark: bool, tf32: bool = False) -> contextlib.AbstractContextManager[None]:
    """Returns a context that sets `cudnn.benchmark` and `cudnn.allow_tf32`."""
    return torch.backends.cudnn.flags(enabled=True, benchmark=benchmark, allow_tf32=tf32)


def copy_bandwidth(shrink: int) -> float:
    """Returns the bytes read plus written per microsecond by a device copy: ours or CUDA's, whichever is faster."""
    count = min(1 << 28, runtime.adapter().total_memory // 32) // shrink
    there = torch.randn(count, device=timing.peer_device())
    times = [timing.vulkan_us(there.to(DEVICE).clone)]
    if there.is_cuda:
        times.append(timing.peer_us(there.clone))
    return 2 * there.nbytes / min(times)


def _with_dtype(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return tensor.to(dtype) if tensor.is_floating_point() else tensor


def inputs(case: BenchCase, device: torch.device) -> list[torch.Tensor]:
    if case.make:
        return [_with_dtype(tensor, case.dtype).to(device) for tensor in case.make()]
    tensors = [torch.randn(shape, device=device) for shape in case.shapes]
    tensors[0] *= case.scale
    formats = (torch.channels_last if case.channels_last and t.dim() == 4 else torch.contiguous_format for t in tensors)
    return [t.to(case.dtype, memory_format=layout) for t, layout in zip(tensors, formats, strict=True)]


def create_pipelines(cases: Sequence[BenchCase], tune: bool) -> None:
    """Creates the pipelines for all the cases together, since a single case has too few to keep every core busy."""
    context, plans = runtime.context(), []
    for case in cases:
        if case.ends_in:
            operator, arguments = case.ends_in(*inputs(case, torch.device("meta")))
            limits = replace(context.limits, splits_float32=case.high_precision)
            plans += operator.plans(arguments, limits, candidates=tune)
    context.pipelines.prepare(recipe for plan in plans for recipe in recipes(plan, context.limits))


def error(result: torch.Tensor, expected: torch.Tensor) -> float:
    """Returns the norm of the difference, divided by the norm of `expected`. Integers get 0 or 1."""
    if result.shape != expected.shape:
        return math.inf
    if not expected.is_floating_point():
        return float(not torch.equal(result.to(expected.device), expected))
    expected = expected.to(torch.promote_types(expected.dtype, torch.float32))
    return ((result.to(expected.device) - expected).norm() / expected.norm()).item()


def _arguments(case: BenchCase, number: int, tensors: Sequence[torch.Tensor]) -> Sequence[Any]:
    """Returns the arguments of the case's call with this number."""
    return case.fresh(number, *tensors) if case.fresh else tensors


def _bursts_us(
    case: BenchCase, ours: list[torch.Tensor], theirs: list[torch.Tensor], numbers: Iterator[int]
) -> list[float]:
    """Returns the host time of one call: ours, and then each peer's. Each call that is made takes one of `numbers`."""

    def call(function: Function, tensors: list[torch.Tensor]) -> timing.Body:
        return functools.partial(function, *_arguments(case, next(numbers), tensors))

    sides = [(case.ours, ours), *((function, theirs) for function in case.peers.values())]
    if case.fresh:
        return timing.fresh_bursts_us(*((functools.partial(call, f, t), t[0].device) for f, t in sides))
    return timing.bursts_us(*((call(f, t), t[0].device) for f, t in sides))


def _round_trips(case: BenchCase, tensors: list[torch.Tensor]) -> dict[str, timing.Body]:
    """Returns the peers of a `host_to_host` case: a round trip through the peer device, and the CPU beside CUDA."""
    peer = timing.peer_device()
    found: dict[str, timing.Body] = {"torch": lambda: case.reference(*(t.to(peer) for t in tensors)).cpu()}
    return found if peer.type == "cpu" else found | {"cpu": lambda: case.reference(*tensors)}


def measure(case: BenchCase, bandwidth: float, tune: bool) -> Row:
    """Checks and times a case, and returns its row. `bandwidth` comes from `copy_bandwidth`."""
    theirs = inputs(case, timing.peer_device())
    with cudnn(benchmark=False):  # the reference runs only once, so tuning it would waste time
        wider = torch.float64 if case.dtype == torch.float32 else torch.float32
        expected = case.reference(*_arguments(case, 0, [_with_dtype(t, wider) for t in theirs]))
    ours = [t.to("cpu" if case.host_to_host else DEVICE) for t in theirs]
    clock: Callable[[timing.Body], float] = timing.wall_us if case.host_to_host else timing.vulkan_us
    row, numbers, times = Row(case.name, sorted(case.tags), error=0.0), itertools.count(1), []
    for tuned in (False, True) if tune and not case.fresh else (False,):  # tuning would plan each new call afresh
        with tuning(tuned):
            call = functools.partial(case.ours, *_arguments(case, 0, ours))
            result = call()
            row.error = max(error(result, expected), row.error)  # `max` keeps a NaN only if it comes first
            if not row.error <= (case.tolerance or _TOLERANCE[case.dtype]):
                return row
            if case.burst:
                us, *others = _bursts_us(case, ours, theirs, numbers)
                row.peers = dict(zip(case.peers, others, strict=True))
            elif case.alternate or case.synchronised:
                direct = {name: functools.partial(function, *theirs) for name, function in case.peers.items()}
                peers = _round_trips(case, ours) if case.host_to_host else direct
                device = (ours if case.host_to_host else theirs)[0].device
                us, *others = timing.latencies_us((call, ours[0].device), *((body, device) for body in peers.values()))
                row.peers = dict(zip(peers, others, strict=True))
            else:
                us = clock(call)
            times.append(us)
    if case.host_to_host and not case.alternate:
        row.peers = {name: clock(body) for name, body in _round_trips(case, ours).items()}
    elif not (case.host_to_host or case.burst or case.synchronised):
        row.peers = {name: timing.peer_us(functools.partial(f, *theirs)) for name, f in case.peers.items()}
        if not case.make:  # those cases may read only a part of their inputs
            row.ratios["copy"] = sum(t.nbytes for t in (*ours, result)) / us / bandwidth
        row.tflops = case.flops / us / 1e6 or None
    row.compare(times)
    return row
