"""Commands as plain data: a function, and the arguments that it takes after the command buffer."""

from collections.abc import Callable, Iterable
from typing import Any

import vulkan as vk
from vulkan import ffi, lib

from torch_vkops.runtime import api
from torch_vkops.runtime.allocator import Block

Command = tuple[Callable[..., object], tuple[Any, ...]]

_COMPUTE = vk.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT
_DEVICE_STAGES = _COMPUTE | vk.VK_PIPELINE_STAGE_TRANSFER_BIT
_ALL_STAGES = _DEVICE_STAGES | vk.VK_PIPELINE_STAGE_HOST_BIT
_SHADER_ACCESS = vk.VK_ACCESS_SHADER_READ_BIT | vk.VK_ACCESS_SHADER_WRITE_BIT
_TRANSFER_ACCESS = vk.VK_ACCESS_TRANSFER_READ_BIT | vk.VK_ACCESS_TRANSFER_WRITE_BIT
_BETWEEN_LAUNCHES = vk.VkMemoryBarrier(srcAccessMask=vk.VK_ACCESS_SHADER_WRITE_BIT, dstAccessMask=_SHADER_ACCESS)
_BETWEEN_ANYTHING = vk.VkMemoryBarrier(
    srcAccessMask=vk.VK_ACCESS_SHADER_WRITE_BIT | vk.VK_ACCESS_TRANSFER_WRITE_BIT,
    dstAccessMask=_SHADER_ACCESS | _TRANSFER_ACCESS | vk.VK_ACCESS_HOST_READ_BIT | vk.VK_ACCESS_HOST_WRITE_BIT,
)
_BIND_POINT, _STAGE = vk.VK_PIPELINE_BIND_POINT_COMPUTE, vk.VK_SHADER_STAGE_COMPUTE_BIT
_bind, _push, _dispatch = lib.vkCmdBindPipeline, lib.vkCmdPushConstants, lib.vkCmdDispatch


def _barrier(before: int, after: int, memory: Any) -> Command:
    arguments = (before, after, 0, 1, ffi.addressof(memory), 0, ffi.NULL, 0, ffi.NULL)
    return lambda buffer: lib.vkCmdPipelineBarrier(buffer, *arguments), ()


LAUNCH_BARRIER = _barrier(_COMPUTE, _COMPUTE, _BETWEEN_LAUNCHES)
FULL_BARRIER = _barrier(_DEVICE_STAGES, _ALL_STAGES, _BETWEEN_ANYTHING)


def dispatcher(
    pipeline: api.Handle, layout: api.Handle, groups: tuple[int, int], pack: Callable[[tuple[int, ...]], bytes]
) -> Callable[..., None]:
    """The function of a launch. Its arguments are addresses, from which `pack` makes the push constants."""

    def dispatch(buffer: api.Handle, *addresses: int) -> None:
        constants = pack(addresses)
        _bind(buffer, _BIND_POINT, pipeline)
        _push(buffer, layout, _STAGE, 0, len(constants), constants)
        _dispatch(buffer, *groups, 1)

    return dispatch


def copy(buffer: api.Handle, source: Block, target: Block, *region: int) -> None:
    lib.vkCmdCopyBuffer(buffer, source.handle, target.handle, 1, ffi.new("VkBufferCopy*", region))


def allocate(device: api.Handle, pool: api.Handle, level: int) -> api.Handle:
    info = vk.VkCommandBufferAllocateInfo(commandPool=pool, level=level, commandBufferCount=1)
    made = ffi.new("VkCommandBuffer*")
    api.check(lib.vkAllocateCommandBuffers(device, ffi.addressof(info), made), "vkAllocateCommandBuffers")
    return made[0]


_INHERITED = vk.VkCommandBufferInheritanceInfo()
_BEGIN = vk.VkCommandBufferBeginInfo(flags=vk.VK_COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT, pInheritanceInfo=_INHERITED)


def record(buffer: api.Handle, commands: Iterable[Command]) -> None:
    """The command buffer can then run any number of times, even while it is still running."""
    api.check(lib.vkBeginCommandBuffer(buffer, ffi.addressof(_BEGIN)), "vkBeginCommandBuffer")
    for function, arguments in commands:
        function(buffer, *arguments)
    api.check(lib.vkEndCommandBuffer(buffer), "vkEndCommandBuffer")
