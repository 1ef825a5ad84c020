"""Which tensors share memory. It goes by address, since two CPU storages may cover the same bytes, as NumPy's do."""

import bisect
import ctypes
from collections.abc import Iterable, Sequence

import torch

from torch_vkops.torch_device.mirrors import Mirror


def _range(tensor: torch.Tensor) -> tuple[int, int]:
    storage = tensor.untyped_storage()
    start = storage.data_ptr() or -id(storage)  # an empty one has no address
    return start, start + max(storage.nbytes(), 1)


class Regions:
    """The memory of some tensors' storages, joined where they overlap."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        self.starts: list[int] = []
        self.ends: list[int] = []
        for start, end in sorted(map(_range, tensors)):
            if self.ends and start < self.ends[-1]:
                self.ends[-1] = max(self.ends[-1], end)
            else:
                self.starts.append(start)
                self.ends.append(end)

    def find(self, tensor: torch.Tensor) -> int | None:
        """The number of a region that the tensor's storage overlaps."""
        start, end = _range(tensor)
        index = bisect.bisect_right(self.ends, start)
        return index if index < len(self.starts) and self.starts[index] < end else None


def in_shared_storages(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The same CPU tensors, except that those whose storages differ but overlap become views of a single one."""
    regions, result = Regions(tensors), list(tensors)
    numbers = list(map(regions.find, tensors))
    for number, (start, end) in enumerate(zip(regions.starts, regions.ends, strict=True)):
        members = [index for index, found in enumerate(numbers) if found == number]
        owners = {id(storage := tensors[index].untyped_storage()): storage for index in members}
        if len(owners) > 1:
            memory = (ctypes.c_char * (end - start)).from_address(start)
            memory.owners = owners  # type: ignore[attr-defined]
            joined = torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
            for index in members:
                result[index] = Mirror(joined, _range(tensors[index])[0] - start).view_like(tensors[index])
    return result
