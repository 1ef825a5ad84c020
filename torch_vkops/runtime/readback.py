"""Downloads through host-cached memory on devices where that is not coherent, as on Adreno or Intel without an LLC.

Coherent memory is then uncached, which is fast to write and very slow to read. So uploads and fault reports stay in it,
and downloads get staging buffers of their own. The host never writes those, so they need invalidating but no flushing.
"""

import functools
from collections.abc import Callable, Sequence

import vulkan as vk
from vulkan import ffi, lib

from torch_vkops.runtime import api
from torch_vkops.runtime.allocator import ALIGNMENT, Buffer
from torch_vkops.runtime.blocks import MemoryType
from torch_vkops.runtime.physical import HOST_CACHED
from torch_vkops.runtime.staging import Staging, Visitor, mapped
from torch_vkops.runtime.stream import CommandStream

CACHED = HOST_CACHED & ~vk.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT


def is_needed(types: Sequence[MemoryType]) -> bool:
    """Whether there are host-cached memory types, and none of them is coherent."""
    return any(kind.has(CACHED) for kind in types) and not any(kind.has(HOST_CACHED) for kind in types)


def _invalidated(device: api.Handle, buffer: Buffer, offset: int, nbytes: int) -> memoryview:
    """Makes the device's finished writes to part of a buffer visible to the host, and returns a view of them.

    A range must consist of whole atoms. `offset` is a multiple of ALIGNMENT, the largest nonCoherentAtomSize allowed.
    """
    size = nbytes + -nbytes % ALIGNMENT
    part = vk.VkMappedMemoryRange(memory=buffer.block.memory, offset=buffer.offset + offset, size=size)
    call = "vkInvalidateMappedMemoryRanges"
    api.retrying(lambda: api.check(lib.vkInvalidateMappedMemoryRanges(device, 1, ffi.addressof(part)), call))
    return mapped(buffer, offset, nbytes)


class NonCoherentStaging(Staging):
    """Uploads through buffers from `coherent`, and downloads through buffers from `cached`."""

    def __init__(
        self,
        device: api.Handle,
        stream: CommandStream,
        coherent: Callable[[int], Buffer],
        cached: Callable[[int], Buffer],
    ) -> None:
        super().__init__(stream, coherent)
        self._downloads = Staging(stream, cached, functools.partial(_invalidated, device))

    def download(self, source: Buffer, offset: int, nbytes: int, drain: Visitor) -> None:
        self._downloads.download(source, offset, nbytes, drain)

    def release(self) -> None:
        super().release()
        self._downloads.release()
