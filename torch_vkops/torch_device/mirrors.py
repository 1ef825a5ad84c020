"""Copies storages between the host and the device, so that tensors which alias on one side also alias on the other."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from torch_vkops.plan.operand import VECTOR_BYTES, extent
from torch_vkops.torch_device import internals


class Mirror(NamedTuple):
    """A copy of part of a storage on another device. Byte `i` of the original is byte `i + shift` of the copy."""

    storage: torch.UntypedStorage
    shift: int

    def view_like(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns the view of the mirror that corresponds to `tensor`, a view of the original storage."""
        view = torch.empty(0, dtype=tensor.dtype, device=self.storage.device)
        view.set_(self.storage, tensor.storage_offset() + self.shift // tensor.itemsize, tensor.shape, tensor.stride())
        internals.copy_lazy_bits(view, tensor)
        return view


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a tensor's whole storage as a flat uint8 tensor."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def _end(tensor: torch.Tensor) -> int:
    """Returns the byte offset in a tensor's storage just past its last element."""
    return (int(tensor.storage_offset()) + extent(tensor.shape, tensor.stride())) * tensor.itemsize


def mirror(sharing: Sequence[torch.Tensor], device: torch.device | str) -> Mirror:
    """Copies the storage that the tensors in `sharing` have in common to `device`, preserving their alignment.

    Only the bytes that they span are copied, since the storage may hold a whole data set.
    """
    start = min(int(tensor.storage_offset()) * tensor.itemsize for tensor in sharing) // VECTOR_BYTES * VECTOR_BYTES
    last = max(sharing, key=_end)
    return Mirror(bytes_of(last)[start : _end(last)].to(device).untyped_storage(), -start)


def copy_back(target: torch.Tensor, source: torch.Tensor) -> None:
    """Like `target.copy_(source)`, but also accepts an expanded target (one with zero strides)."""
    distinct = tuple(slice(None if stride else 1) for stride in target.stride())
    target[distinct].copy_(source[distinct])
