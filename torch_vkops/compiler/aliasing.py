"""Finds which tensors share memory.

It compares addresses rather than storages, since two CPU storages can cover the same bytes, as those made from one
NumPy array do.
"""

import bisect
import ctypes
from collections.abc import Iterable, Sequence

import torch

from torch_vkops.torch_device.mirrors import Mirror


def _address_range(tensor: torch.Tensor) -> tuple[int, int]:
    storage = tensor.untyped_storage()
    start = storage.data_ptr() or -id(storage)  # an empty storage has no address, so it gets a unique fake one
    return start, start + max(storage.nbytes(), 1)


class Regions:
    """The address ranges of some tensors' storages, sorted, with overlapping ranges merged."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        self.starts: list[int] = []
        self.ends: list[int] = []
        for start, end in sorted(map(_address_range, tensors)):
            if self.ends and start < self.ends[-1]:
                self.ends[-1] = max(self.ends[-1], end)
            else:
                self.starts.append(start)
                self.ends.append(end)

    def find(self, tensor: torch.Tensor) -> int | None:
        """Returns the index of a region that the tensor's storage overlaps, or None."""
        start, end = _address_range(tensor)
        index = bisect.bisect_right(self.ends, start)
        return index if index < len(self.starts) and self.starts[index] < end else None


def in_shared_storages(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Returns the CPU `tensors`, with those whose storages differ but overlap replaced by views of one storage."""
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
                result[index] = Mirror(joined, _address_range(tensors[index])[0] - start).view_like(tensors[index])
    return result
