"""Vulkan commands as plain data.

A `Command` is a `Launcher` and its buffer addresses, or a function and the arguments that follow its command buffer.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import vulkan as vk
from vulkan import ffi, lib

from torch_vkops.runtime import api
from torch_vkops.runtime.adapters import Recipe
from torch_vkops.runtime.allocator import Block

Command = tuple[Any, tuple[Any, ...]]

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
_bind, _push, _dispatch = lib.vkCmdBindPipeline, lib.vkCmdPushConstants, lib.vkCmdDispatchBase
_MOST_ROWS = 65535  # workgroups along a grid's y axis, as Vulkan guarantees


def _barrier(before: int, after: int, memory: Any) -> Command:
    pointer, null = ffi.addressof(memory), ffi.NULL
    return lambda buffer: lib.vkCmdPipelineBarrier(buffer, before, after, 0, 1, pointer, 0, null, 0, null), ()


LAUNCH_BARRIER = _barrier(_COMPUTE, _COMPUTE, _BETWEEN_LAUNCHES)
FULL_BARRIER = _barrier(_DEVICE_STAGES, _ALL_STAGES, _BETWEEN_ANYTHING)


@dataclass(eq=False, slots=True)
class Cost:
    """The estimated time of one unit of a shader's work. `pacing.Pace` updates it as submits finish."""

    seconds: float


Load = tuple[tuple[Cost, float], ...]  # the cost and the amount of work of each shader that a command runs


@dataclass(eq=False)
class Pipeline:
    """A compute pipeline. Until the driver has created it, `handle` is None, and `finish` waits for the handle."""

    recipe: Recipe
    finish: Callable[[Pipeline], api.Handle]
    handle: api.Handle = None
    shader: str = ""  # its name, for errors


@dataclass(eq=False, slots=True)
class Launcher:
    """All of one launch but its buffer addresses. Its push constants are `pack(*addresses) + values`."""

    pipeline: Pipeline
    layout: api.Handle
    pack: Callable[..., bytes]
    groups: tuple[int, int]  # the grid's width and number of rows, in workgroups
    load: Load
    divisible: bool  # whether it can be split: true if the shader sees the grid only through `group_index()`
    values: bytes = b""
    first_row: int = 0
    last_seen: int = -(1 << 30)  # these two are kept by `queue.Batch.runs`
    new: bool = True

    def split(self, share: float, least_groups: int) -> tuple[Launcher, Launcher] | None:
        """Splits the launch into about `share` of its workgroups and the rest. Returns None if it cannot.

        The first part gets at least `least_groups`. Parts consist of whole rows, so the first split reshapes the grid
        to be as narrow as possible.
        """
        width, rows = self.groups
        if not self.first_row:
            narrow = -(-width * rows // _MOST_ROWS)
            width, rows = narrow, -(-width * rows // narrow)
        taken = max(int(share * rows), -(-least_groups // width))
        if taken >= rows or not self.divisible:
            return None

        def part(first: int, count: int) -> Launcher:
            load = tuple((cost, work * count / rows) for cost, work in self.load)
            return replace(self, groups=(width, count), load=load, first_row=self.first_row + first)

        return part(0, taken), part(taken, rows - taken)


def loads_of(commands: Sequence[Command]) -> list[Load]:
    """Returns the loads of the commands that launch shaders."""
    return [function.load for function, _ in commands if type(function) is Launcher or type(function) is Recording]


def total(loads: Iterable[Load]) -> Load:
    """Sums loads by shader."""
    totals: dict[Cost, float] = {}
    for load in loads:
        for cost, work in load:
            totals[cost] = totals.get(cost, 0) + work
    return tuple(totals.items())


class Recording:
    """The function of a command that runs prerecorded `commands` from a secondary command buffer.

    The command buffer lives as long as this object.
    """

    buffer: api.Handle

    def __init__(self, commands: Sequence[Command]) -> None:
        self.commands, self.load = commands, total(loads_of(commands))

    def __call__(self, primary: api.Handle) -> None:
        """Runs the recording between two barriers. On NVIDIA's compute-only queue, those inside it are not enough."""
        LAUNCH_BARRIER[0](primary)
        lib.vkCmdExecuteCommands(primary, 1, [self.buffer])
        LAUNCH_BARRIER[0](primary)


def copy(buffer: api.Handle, source: Block, target: Block, *region: int) -> None:
    """Records a copy between blocks. `region` is the source offset, the target offset and the size, in bytes."""
    lib.vkCmdCopyBuffer(buffer, source.handle, target.handle, 1, ffi.new("VkBufferCopy*", region))


def allocate(device: api.Handle, pool: api.Handle, level: int) -> api.Handle:
    """Allocates one command buffer."""
    info = vk.VkCommandBufferAllocateInfo(commandPool=pool, level=level, commandBufferCount=1)
    made = ffi.new("VkCommandBuffer*")
    api.check(lib.vkAllocateCommandBuffers(device, ffi.addressof(info), made), "vkAllocateCommandBuffers")
    return made[0]


_INHERITED = vk.VkCommandBufferInheritanceInfo()
_BEGIN = vk.VkCommandBufferBeginInfo(flags=vk.VK_COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT, pInheritanceInfo=_INHERITED)


def record(buffer: api.Handle, commands: Iterable[Command]) -> None:
    """Records `commands` into a command buffer, which can then be submitted repeatedly, even while it is running.

    It waits for any pipeline that is still being created.
    """
    api.check(lib.vkBeginCommandBuffer(buffer, ffi.addressof(_BEGIN)), "vkBeginCommandBuffer")
    for function, arguments in commands:
        if type(function) is Launcher:
            constants, (width, rows) = function.pack(*arguments) + function.values, function.groups
            pipeline = function.pipeline
            _bind(buffer, _BIND_POINT, pipeline.handle or pipeline.finish(pipeline))
            _push(buffer, function.layout, _STAGE, 0, len(constants), constants)
            _dispatch(buffer, 0, function.first_row, 0, width, rows, 1)
        else:
            function(buffer, *arguments)
    api.check(lib.vkEndCommandBuffer(buffer), "vkEndCommandBuffer")
