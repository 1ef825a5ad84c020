"""Creates and destroys the Vulkan allocations that buffers are cut from."""

from collections.abc import Sequence

import vulkan as vk
from vulkan import ffi, lib

from torch_vkops.errors import VulkanError
from torch_vkops.runtime import api
from torch_vkops.runtime.allocator import Block

_USAGE = (
    vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT
    | vk.VK_BUFFER_USAGE_TRANSFER_SRC_BIT
    | vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT
    | lib.VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT
)


def create(device: api.Handle, memory_types: Sequence[int], size: int, preferences: Sequence[int]) -> Block:
    """Uses the first of `preferences` that a memory type has, and maps the block if that is host-visible."""
    handle = api.create("VkBuffer", lib.vkCreateBuffer, device, vk.VkBufferCreateInfo(size=size, usage=_USAGE))
    block = Block(size, 0, handle, ffi.NULL)
    try:
        needs = ffi.new("VkMemoryRequirements*")
        lib.vkGetBufferMemoryRequirements(device, handle, needs)
        index, wanted = _memory_type(memory_types, needs.memoryTypeBits, preferences)
        addressable = vk.VkMemoryAllocateFlagsInfo(flags=lib.VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT)
        info = vk.VkMemoryAllocateInfo(pNext=addressable, allocationSize=needs.size, memoryTypeIndex=index)
        block.memory = api.create("VkDeviceMemory", lib.vkAllocateMemory, device, info)
        api.check(lib.vkBindBufferMemory(device, handle, block.memory, 0), "vkBindBufferMemory")
        query = vk.VkBufferDeviceAddressInfo(buffer=handle)
        block.address = lib.vkGetBufferDeviceAddress(device, ffi.addressof(query))
        if wanted & vk.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT:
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


def _memory_type(memory_types: Sequence[int], allowed: int, preferences: Sequence[int]) -> tuple[int, int]:
    for wanted in preferences:
        for index, flags in enumerate(memory_types):
            if allowed >> index & 1 and flags & wanted == wanted:
                return index, wanted
    raise VulkanError(f"the device has no memory type with the properties {preferences[-1]:#x}")
