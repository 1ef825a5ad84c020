"""Submits batches of commands, and waits for them. A batch signals a timeline semaphore with its number.

A loop over a model makes the same batches again and again, addresses included, so their command buffers are kept.
That spares the host four calls into the driver for each launch.
"""

import time
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import vulkan as vk
from vulkan import ffi, lib

from torch_vkops.errors import VulkanError
from torch_vkops.runtime import api, commands
from torch_vkops.runtime.commands import Command

_BATCHES_KEPT = 128
_MAX_IN_FLIGHT = 64
_WAIT_SLICE_NS = 100_000_000  # Python sees Ctrl-C between slices


@dataclass(slots=True)
class _CommandBuffer:
    handle: api.Handle
    number: int = 0  # of its last batch


class Queue:
    """Not thread-safe: the context's lock guards it."""

    def __init__(self, device: api.Handle, family: int, spin_seconds: float, validate: Callable[[], None]) -> None:
        self._device, self._spin_seconds, self._validate = device, spin_seconds, validate
        queue = ffi.new("VkQueue*")
        lib.vkGetDeviceQueue(device, family, 0, queue)
        self._queue = queue[0]
        resettable = vk.VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT
        pool_info = vk.VkCommandPoolCreateInfo(flags=resettable, queueFamilyIndex=family)
        self._pool = api.create("VkCommandPool", lib.vkCreateCommandPool, device, pool_info)
        timeline = vk.VkSemaphoreTypeCreateInfo(semaphoreType=vk.VK_SEMAPHORE_TYPE_TIMELINE)
        semaphore_info = vk.VkSemaphoreCreateInfo(pNext=timeline)
        self._semaphore = api.create("VkSemaphore", lib.vkCreateSemaphore, device, semaphore_info)
        self._signal = vk.VkTimelineSemaphoreSubmitInfo(pSignalSemaphoreValues=[0])
        self._submit = vk.VkSubmitInfo(
            pNext=self._signal, pCommandBuffers=[ffi.NULL], pSignalSemaphores=[self._semaphore]
        )
        self._submit_arguments = [self._queue], [1], [ffi.addressof(self._submit)], [ffi.NULL]
        self._await = vk.VkSemaphoreWaitInfo(pSemaphores=[self._semaphore], pValues=[0])
        self._counter = ffi.new("uint64_t*")
        self._kept: OrderedDict[tuple[Command, ...], _CommandBuffer] = OrderedDict()
        self._spent: deque[_CommandBuffer] = deque()
        self._recent: deque[int] = deque(maxlen=_MAX_IN_FLIGHT)
        self.submitted = self.finished = 0
        self.failure = ""

    def submit(self, batch: Sequence[Command], number: int, repeatable: bool, result: list[int]) -> None:
        """If Ctrl-C interrupts this, call it again with the same arguments. `result` starts empty."""
        if not result:
            if len(self._recent) == _MAX_IN_FLIGHT:
                self.wait(self._recent[0])
            self._submit.pCommandBuffers[0] = self._recorded(batch, number, repeatable).handle
            self._signal.pSignalSemaphoreValues[0] = number
            # `extend` makes the call and notes its result in one step, which no signal handler can come between.
            result.extend(map(lib.vkQueueSubmit, *self._submit_arguments))
        self._check(result[0], "vkQueueSubmit")
        self.submitted = number
        self._recent.append(number)

    def wait(self, number: int) -> None:
        """For a batch that has been submitted."""
        if number <= self.finished:
            return
        deadline = time.perf_counter() + self._spin_seconds
        while self._poll() < number:
            if time.perf_counter() > deadline:
                self._await.pValues[0] = number
                result = lib.vkWaitSemaphores(self._device, ffi.addressof(self._await), _WAIT_SLICE_NS)
                self._check(result, "vkWaitSemaphores")
        self._validate()

    def _recorded(self, batch: Sequence[Command], number: int, repeatable: bool) -> _CommandBuffer:
        key = tuple(batch) if repeatable else ()
        buffer = self._kept.pop(key, None)
        if buffer is None:
            buffer = self._idle()
            commands.record(buffer.handle, batch)
        buffer.number = number
        if not repeatable:
            self._spent.append(buffer)
            return buffer
        self._kept[key] = buffer
        if len(self._kept) > _BATCHES_KEPT:
            self._spent.append(self._kept.popitem(last=False)[1])
        return buffer

    def _idle(self) -> _CommandBuffer:
        if self._spent and (self._spent[0].number <= self.finished or self._spent[0].number <= self._poll()):
            return self._spent.popleft()
        return _CommandBuffer(commands.allocate(self._device, self._pool, vk.VK_COMMAND_BUFFER_LEVEL_PRIMARY))

    def _poll(self) -> int:
        self._check(lib.vkGetSemaphoreCounterValue(self._device, self._semaphore, self._counter), "waiting")
        self.finished = min(self._counter[0], self.submitted)
        return self.finished

    def _check(self, result: int, call: str) -> None:
        """After a failed submit or wait nothing on the device can be trusted, so every later call fails too."""
        if result < 0:
            try:
                api.check(result, call)
            except VulkanError as error:
                self.failure = f"the Vulkan device is lost and its tensors with it ({error}); restart the process"
                raise VulkanError(self.failure) from None
