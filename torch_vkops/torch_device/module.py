"""`torch.vulkan`: the counterpart of `torch.cuda`. A process has one Vulkan device, whose index is 0."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from torch_vkops import runtime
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
    "device_count",
    "empty_cache",
    "get_device_name",
    "get_device_properties",
    "is_available",
    "is_initialized",
    "max_memory_allocated",
    "memory_allocated",
    "memory_reserved",
    "reset_peak_memory_stats",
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

    def __new__(cls, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False) -> Event:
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
    """Gives cached memory that no tensor uses back to the driver."""
    if context := _context():
        context.empty_cache()


def _statistics(device: _Device, reset_peak: bool = False) -> tuple[int, int, int]:
    """Returns the bytes allocated, the peak bytes allocated and the bytes reserved."""
    check_device(device)
    context = _context()
    if context is None:
        return 0, 0, 0
    with context.lock:
        allocator = context.allocator
        allocator.collect()
        if reset_peak:
            allocator.peak = allocator.allocated
        return allocator.allocated, allocator.peak, allocator.reserved


def memory_allocated(device: _Device = None) -> int:
    """Returns the bytes held by tensors and packed weights."""
    return _statistics(device)[0]


def max_memory_allocated(device: _Device = None) -> int:
    return _statistics(device)[1]


def memory_reserved(device: _Device = None) -> int:
    """Returns the bytes that the allocator holds, in use or cached."""
    return _statistics(device)[2]


def reset_peak_memory_stats(device: _Device = None) -> None:
    _statistics(device, reset_peak=True)


# torch calls the functions below on the PrivateUse1 device. Random numbers come from the CPU's generator, which torch
# seeds itself.
def _is_in_bad_fork() -> bool:
    return False


def manual_seed_all(seed: int) -> None:
    pass


def get_rng_state(device: _Device = None) -> torch.Tensor:
    return torch.get_rng_state()


def set_rng_state(state: torch.Tensor, device: _Device = None) -> None:
    torch.set_rng_state(state)
