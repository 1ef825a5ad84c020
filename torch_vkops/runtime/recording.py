"""Launches that are recorded once, in a secondary command buffer, and run any number of times."""

from collections import deque
from collections.abc import Sequence

import vulkan as vk
from vulkan import ffi, lib

from torch_vkops.runtime import api
from torch_vkops.runtime.stream import LAUNCH_BARRIER, Stream

Command = tuple[api.Handle, bytes, tuple[int, int]] | None  # a pipeline, its arguments and its groups; or a barrier


class Recording:
    """Pass `commands` to `Stream.execute`."""

    def __init__(self, pool: api.Handle, commands: api.Handle, stream: Stream, dead: deque) -> None:
        self._pool, self.commands, self._stream, self._dead = pool, commands, stream, dead

    def __del__(self) -> None:
        self._dead.append((self._stream.epoch, self._pool))  # the device may still be running it


class Recorder:
    """Not thread-safe: the context's lock guards it."""

    def __init__(self, device: api.Handle, family: int, layout: api.Handle, stream: Stream) -> None:
        self._device, self._family, self._layout, self._stream = device, family, layout, stream
        self._dead: deque[tuple[int, api.Handle]] = deque()

    def record(self, sequence: Sequence[Command]) -> Recording:
        while self._dead:
            self._stream.wait(self._dead[0][0])
            lib.vkDestroyCommandPool(self._device, self._dead.popleft()[1], ffi.NULL)
        pool_info = vk.VkCommandPoolCreateInfo(queueFamilyIndex=self._family)
        pool = api.create("VkCommandPool", lib.vkCreateCommandPool, self._device, pool_info)
        info = vk.VkCommandBufferAllocateInfo(
            commandPool=pool, level=vk.VK_COMMAND_BUFFER_LEVEL_SECONDARY, commandBufferCount=1
        )
        made = ffi.new("VkCommandBuffer*")
        result = lib.vkAllocateCommandBuffers(self._device, ffi.addressof(info), made)
        recording = Recording(pool, commands := made[0], self._stream, self._dead)
        api.check(result, "vkAllocateCommandBuffers")
        inherited = vk.VkCommandBufferInheritanceInfo()
        begin = vk.VkCommandBufferBeginInfo(
            flags=vk.VK_COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT, pInheritanceInfo=inherited
        )
        api.check(lib.vkBeginCommandBuffer(commands, ffi.addressof(begin)), "vkBeginCommandBuffer")
        for command in sequence:
            if command is None:
                lib.vkCmdPipelineBarrier(commands, *LAUNCH_BARRIER)
                continue
            pipeline, arguments, groups = command
            lib.vkCmdBindPipeline(commands, vk.VK_PIPELINE_BIND_POINT_COMPUTE, pipeline)
            lib.vkCmdPushConstants(commands, self._layout, vk.VK_SHADER_STAGE_COMPUTE_BIT, 0, len(arguments), arguments)
            lib.vkCmdDispatch(commands, *groups, 1)
        api.check(lib.vkEndCommandBuffer(commands), "vkEndCommandBuffer")
        return recording
