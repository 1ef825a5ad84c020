"""Creates and destroys the Vulkan allocations that buffers are cut from."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import vulkan as vk
from vulkan import ffi, lib

from torch_vkops.errors import AllocationError, VulkanError
from torch_vkops.runtime import api
from torch_vkops.runtime.allocator import Block

_USAGE = (
    vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT
    | vk.VK_BUFFER_USAGE_TRANSFER_SRC_BIT
    | vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT
    | lib.VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT
)
_LOCAL, _VISIBLE = vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT, vk.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT
_NEEDS_A_FEATURE = lib.VK_MEMORY_PROPERTY_PROTECTED_BIT | vk.VK_MEMORY_PROPERTY_DEVICE_COHERENT_BIT_AMD


class MemoryType(NamedTuple):
    """One of a device's Vulkan memory types, with the size limits of its heap."""

    number: int
    flags: int
    heap: int
    heap_size: int
    max_allocation: int
    spare: bool  # not device-local, but used as such once the device-local heaps are full

    def has(self, wanted: int) -> bool:
        """Whether the type has all the `wanted` property flags. A spare type counts as device-local."""
        return (self.flags | _LOCAL * self.spare) & wanted == wanted


def usable_types(memory: Any, max_allocation: int, integrated: bool) -> list[MemoryType]:
    """Lists the usable types of a VkPhysicalDeviceMemoryProperties, in the order in which to try them.

    An integrated GPU may mark only a small part of the shared memory as device-local, so the other types become
    `spare`. On other devices only the largest device-local heap counts as such: a second one is usually the small
    window through which the host sees the first.
    """
    types = []
    for number, kind in enumerate(memory.memoryTypes[0 : memory.memoryTypeCount]):
        flags, size = kind.propertyFlags, memory.memoryHeaps[kind.heapIndex].size
        if size and not flags & _NEEDS_A_FEATURE:
            spare = integrated and not flags & _LOCAL
            types.append(MemoryType(number, flags, kind.heapIndex, size, min(size, max_allocation), spare))
    main = max((kind for kind in types if kind.has(_LOCAL)), key=lambda kind: kind.heap_size, default=None)
    if integrated or main is None:
        return types
    return [kind if kind.heap == main.heap else kind._replace(flags=kind.flags & ~_LOCAL) for kind in types]


def heaps(memory_types: Sequence[MemoryType], preferences: Sequence[int]) -> set[int]:
    """Returns the heaps that `create` may use for these preferences."""
    return {kind.heap for kind in _candidates(memory_types, -1, preferences)[0]}


def create(
    device: api.Handle,
    memory_types: Sequence[MemoryType],
    size: int,
    preferences: Sequence[int],
    crowded: Collection[int] = (),
) -> Block:
    """Allocates a block with the first set of property flags in `preferences` that some memory type has.

    The block is mapped if those flags include host-visible. The heaps in `crowded` are tried last.
    """
    if all(size > kind.max_allocation for kind in memory_types):  # creating the VkBuffer would already be invalid
        raise AllocationError(f"the device cannot allocate {size:,} bytes in one piece")
    handle = api.create("VkBuffer", lib.vkCreateBuffer, device, vk.VkBufferCreateInfo(size=size, usage=_USAGE))
    block = Block(size, 0, handle, ffi.NULL)
    try:
        needs = ffi.new("VkMemoryRequirements*")
        lib.vkGetBufferMemoryRequirements(device, handle, needs)
        candidates, wanted = _candidates(memory_types, needs.memoryTypeBits, preferences)
        block.memory = _allocate(device, sorted(candidates, key=lambda kind: kind.heap in crowded), needs.size)
        api.check(lib.vkBindBufferMemory(device, handle, block.memory, 0), "vkBindBufferMemory")
        query = vk.VkBufferDeviceAddressInfo(buffer=handle)
        block.address = lib.vkGetBufferDeviceAddress(device, ffi.addressof(query))
        if wanted & _VISIBLE:
            pointer = ffi.new("void**")
            api.check(lib.vkMapMemory(device, block.memory, 0, size, 0, pointer), "vkMapMemory")
            block.mapped = memoryview(ffi.buffer(pointer[0], size))
    except BaseException:
        destroy(device, block)
        raise
    return block


def destroy(device: api.Handle, block: Block) -> None:
    lib.vkDestroyBuffer(device, block.handle, ffi.NULL)
    lib.vkFreeMemory(device, block.memory, ffi.NULL)


def _candidates(types: Sequence[MemoryType], allowed: int, preferences: Sequence[int]) -> tuple[list[MemoryType], int]:
    """Returns one memory type per heap for the first preference that can be met, and that preference.

    It takes each heap's first match, since drivers list the plainest and fastest types first.
    """
    for wanted in preferences:
        by_heap: dict[int, MemoryType] = {}
        for kind in sorted(types, key=lambda kind: kind.spare and bool(wanted & _LOCAL)):
            if allowed >> kind.number & 1 and kind.has(wanted):
                by_heap.setdefault(kind.heap, kind)
        if by_heap:
            return list(by_heap.values()), wanted
    raise VulkanError(f"the device has no memory type with the properties {preferences[-1]:#x}")


def _allocate(device: api.Handle, candidates: Sequence[MemoryType], size: int) -> api.Handle:
    """Allocates memory of the first candidate type that has room."""
    reason = f"the device cannot allocate {size:,} bytes in one piece"
    addressable = vk.VkMemoryAllocateFlagsInfo(flags=lib.VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT)
    for kind in candidates:
        if size <= kind.max_allocation:
            info = vk.VkMemoryAllocateInfo(pNext=addressable, allocationSize=size, memoryTypeIndex=kind.number)
            try:
                return api.create("VkDeviceMemory", lib.vkAllocateMemory, device, info)
            except AllocationError as error:
                reason = str(error)
    raise AllocationError(reason)
