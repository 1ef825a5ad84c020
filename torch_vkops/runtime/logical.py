"""`Context`: the open device, with its allocator, stream, staging buffers and pipelines."""

import contextlib
import functools
import gc
from collections.abc import Callable, Sequence

from torch_vkops import errors
from torch_vkops.errors import AllocationError
from torch_vkops.runtime import api, blocks, readback
from torch_vkops.runtime.adapters import Adapter, Recipe
from torch_vkops.runtime.allocator import ALIGNMENT, Allocator, Block, Buffer
from torch_vkops.runtime.commands import Launcher
from torch_vkops.runtime.events import Events
from torch_vkops.runtime.faults import Faults
from torch_vkops.runtime.loader import Instance
from torch_vkops.runtime.pacing import Pace
from torch_vkops.runtime.physical import DEVICE_LOCAL, HOST_CACHED, HOST_COHERENT
from torch_vkops.runtime.pipelines import Pipelines
from torch_vkops.runtime.queue import Queue
from torch_vkops.runtime.recording import Recorder
from torch_vkops.runtime.staging import Staging
from torch_vkops.runtime.stream import CommandStream
from torch_vkops.runtime.timestamps import Timestamps

_SPARE_BYTES = 128 << 20  # free blocks are released once reserved memory exceeds twice the peak use by this much
# How long a wait spins before it sleeps. Sleeping adds 30 microseconds and slows the host code that follows, but
# spinning takes power or cores from a device that shares them with the host.
_SPIN_SECONDS, _DISCRETE_SPIN_SECONDS = 300e-6, 20e-3


