"""Launches that are recorded once, in a secondary command buffer, and run any number of times."""

from collections import deque
from collections.abc import Sequence

import vulkan as vk
from vulkan import ffi, lib

from torch_vkops.runtime import api, commands
from torch_vkops.runtime.commands import Command
from torch_vkops.runtime.stream import Stream


class Recording:
    """The function of a command that runs them. Whatever holds that command keeps the recording alive."""

    buffer: api.Handle

    def __init__(self, pool: api.Handle, stream: Stream, dead: deque[tuple[int, api.Handle]]) -> None:
        self._pool, self._stream, self._dead = pool, stream, dead

    def __call__(self, primary: api.Handle) -> None:
        lib.vkCmdExecuteCommands(primary, 1, [self.buffer])

    def __del__(self) -> None:
        self._dead.append((self._stream.epoch, self._pool))  # the device may still be running it


class Recorder:
    """Not thread-safe: the context's lock guards it."""

    def __init__(self, device: api.Handle, family: int, stream: Stream) -> None:
        self._device, self._family, self._stream = device, family, stream
        self._dead: deque[tuple[int, api.Handle]] = deque()

    def record(self, sequence: Sequence[Command | None]) -> Command:
        """None stands for a barrier."""
        self.release()
        return api.retrying(self._record, sequence)

    def release(self) -> None:
        """Frees the recordings that have died, each when the device has finished with it."""
        for dead in list(self._dead):
            self._stream.wait(dead[0])
            if dead in self._dead:  # a finalizer may have freed it meanwhile
                self._dead.remove(dead)
                lib.vkDestroyCommandPool(self._device, dead[1], ffi.NULL)

    def _record(self, sequence: Sequence[Command | None]) -> Command:
        pool_info = vk.VkCommandPoolCreateInfo(queueFamilyIndex=self._family)
        pool = api.create("VkCommandPool", lib.vkCreateCommandPool, self._device, pool_info)
        recording = Recording(pool, self._stream, self._dead)
        recording.buffer = commands.allocate(self._device, pool, vk.VK_COMMAND_BUFFER_LEVEL_SECONDARY)
        commands.record(recording.buffer, (command or commands.LAUNCH_BARRIER for command in sequence))
        return recording, ()
