"""Records launches once into a secondary command buffer, which can then run any number of times."""

import functools
import weakref
from collections.abc import Sequence

import vulkan as vk
from vulkan import ffi, lib

from torch_vkops.runtime import api, commands
from torch_vkops.runtime.commands import Command, Recording
from torch_vkops.runtime.stream import CommandStream


class Recorder:
    """Creates `Recording`s, each with its own command pool. Not thread-safe: hold the context's lock."""

    def __init__(self, device: api.Handle, family: int, stream: CommandStream) -> None:
        self._device, self._family, self._stream = device, family, stream

    def record(self, sequence: Sequence[Command | None]) -> Command:
        """Records `sequence`, in which None means a barrier, and returns one command that runs it."""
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
