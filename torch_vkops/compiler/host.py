"""Takes the inputs of a CPU model to the device and its results back, keeping which of them share memory."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from torch_vkops.backend import tensors
from torch_vkops.backend.registration import DEVICE


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def _same_view(tensor: torch.Tensor, storage: torch.UntypedStorage) -> torch.Tensor:
    view = torch.empty(0, dtype=tensor.dtype, device=storage.device)
    return view.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def round_trip(
    function: Callable[..., Sequence[Any]], inputs: Sequence[Any], whole: Collection[int], mutated: Collection[int]
) -> list[Any]:
    """The inputs at the indices `whole` go up with all their storage, and those at `mutated` come back if written."""
    copies: dict[int, torch.UntypedStorage] = {}  # by the id of a storage on the other side
    originals: dict[int, Any] = {}
    moved = list(inputs)
    for index, item in enumerate(inputs):
        if index in whole:
            storage = item.untyped_storage()
            if id(storage) not in copies:
                there = copies[id(storage)] = _bytes_of(item).to(DEVICE).untyped_storage()
                copies[id(there)] = storage
            moved[index] = _same_view(item, copies[id(storage)])
            originals[id(moved[index])] = item
        elif isinstance(item, torch.Tensor):
            moved[index] = item.detach().to(DEVICE)
    versions = [tensors.locate(moved[index])[0].version for index in mutated]
    results = function(*moved)
    for index, version in zip(mutated, versions, strict=True):
        if tensors.locate(moved[index])[0].version != version:
            _bytes_of(inputs[index]).copy_(_bytes_of(moved[index]))
            torch.autograd.graph.increment_version(inputs[index])
    sharers = Counter(id(item.untyped_storage()) for item in results if tensors.is_ours(item))

    def on_host(item: Any) -> Any:
        if not tensors.is_ours(item):
            return item
        if id(item) not in originals:
            key = id(item.untyped_storage())
            if key not in copies and sharers[key] > 1:
                copies[key] = _bytes_of(item).cpu().untyped_storage()
            originals[id(item)] = _same_view(item, copies[key]) if key in copies else item.cpu()
        return originals[id(item)]

    return [on_host(item) for item in results]
