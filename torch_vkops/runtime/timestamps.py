"""Measures device time with timestamp queries in the stream."""

import functools
import time

import vulkan as vk
from vulkan import ffi, lib

from torch_vkops.errors import VulkanError
from torch_vkops.runtime import api
from torch_vkops.runtime.stream import CommandStream

_POOL = 512  # queries in one pool
_LATE_SECONDS, _POLL_SECONDS = 2.0, 1e-4  # how long a timestamp may lag behind its batch, and how often to look


def new_pool(device: api.Handle, count: int) -> api.Handle:
    info = vk.VkQueryPoolCreateInfo(queryType=vk.VK_QUERY_TYPE_TIMESTAMP, queryCount=count)
    return api.retrying(api.create, "VkQueryPool", lib.vkCreateQueryPool, device, info)


def reset(stream: CommandStream, pool: api.Handle, count: int) -> None:
    stream.add((lib.vkCmdResetQueryPool, (pool, 0, count)))


def write(stream: CommandStream, pool: api.Handle, index: int) -> None:
    """Adds a command that writes a timestamp once all earlier commands have finished."""
    stream.barrier()
    stream.add((lib.vkCmdWriteTimestamp, (vk.VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, pool, index)))


def read(device: api.Handle, pool: api.Handle, count: int, all_written: bool = True) -> list[int]:
    """Returns the first `count` timestamps of a pool, in ticks, once their batches have finished.

    MoltenVK makes them available a little after it signals the semaphore, so this waits for them if `all_written`. It
    polls, since Ctrl-C could not end a wait in the driver.
    """
    ticks = ffi.new("uint64_t[]", count)
    arguments = device, pool, 0, count, 8 * count, ticks, 8, vk.VK_QUERY_RESULT_64_BIT

    def fetch() -> int:
        api.check(result := lib.vkGetQueryPoolResults(*arguments), "vkGetQueryPoolResults")
        return result

    deadline = time.perf_counter() + _LATE_SECONDS
    while api.retrying(fetch) == vk.VK_NOT_READY and all_written:
        if time.perf_counter() > deadline:
            raise VulkanError("the driver has finished a batch, but does not return its timestamps")
        time.sleep(_POLL_SECONDS)
    return list(ticks)


class Timestamps:
    """Collects a series of device timestamps. Not thread-safe: hold the context's lock.

    If the queue does not support timestamps, each mark waits for the device and reads the host's clock, so the times
    include the latency of a submit.
    """

    def __init__(self, device: api.Handle, stream: CommandStream, valid_bits: int, period_ns: float) -> None:
        self._device, self._stream = device, stream
        self._mask, self._period_us = (1 << valid_bits) - 1, period_ns / 1e3
        self._pools: list[api.Handle] = []
        self._count = self._written = 0  # they differ if Ctrl-C has interrupted a mark
        self._host_seconds: list[float] = []

    def mark(self) -> None:
        """Adds a timestamp for when all earlier commands have finished. Later launches do not overlap those."""
        if not self._mask:
            self._stream.synchronize()
            self._host_seconds.append(time.perf_counter())
            return
        index = self._count
        self._count += 1
        while len(self._pools) <= index // _POOL:
            pool = new_pool(self._device, _POOL)
            reset(self._stream, pool, _POOL)
            self._pools.append(pool)
        write(self._stream, self._pools[index // _POOL], index % _POOL)
        self._written += 1

    def take(self) -> list[float]:
        """Waits for the device, then returns and clears the timestamps, in microseconds since the first."""
        if not self._mask:
            self._stream.synchronize()
            seconds, self._host_seconds = self._host_seconds, []
            return [(moment - seconds[0]) * 1e6 for moment in seconds]
        pools, count, all_written = self._pools, self._count, self._written == self._count
        self._pools, self._count, self._written = [], 0, 0
        ticks: list[int] = []
        try:
            self._stream.synchronize()
            for pool in pools:
                ticks += read(self._device, pool, min(_POOL, count - len(ticks)), all_written)
        finally:
            for pool in pools:
                self._stream.destroy_later(functools.partial(lib.vkDestroyQueryPool, self._device, pool, ffi.NULL))
        self._stream.destroy_dead()
        return [((tick - ticks[0]) & self._mask) * self._period_us for tick in ticks]
