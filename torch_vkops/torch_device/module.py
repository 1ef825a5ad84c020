"""`torch.vulkan`: the counterpart of `torch.cuda`. A process has one Vulkan device, whose index is 0."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from torch_vkops import runtime
from torch_vkops.torch_device import autocast
from torch_vkops.torch_device.registration import DEVICE, check_device

if TYPE_CHECKING:
    from torch_vkops.runtime.logical import Context

_Device = torch.device | str | int | None

__all__ = [
    "Event",
    "Stream",
    "benchmark",
    "current_device",
    "current_stream",
    "device",
    "device_count",
    "empty_cache",
    "get_device_name",
    "get_device_properties",
    "get_rng_state",
    "is_available",
    "is_bf16_supported",
    "is_initialized",
    "manual_seed",
    "manual_seed_all",
    "max_memory_allocated",
    "max_memory_reserved",
    "mem_get_info",
    "memory_allocated",
    "memory_reserved",
    "memory_stats",
    "reset_peak_memory_stats",
    "set_device",
    "set_rng_state",
    "stream",
    "synchronize",
]

benchmark = False
"""Set to True to autotune: time the candidate plans for each new shape, and use the fastest."""


@dataclass(frozen=True)
class _DeviceProperties:
    name: str
    total_memory: int
    kind: str
    driver: str
    api_version: tuple[int, int, int]
    features: frozenset[str]


class Event(torch.Event):
    """Like `torch.cuda.Event`. Its methods are implemented in `patches/streams.py`."""

    def __new__(
        cls, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False, external: bool = False
    ) -> Event:
        if interprocess:
            raise RuntimeError(f"processes cannot share an event on {DEVICE}")
        return super().__new__(cls, DEVICE, enable_timing=enable_timing, blocking=blocking)


class Stream(torch.Stream):
    """Like `torch.cuda.Stream`, except that all streams share the device's one queue."""

    def __new__(cls, device: _Device = None, priority: int = 0) -> Stream:
        check_device(device)
        return super().__new__(cls, DEVICE, priority=priority)


def current_stream(device: _Device = None) -> Stream:
    return Stream(device)


def stream(stream: torch.Stream | None) -> contextlib.AbstractContextManager[None]:
    """Like `torch.cuda.stream`. It has no effect, since all streams share one queue."""
    check_device(None if stream is None else stream.device)
    return contextlib.nullcontext()


def is_available() -> bool:
    return runtime.is_available()


def is_initialized() -> bool:
    return runtime.is_open()


def device_count() -> int:
    return int(runtime.is_available())


def current_device() -> int:
    return 0


def set_device(device: _Device) -> None:
    """Like `torch.cuda.set_device`, which also ignores a negative index. There is only one device to choose."""
    if not (isinstance(device, int) and device < 0):
        check_device(device)


class device(contextlib.nullcontext):
    """Like `torch.cuda.device`."""

    def __init__(self, device: _Device) -> None:
        set_device(device)
        super().__init__()


def is_bf16_supported(including_emulation: bool = True) -> bool:
    """Every device computes in bf16. Without emulation, that needs cooperative matrices for it."""
    return is_available() and (including_emulation or runtime.adapter().limits.bfloat16_fragment is not None)


def get_device_properties(device: _Device = None) -> _DeviceProperties:
    check_device(device)
    found = runtime.adapter()
    return _DeviceProperties(
        found.name, found.total_memory, found.kind, found.driver, found.api_version, found.features
    )


def get_device_name(device: _Device = None) -> str:
    return get_device_properties(device).name


def _context() -> Context | None:
    """Returns the context, or None if the device is not open, as in a forked child. Never opens the device."""
    return runtime.opened() if runtime.is_open() else None


def synchronize(device: _Device = None) -> None:
    """Waits for all work on the device."""
    check_device(device)
    if context := _context():
        context.synchronize()


def empty_cache() -> None:
    """Drops autocast's copies of weights, and gives cached memory that no tensor uses back to the driver."""
    if context := _context():
        autocast.forget_weights(context)
        context.empty_cache()


def memory_stats(device: _Device = None) -> dict[str, int]:
    """Returns the present and peak bytes, under the keys that `torch.cuda.memory_stats` has for them."""
    check_device(device)
    allocated = peak = reserved = peak_reserved = 0
    if context := _context():
        with context.lock:
            allocator = context.allocator
            allocator.collect()
            allocated, peak = allocator.allocated, allocator.peak
            reserved, peak_reserved = allocator.reserved, allocator.peak_reserved
    return {
        "active_bytes.all.current": allocated,
        "active_bytes.all.peak": peak,
        "allocated_bytes.all.current": allocated,
        "allocated_bytes.all.peak": peak,
        "reserved_bytes.all.current": reserved,
        "reserved_bytes.all.peak": peak_reserved,
    }


def memory_allocated(device: _Device = None) -> int:
    """Returns the bytes held by tensors and packed weights."""
    return memory_stats(device)["allocated_bytes.all.current"]


def max_memory_allocated(device: _Device = None) -> int:
    return memory_stats(device)["allocated_bytes.all.peak"]


def memory_reserved(device: _Device = None) -> int:
    """Returns the bytes that the allocator holds, in use or cached."""
    return memory_stats(device)["reserved_bytes.all.current"]


def max_memory_reserved(device: _Device = None) -> int:
    return memory_stats(device)["reserved_bytes.all.peak"]


def reset_peak_memory_stats(device: _Device = None) -> None:
    check_device(device)
    if context := _context():
        with context.lock:
            allocator = context.allocator
            allocator.collect()
            allocator.peak, allocator.peak_reserved = allocator.allocated, allocator.reserved


def mem_get_info(device: _Device = None) -> tuple[int, int]:
    """Returns the device's free and total bytes. As in CUDA, memory that our allocator has cached is not free."""
    check_device(device)
    context = runtime.context()
    return context.available_memory(), context.adapter.total_memory


def manual_seed(seed: int) -> None:
    """Seeds the CPU's default generator, from which the device's random numbers come too."""
    torch.default_generator.manual_seed(int(seed))


manual_seed_all = manual_seed


def get_rng_state(device: _Device = None) -> torch.Tensor:
    check_device(device)
    return torch.get_rng_state()


def set_rng_state(new_state: torch.Tensor, device: _Device = None) -> None:
    check_device(device)
    torch.set_rng_state(new_state)


# torch calls the functions below on the PrivateUse1 device.
def _is_in_bad_fork() -> bool:
    return False


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]
