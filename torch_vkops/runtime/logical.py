"""An open device with its allocator, stream, staging and pipelines."""

import atexit
import contextlib
import functools
import os
import threading
from collections.abc import Callable, Sequence

from torch_vkops.errors import AllocationError, VulkanError
from torch_vkops.runtime import blocks
from torch_vkops.runtime.adapters import Adapter
from torch_vkops.runtime.allocator import ALIGNMENT, Allocator, Buffer
from torch_vkops.runtime.faults import Faults
from torch_vkops.runtime.loader import Instance
from torch_vkops.runtime.physical import DEVICE_LOCAL, HOST_CACHED, HOST_COHERENT
from torch_vkops.runtime.pipelines import Pipelines
from torch_vkops.runtime.queue import Queue
from torch_vkops.runtime.recording import Recorder
from torch_vkops.runtime.staging import Staging
from torch_vkops.runtime.stream import Stream
from torch_vkops.runtime.timestamps import Timestamps

_SPARE_BYTES = 128 << 20
# A wait spins before it sleeps, which adds 30 microseconds and slows the code after it. Spinning takes power or
# cores from a device that shares them with the host.
_SPIN_SECONDS, _DISCRETE_SPIN_SECONDS = 300e-6, 20e-3


class Context:
    """Hold `lock` to use `allocator`, `stream`, `staging`, `recorder` or timestamps; these methods take it."""

    def __init__(self, instance: Instance, adapter: Adapter) -> None:
        self.adapter, self.limits = adapter, adapter.limits
        self.lock = threading.RLock()
        self._physical = physical = instance.devices[adapter.index]
        self._device = physical.open(adapter.limits)
        assert physical.family is not None
        spin_seconds = _DISCRETE_SPIN_SECONDS if adapter.kind == "discrete" else _SPIN_SECONDS
        self.stream = Stream(
            Queue(self._device, physical.family, spin_seconds, instance.raise_reports), instance.raise_reports
        )
        self.pipelines = Pipelines(self._device, adapter, self.stream, instance.raise_reports)
        self.recorder = Recorder(self._device, physical.family, self.stream)
        self.allocator = self._allocator(DEVICE_LOCAL | HOST_CACHED if adapter.unified_memory else DEVICE_LOCAL)
        host = self._allocator(HOST_CACHED, HOST_COHERENT)
        self.staging = Staging(self.stream, functools.partial(host.allocate, exact=True))
        # Shaders point a load here when it falls outside its tensor. It has a block of its own, outside the statistics.
        self.zeros = self._allocator(DEVICE_LOCAL).allocate(ALIGNMENT, exact=True)
        self.staging.upload(
            self.zeros, 0, ALIGNMENT, lambda memory, _: memory.__setitem__(slice(None), bytes(ALIGNMENT))
        )
        self.faults = Faults(host.allocate(ALIGNMENT, exact=True), self.stream.synchronize)
        self.fixed_addresses = (self.faults.address, self.zeros.address)  # of a plan's negative slots
        atexit.register(self._finish, os.getpid())

    def allocate(self, nbytes: int) -> Buffer:
        """Empties the cache and tries again before it raises `AllocationError`."""
        with self.lock:
            if reused := self.allocator.reuse(nbytes):
                return reused
            if nbytes <= self.adapter.max_allocation:
                with contextlib.suppress(AllocationError):
                    reserved = self.allocator.reserved
                    buffer = self.allocator.allocate(nbytes)
                    # Growing tensors leave ever larger blocks behind, and on shared memory no driver ever refuses.
                    if self.allocator.reserved > max(reserved, 2 * self.allocator.peak + _SPARE_BYTES):
                        self.empty_cache()
                    return buffer
                self.empty_cache()
                with contextlib.suppress(AllocationError):
                    return self.allocator.allocate(nbytes, exact=True)
            raise AllocationError(
                f"Vulkan is out of memory: tried to allocate {nbytes:,} bytes on {self.adapter.name}, which has "
                f"{self.adapter.total_memory:,} and allows {self.adapter.max_allocation:,} in one piece; "
                f"{self.allocator.allocated:,} are allocated and {self.allocator.reserved:,} reserved."
            )

    def synchronize(self) -> None:
        with self.lock:
            self.stream.synchronize()
            self.faults.check()

    def empty_cache(self) -> None:
        with self.lock:
            self.allocator.release(self.stream.wait)

    def timestamps(self) -> Timestamps:
        period = self._physical.properties.limits.timestampPeriod
        return Timestamps(self._device, self.stream, self._physical.timestamp_bits, period)

    def time_us(self, bodies: Sequence[Callable[[], object]], repeats: int) -> list[float]:
        """The device time of one call of each body, from `repeats` calls that do not overlap, all in one batch."""
        with self.lock:
            clock = self.timestamps()
            self.stream.flush()
            self.stream.held = True
            try:
                clock.mark()
                for body in bodies:
                    for repeat in range(repeats):
                        if repeat:
                            self.stream.barrier()
                        body()
                    clock.mark()
            finally:
                self.stream.held = False
                moments = clock.take()
        return [(moments[i + 1] - moments[i]) / repeats for i in range(len(bodies))]

    def _allocator(self, *preferences: int) -> Allocator:
        device, types = self._device, self._physical.memory_types
        return Allocator(
            lambda size: blocks.create(device, types, size, preferences), functools.partial(blocks.destroy, device)
        )

    def _finish(self, pid: int) -> None:
        """Drivers crash if they are unloaded while they work. The rest is left to the operating system."""
        if os.getpid() == pid:
            with contextlib.suppress(VulkanError):
                with self.lock:
                    self.stream.synchronize()
                self.pipelines.save()
