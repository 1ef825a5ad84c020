"""Copies memory between the host and the device so that tensors which share it on one side do so on the other."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from torch_vkops.plan.operand import VECTOR_BYTES, extent
from torch_vkops.torch_device import internals


class Mirror(NamedTuple):
    """A storage's copy on the other side, in which each byte lies `shift` bytes further on."""

    storage: torch.UntypedStorage
    shift: int

    def view_like(self, tensor: torch.Tensor) -> torch.Tensor:
        view = torch.empty(0, dtype=tensor.dtype, device=self.storage.device)
        view.set_(self.storage, tensor.storage_offset() + self.shift // tensor.itemsize, tensor.shape, tensor.stride())
        internals.copy_lazy_bits(view, tensor)
        return view


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """All of its storage."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def _end(tensor: torch.Tensor) -> int:
    return (int(tensor.storage_offset()) + extent(tensor.shape, tensor.stride())) * tensor.itemsize


def mirror(sharing: Sequence[torch.Tensor], device: torch.device | str) -> Mirror:
    """Of only the bytes that the tensors span, since their memory may be a whole data set. Alignment is kept."""
    start = min(int(tensor.storage_offset()) * tensor.itemsize for tensor in sharing) // VECTOR_BYTES * VECTOR_BYTES
    last = max(sharing, key=_end)
    return Mirror(bytes_of(last)[start : _end(last)].to(device).untyped_storage(), -start)


def copy_back(target: torch.Tensor, source: torch.Tensor) -> None:
    """As `copy_`, for a target that may be expanded."""
    distinct = tuple(slice(None if stride else 1) for stride in target.stride())
    target[distinct].copy_(source[distinct])
