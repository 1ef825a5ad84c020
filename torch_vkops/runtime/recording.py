"""Launches that are recorded once, in a secondary command buffer, and run any number of times."""

import functools
import weakref
from collections.abc import Sequence

import vulkan as vk
from vulkan import ffi, lib

from torch_vkops.runtime import api, commands
from torch_vkops.runtime.commands import Command, Recording
from torch_vkops.runtime.stream import CommandStream


class Recorder:
    """Not thread-safe: the context's lock guards it."""

    def __init__(self, device: api.Handle, family: int, stream: CommandStream) -> None:
        self._device, self._family, self._stream = device, family, stream

    def record(self, sequence: Sequence[Command | None]) -> Command:
        """None stands for a barrier."""
        self._stream.destroy_dead()
        return api.retrying(self._record, sequence)

    def _record(self, sequence: Sequence[Command | None]) -> Command:
        pool_info = vk.VkCommandPoolCreateInfo(queueFamilyIndex=self._family)
        pool = api.create("VkCommandPool", lib.vkCreateCommandPool, self._device, pool_info)
        recording = Recording([command or commands.LAUNCH_BARRIER for command in sequence])
        destroy = functools.partial(lib.vkDestroyCommandPool, self._device, pool, ffi.NULL)
        weakref.finalize(recording, self._stream.destroy_later, destroy).atexit = False
        recording.buffer = commands.allocate(self._device, pool, vk.VK_COMMAND_BUFFER_LEVEL_SECONDARY)
        commands.record(recording.buffer, recording.commands)
        return recording, ()
