"""Notices when the weights that constants were computed from have changed."""

import ctypes
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_vkops.compiler.aliasing import Regions
from torch_vkops.compiler.constants import Store
from torch_vkops.plan.operand import extent
from torch_vkops.torch_device import tensors
from torch_vkops.torch_device.registration import DEVICE


def _memory_of(tensor: torch.Tensor) -> Any:
    """A window on the bytes of a CPU tensor. It does not keep them alive."""
    nbytes = extent(tensor.shape, tensor.stride()) * tensor.itemsize
    return (ctypes.c_char * nbytes).from_address(tensor.data_ptr())


def detached(weight: torch.Tensor, on_cpu: bool) -> torch.Tensor:
    """The result shares a weight's memory if that is on the device, but never keeps its storage alive."""
    if not tensors.is_ours(weight):
        return weight.detach().to(DEVICE if on_cpu else "cpu", copy=True)
    storage = tensors.new_storage(tensors.locate(weight)[0], weight.untyped_storage().nbytes())
    return tensors.view_of(storage, weight.shape, weight.stride(), weight.dtype, int(weight.storage_offset()))


class Weights:
    """One state of the weights at certain addresses. `on_death` is called when one of their storages is freed.

    A device buffer tells of every write, and of a new layout for one of its tensors. Nothing does on the CPU, where
    optimizers, `.data` and NumPy all get round torch's count of writes, so every byte is compared with a copy.
    """

    def __init__(self, weights: Sequence[torch.Tensor], layouts: object, on_death: Callable[[], None]) -> None:
        self.store, self.regions, self._layouts = Store(), Regions(weights), layouts
        self._writes: list[object] = []
        self._watchers: list[Any] = [weakref.ref(weight.untyped_storage(), lambda _: on_death()) for weight in weights]
        self._watchers += [tensors.locate(w)[0].watch(self._writes.append) for w in weights if tensors.is_ours(w)]
        self._memories = [_memory_of(weight) for weight in weights if weight.is_cpu and weight.numel()]
        self._copies = list(map(bytearray, self._memories))

    def untouched(self) -> bool:
        """Whether they are known to be unchanged without a look at them."""
        return not self._writes and not self._memories

    def unchanged(self, layouts: object) -> bool:
        """There must still be weights at the same addresses."""
        return layouts == self._layouts and not self._writes and self._copies == self._memories