class Context:
    """Owns the logical device and everything created on it.

    Hold `lock` to use `allocator`, `stream`, `recorder` or a `Timestamps`. The methods here take it as needed.
    """

    def __init__(self, instance: Instance, adapter: Adapter) -> None:
        self.adapter, self.limits = adapter, adapter.limits
        self._physical = physical = instance.devices[adapter.index]
        self._device = physical.open(adapter.limits)
        assert physical.family is not None
        spin_seconds = _DISCRETE_SPIN_SECONDS if adapter.kind == "discrete" else _SPIN_SECONDS
        self.pace = Pace(adapter.kind)
        self._queue = Queue(self._device, physical.family, self.pace, spin_seconds, instance.raise_reports)
        self.stream = CommandStream(self._queue, adapter.limits.compute_units, instance.raise_reports)
        self.lock, self._relieving = self.stream.lock, False
        self.pipelines = Pipelines(self._device, adapter, self.stream, instance.raise_reports)
        self.recorder = Recorder(self._device, physical.family, self.stream)
        period = physical.properties.limits.timestampPeriod
        self.events = Events(self._device, self.stream, physical.timestamp_bits, period)
        self.allocator = self._allocator(DEVICE_LOCAL | HOST_CACHED if adapter.unified_memory else DEVICE_LOCAL)
        self._host = self._allocator(HOST_CACHED, HOST_COHERENT)
        self._readback = self._allocator(readback.CACHED, HOST_COHERENT)  # stays empty unless `readback.is_needed`
        self._mapped = self._allocator(HOST_CACHED, HOST_COHERENT)
        self.staging = self._staging()
        # Shaders redirect out-of-bounds loads here. A separate allocator keeps it out of the memory statistics.
        self.zeros = self._allocator(DEVICE_LOCAL).allocate(ALIGNMENT, exact=True)
        self.staging.upload(
            self.zeros, 0, ALIGNMENT, lambda memory, _: memory.__setitem__(slice(None), bytes(ALIGNMENT))
        )
        self.faults = Faults(self.stream, self._allocate_host)

    def allocate(self, nbytes: int) -> Buffer:
        """Allocates device memory. If there is none, empties the caches and retries before it raises."""
        with self.lock:
            if reused := self.allocator.reuse(nbytes):
                return reused
            if nbytes > self.adapter.max_allocation:
                raise errors.OutOfMemoryError(
                    f"Vulkan is out of memory: tried to allocate {nbytes:,} bytes. {self.usage()}"
                )
            with contextlib.suppress(AllocationError):
                reserved = self.allocator.reserved
                buffer = self.allocator.allocate(nbytes)
                # Trim the cache: growing tensors leave ever larger blocks, and on shared memory no driver refuses one.
                if self.allocator.reserved > max(reserved, 2 * self.allocator.peak + _SPARE_BYTES):
                    self.allocator.release(self.stream.wait)
                return buffer
            return api.retrying(self._allocate_exact, self.allocator, nbytes)

    def allocate_mapped(self, nbytes: int) -> Buffer:
        """Allocates host memory for a shader to write, which the host can then read without a copy on the device.

        It has its own allocator, so that a result which is freed before it is written cannot land in a fault report.
        """
        with self.lock:
            return api.retrying(self._mapped.allocate, nbytes)

    def launchers(self, recipe: Recipe, shader: str, divisible: bool) -> Callable[..., Launcher]:
        """Returns a function that makes a `Launcher` for `recipe`, from its `pack`, `groups`, work and `values`."""
        pipeline, layout, cost = self.pipelines.get(recipe, shader), self.pipelines.layout, self.pace.costs[shader]
        return lambda pack, groups, work, values: Launcher(
            pipeline, layout, pack, groups, ((cost, work),), divisible, values
        )

    def usage(self) -> str:
        """Describes the memory in use, for out-of-memory errors."""
        return (
            f"{self.adapter.name} has {self.adapter.total_memory:,} bytes and allows {self.adapter.max_allocation:,} "
            f"in one piece; {self.allocator.allocated:,} are allocated and {self.allocator.reserved:,} reserved."
        )

    def available_memory(self) -> int:
        """Returns the bytes that the driver could still give us. Only a driver with budgets counts other processes."""
        unused, unreserved = self._physical.unused_budget(), self.adapter.total_memory - self.allocator.reserved
        return max(0, unreserved if unused is None else min(unused, unreserved))

    def synchronize(self) -> None:
        """Waits for all queued work, and raises if one of this thread's calls has failed."""
        self.stream.synchronize()
        self.faults.check()

    def empty_cache(self) -> None:
        """Waits for all queued work, and gives unused memory back to the driver."""
        self.stream.synchronize()  # outside the lock, so that other threads need not wait too
        with self.lock:
            self._release()

    def free_memory(self) -> None:
        """Frees as much memory as possible: unreachable tensors, packed copies, command buffers, free blocks."""
        with self.lock:
            if self._relieving:  # freeing may have to submit, and that may fail too
                return
            try:
                self._relieving = True
                gc.collect()
                for buffer in self.allocator.buffers():
                    buffer.packed = None
                with contextlib.suppress(errors.OutOfMemoryError):
                    self.stream.wait(self._queue.submitted)
                    self._queue.release()
                    self._release()
            finally:
                self._relieving = False

    def finish(self) -> None:
        """Waits for the device and saves the pipeline cache, at shutdown.

        Drivers crash if they are unloaded with work running. Freeing resources is left to the operating system.
        """
        self._queue.synchronous = True  # for exit handlers that are yet to run
        self._queue.wait(self._queue.submitted)
        self.pipelines.save()

    def timestamps(self) -> Timestamps:
        period = self._physical.properties.limits.timestampPeriod
        return Timestamps(self._device, self.stream, self._physical.timestamp_bits, period)

    def time_us(self, bodies: Sequence[Callable[[], object]], repeats: int) -> list[float]:
        """Returns the device time of one call of each body, in microseconds.

        Each is the mean of `repeats` calls with barriers between them. All the calls go into one batch.
        """
        with self.lock:
            clock = self.timestamps()
            self.stream.flush()
            held = self.stream.held
            try:
                self.stream.held = True
                clock.mark()
                for body in bodies:
                    for repeat in range(repeats):
                        if repeat:
                            self.stream.barrier()
                        body()
                    clock.mark()
            finally:
                self.stream.held = held
                moments = clock.take()
        return [(moments[i + 1] - moments[i]) / repeats for i in range(len(bodies))]

    def _allocator(self, *preferences: int) -> Allocator:
        """Creates an allocator whose blocks have the first available property flags in `preferences`.

        A new block goes to a heap that has budget left. If none has, the free blocks are released before a large one.
        """
        device, physical, types = self._device, self._physical, self._physical.memory_types
        heaps = blocks.heaps(types, preferences)

        def make_room(size: int) -> None:
            if heaps <= physical.crowded_heaps(size):
                self._release_blocks()

        def create(size: int) -> Block:
            return blocks.create(
                device, types, size, preferences, physical.crowded_heaps(size) if len(heaps) > 1 else ()
            )

        return Allocator(create, functools.partial(blocks.destroy, device), make_room)

    def _staging(self) -> Staging:
        allocate = functools.partial(api.retrying, self._allocate_exact)
        coherent, cached = functools.partial(allocate, self._host), functools.partial(allocate, self._readback)
        if readback.is_needed(self._physical.memory_types):
            return readback.NonCoherentStaging(self._device, self.stream, coherent, cached)
        return Staging(self.stream, coherent)

    def _allocate_exact(self, allocator: Allocator, nbytes: int) -> Buffer:
        """Allocates without rounding up a new block's size, and adds the size to any error."""
        try:
            with self.lock:
                return allocator.allocate(nbytes, exact=True)
        except AllocationError as error:
            raise AllocationError(f"tried to allocate {nbytes:,} bytes, and {error}") from None

    def _allocate_host(self, nbytes: int) -> Buffer:
        return api.retrying(self._host.allocate, nbytes)

    def _release(self) -> None:
        self.staging.release()
        self._release_blocks()
        self.stream.destroy_dead()

    def _release_blocks(self) -> None:
        for allocator in (self.allocator, self._host, self._readback, self._mapped):
            allocator.release(self.stream.wait)
