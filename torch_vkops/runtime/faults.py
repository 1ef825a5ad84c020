"""Host memory in which shaders report an index out of range, through include/fault.glsl."""

import struct

from torch_vkops.errors import OutOfRangeError
from torch_vkops.runtime.allocator import Buffer
from torch_vkops.runtime.stream import Stream

_REPORT = struct.Struct("<qiI")  # the index, the size of its dimension, and whether there is a report


class Faults:
    """Thread-safe."""

    def __init__(self, buffer: Buffer, stream: Stream) -> None:
        assert buffer.block.mapped is not None
        self._buffer, self.address, self._stream = buffer, buffer.address, stream
        self._memory = buffer.block.mapped[buffer.offset : buffer.offset + _REPORT.size]
        self._memory[:] = bytes(_REPORT.size)

    def check(self) -> None:
        """Raises, once, for a fault of the work that has finished."""
        if not _REPORT.unpack(self._memory)[2]:
            return
        with self._stream.lock:
            self._stream.synchronize()  # the launch may still be running, and would report again
            index, size, reported = _REPORT.unpack(self._memory)
            self._memory[:] = bytes(_REPORT.size)
        if reported and size < 0:
            raise RuntimeError("ZeroDivisionError: an earlier operator on the Vulkan device divided integers by 0")
        if reported:
            raise OutOfRangeError(
                f"index {index} is out of range for a dimension of size {size}, in an earlier operator on the Vulkan "
                "device. That operator's result is not valid; other tensors are unharmed."
            )
