"""Detects changes to the weights from which a compiled model's constants were computed."""

import ctypes
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_vkops.compiler.aliasing import Regions
from torch_vkops.compiler.constants import Store
from torch_vkops.plan.operand import extent
from torch_vkops.torch_device import tensors
from torch_vkops.torch_device.patches.swapping import TensorWatch
from torch_vkops.torch_device.registration import DEVICE

_ADDRESSES_KEPT = 4096


def _memory_of(tensor: torch.Tensor) -> Any:
    """Returns a ctypes view of the bytes that a CPU tensor spans. The view does not keep the tensor alive."""
    nbytes = extent(tensor.shape, tensor.stride()) * tensor.itemsize
    return (ctypes.c_char * nbytes).from_address(tensor.data_ptr())


def detached(weight: torch.Tensor, on_cpu: bool) -> torch.Tensor:
    """Returns a tensor with the values of `weight` that does not keep the weight's storage object alive.

    A device weight shares its memory with the result. A CPU weight is copied: to the device, if the model is `on_cpu`.
    """
    if not tensors.is_ours(weight):
        return weight.detach().to(DEVICE if on_cpu else "cpu", copy=True)
    storage = tensors.new_storage(tensors.locate(weight)[0], weight.untyped_storage().nbytes())
    return tensors.view_of(storage, weight.shape, weight.stride(), weight.dtype, int(weight.storage_offset()))


def _ids(items: tuple[Any, ...]) -> bytes:
    """Returns the ids of a tuple's items, as the tuple stores them. Unlike `map(id, items)`, this has no loop."""
    return ctypes.string_at(id(items) + tuple.__basicsize__, len(items) * tuple.__itemsize__)


class Identities:
    """Recognises a tuple of tensor objects without keeping them alive, ten times faster than their addresses would.

    A plain tensor on the device gets other memory only in ways that `Weights` sees, or by being swapped with another.
    Once one has been swapped, or freed so that its id may be reused, nothing is recognised.
    """

    def __init__(self, weights: tuple[torch.Tensor, ...]) -> None:
        plain = all(
            type(weight) in (torch.Tensor, torch.nn.Parameter) and tensors.is_ours(weight) for weight in weights
        )
        self._ids = _ids(weights) if plain else None
        self._lost: list[object] = []
        self._watches = [TensorWatch(weight, self._lost.append) for weight in weights if plain]

    def match(self, weights: tuple[torch.Tensor, ...]) -> bool:
        return _ids(weights) == self._ids and not self._lost


class Weights:
    """Watches a set of weights, and stores the constants computed from them. `on_death` is called when one is freed.

    A device buffer reports every write, and every layout change of a tensor in it. CPU memory reports nothing, and
    optimizers, `.data` and NumPy all bypass the version counter, so CPU weights are compared byte for byte with a copy.
    """

    def __init__(self, weights: Sequence[torch.Tensor], layouts: object, on_death: Callable[[], None]) -> None:
        self.store, self._regions, self._layouts = Store(), Regions(weights), layouts
        self._apart: set[int] = set()  # addresses that are in no weight
        self._writes: list[object] = []
        self._watchers: list[Any] = [weakref.ref(weight.untyped_storage(), lambda _: on_death()) for weight in weights]
        self._watchers += [tensors.locate(w)[0].watch(self._writes.append) for w in weights if tensors.is_ours(w)]
        self._memories = [_memory_of(weight) for weight in weights if weight.is_cpu and weight.numel()]
        self._copies = list(map(bytearray, self._memories))

    def untouched(self) -> bool:
        """Returns whether the weights are known to be unchanged without reading them. Always False for CPU weights."""
        return not self._writes and not self._memories

    def overlaps(self, others: Sequence[torch.Tensor]) -> bool:
        """Returns whether any of `others` shares memory with a weight.

        On the device an address belongs to one buffer, so addresses that did not before, such as a cache's, do not now.
        """
        if self._apart.issuperset(map(torch.Tensor.data_ptr, others)):
            return False
        if len(self._apart) > _ADDRESSES_KEPT:
            self._apart.clear()
        for other in others:
            if (address := other.data_ptr()) not in self._apart:
                if self._regions.find(other) is not None:
                    return True
                if address and not self._memories:
                    self._apart.add(address)
        return False

    def unchanged(self, layouts: object) -> bool:
        """Returns whether the weights have the same layouts and values. Their addresses must still be valid."""
        return layouts == self._layouts and not self._writes and self._copies == self._memories
