"""A simulated device whose only host-cached memory type is not coherent. The real one still does the work."""

from unittest import mock

import injection
import isolation
import pytest
import torch
from support import DEVICE
from vulkan import VK_MEMORY_PROPERTY_HOST_CACHED_BIT, ffi

from torch_vkops import runtime
from torch_vkops.runtime import blocks, physical, readback
from torch_vkops.runtime.staging import CHUNK

ATOM = 256
CACHED_TYPE = 31


class Caches:
    """The host sees a copy of each cached allocation. Only an invalidation updates it, and its writes go nowhere."""

    def __init__(self, real, coherent_type):
        self._real, self._coherent_type, self.copies, self.invalidated = real, coherent_type, {}, 0

    def __getattr__(self, name):
        return getattr(self._real, name)

    def vkGetBufferMemoryRequirements(self, device, buffer, needs):
        self._real.vkGetBufferMemoryRequirements(device, buffer, needs)
        needs.memoryTypeBits |= 1 << CACHED_TYPE

    def vkAllocateMemory(self, device, info, allocator, made):
        if cached := info.memoryTypeIndex == CACHED_TYPE:
            info.memoryTypeIndex = self._coherent_type
        result = self._real.vkAllocateMemory(device, info, allocator, made)
        self.copies[made[0]] = [] if cached else None
        return result

    def vkMapMemory(self, device, memory, offset, size, flags, pointer):
        result = self._real.vkMapMemory(device, memory, offset, size, flags, pointer)
        if self.copies[memory] is not None:
            self.copies[memory] = ffi.cast("char*", pointer[0]), ffi.new("char[]", size)
            pointer[0] = self.copies[memory][1]
        return result

    def vkInvalidateMappedMemoryRanges(self, device, count, part):
        truth, copy = self.copies[part.memory]
        assert part.offset % ATOM == part.size % ATOM == 0 and part.offset + part.size <= len(copy)
        ffi.memmove(copy + part.offset, truth + part.offset, part.size)
        self.invalidated += part.size
        return self._real.vkInvalidateMappedMemoryRanges(device, count, part)


def without_coherent_caches():
    device = runtime.instance().devices[runtime.adapter().index]
    coherent = next(kind for kind in device.memory_types if kind.has(physical.HOST_COHERENT))
    uncached = [kind._replace(flags=kind.flags & ~VK_MEMORY_PROPERTY_HOST_CACHED_BIT) for kind in device.memory_types]
    device.memory_types = [*uncached, coherent._replace(number=CACHED_TYPE, flags=readback.CACHED)]
    blocks.lib = readback.lib = caches = Caches(blocks.lib, coherent.number)
    for size in (1, ATOM + 1, CHUNK - 1, 5 * CHUNK + 3):  # the last goes round the staging ring
        data, before = torch.randint(-(2**62), 2**62, (size // 8 + 1,)).view(torch.uint8)[:size], caches.invalidated
        assert torch.equal(data.to(DEVICE).cpu(), data)
        assert size <= caches.invalidated - before < size + ATOM
    work = injection.Workloads()
    assert work.wrapper() and work.allocation() and work.intact()
    with pytest.raises(IndexError, match="index 7 is out of range"):
        work.m[torch.tensor([7]).to(DEVICE)].cpu()
    with mock.patch.object(Caches, "vkInvalidateMappedMemoryRanges", return_value=0):
        assert not work.wrapper()  # so the simulation does notice


def test_transfers_and_fault_reports_are_right_where_cached_memory_is_not_coherent():
    isolation.call(without_coherent_caches, VKOPS_DISABLE="unified_memory")
