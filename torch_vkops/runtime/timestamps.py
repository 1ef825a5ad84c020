"""Device timestamps, placed in the stream."""

import time

import vulkan as vk
from vulkan import ffi, lib

from torch_vkops.runtime import api
from torch_vkops.runtime.stream import Stream

_POOL = 512


class Timestamps:
    """A list of moments on the device's clock. Not thread-safe: the context's lock guards it.

    A queue that has no clock is waited for at each moment and timed by the host, which adds the time of a submission.
    """

    def __init__(self, device: api.Handle, stream: Stream, valid_bits: int, period_ns: float) -> None:
        self._device, self._stream = device, stream
        self._mask, self._period_us = (1 << valid_bits) - 1, period_ns / 1e3
        self._pools: list[api.Handle] = []
        self._count = 0
        self._host_seconds: list[float] = []

    def mark(self) -> None:
        """Adds the moment at which all earlier commands have finished. Later launches do not overlap them."""
        if not self._mask:
            self._stream.synchronize()
            self._host_seconds.append(time.perf_counter())
            return
        if self._count % _POOL == 0:
            info = vk.VkQueryPoolCreateInfo(queryType=vk.VK_QUERY_TYPE_TIMESTAMP, queryCount=_POOL)
            self._pools.append(api.create("VkQueryPool", lib.vkCreateQueryPool, self._device, info))
            self._stream.add((lib.vkCmdResetQueryPool, (self._pools[-1], 0, _POOL)))
        self._stream.barrier()
        query = vk.VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, self._pools[-1], self._count % _POOL
        self._stream.add((lib.vkCmdWriteTimestamp, query))
        self._count += 1

    def take(self) -> list[float]:
        """Waits for the device, and returns and forgets the moments, in microseconds from the first."""
        self._stream.synchronize()
        if not self._mask:
            seconds, self._host_seconds = self._host_seconds, []
            return [(moment - seconds[0]) * 1e6 for moment in seconds]
        ticks: list[int] = []
        flags = vk.VK_QUERY_RESULT_64_BIT | vk.VK_QUERY_RESULT_WAIT_BIT
        for pool in self._pools:
            part = ffi.new("uint64_t[]", min(_POOL, self._count - len(ticks)))
            result = lib.vkGetQueryPoolResults(self._device, pool, 0, len(part), 8 * len(part), part, 8, flags)
            api.check(result, "vkGetQueryPoolResults")
            lib.vkDestroyQueryPool(self._device, pool, ffi.NULL)
            ticks.extend(part)
        self._pools, self._count = [], 0
        return [((tick - ticks[0]) & self._mask) * self._period_us for tick in ticks]
