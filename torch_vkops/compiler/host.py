"""Runs a CPU model on the device: its inputs go there and its results come back, and share memory as they would."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule

from torch_vkops import fallback
from torch_vkops.backend import dispatch, tensors, tracing, transfer
from torch_vkops.backend.registration import DEVICE
from torch_vkops.backend.twins import Twin, bytes_of, copy_back, twin
from torch_vkops.compiler.graph import is_foreign

aten = torch.ops.aten


def on_device(item: Any) -> Any:
    return DEVICE if isinstance(item, torch.device) and item.type == "cpu" else item


class _Moving(tracing.TorchDispatchMode):
    supports_higher_order_operators = True

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is aten._assert_tensor_metadata.default:
            return None
        if function is aten.lift_fresh.default:
            return args[0].to(DEVICE)
        args = [moving()(item.forward) if isinstance(item, GraphModule) else on_device(item) for item in args]
        kwargs = {name: on_device(item) for name, item in (kwargs or {}).items()}
        if is_foreign(function) and not tracing.has_own_kernel(function):
            return fallback.because("it was written for the CPU's tensors", function, *args, **kwargs)
        return function(*args, **kwargs)


@contextlib.contextmanager
def moving() -> Iterator[None]:
    """Makes on the device what the code of a CPU model makes on the CPU."""
    with _Moving(), dispatch.below_autograd():  # so that our own kernels run below the mode, and can reach the CPU
        yield


class Sharing(NamedTuple):
    """Indices of inputs. Each of the others goes up as a copy of its own."""

    shared: Sequence[int]  # whose memory another input or a result may share
    raw: Sequence[int]  # of those, the ones whose whole storage may be reached
    mutated: Sequence[int]


def _upload_shared(inputs: Sequence[Any], sharing: Sharing) -> dict[int, Twin]:
    """By the id of a storage, on either side."""
    groups: dict[int, list[torch.Tensor]] = {}
    for index in sharing.shared:
        item = inputs[index]
        groups.setdefault(id(item.untyped_storage()), []).append(bytes_of(item) if index in sharing.raw else item)
    twins = {}
    for key, group in groups.items():
        there = twins[key] = twin(group, DEVICE)
        twins[id(there.storage)] = Twin(group[0].untyped_storage(), -there.shift)
    return twins


def _write_back(item: torch.Tensor, there: torch.Tensor, raw: bool) -> None:
    """Only its own elements if possible, since another thread may be working on the rest of its storage."""
    if raw:
        bytes_of(item).copy_(bytes_of(there))
        torch.autograd.graph.increment_version(item)
    else:
        with torch.inference_mode(item.is_inference()):
            copy_back(item.detach(), there)


def round_trip(function: Callable[..., Sequence[Any]], inputs: Sequence[Any], sharing: Sharing) -> list[Any]:
    twins = _upload_shared(inputs, sharing) if sharing.shared else {}
    originals: dict[int, Any] = {}
    moved = list(inputs)
    for index, item in enumerate(inputs):
        if index in sharing.shared:
            moved[index] = twins[id(item.untyped_storage())].view_like(item)
            originals[id(moved[index])] = item
        elif isinstance(item, torch.Tensor):
            moved[index] = transfer.to_device(item)
    versions = [tensors.locate(moved[index])[0].version for index in sharing.mutated]
    results = function(*moved)
    for index, version in zip(sharing.mutated, versions, strict=True):
        if tensors.locate(moved[index])[0].version != version:
            _write_back(inputs[index], moved[index], index in sharing.raw)
    sharers = Counter(id(item.untyped_storage()) for item in results if tensors.is_ours(item))

    def on_host(item: Any) -> Any:
        if not tensors.is_ours(item):
            return item
        if id(item) not in originals:
            key = id(item.untyped_storage())
            if key not in twins and sharers[key] > 1:
                twins[key] = twin([bytes_of(item)], "cpu")
            originals[id(item)] = twins[key].view_like(item) if key in twins else transfer.to_host(item)
        return originals[id(item)]

    return [on_host(item) for item in results]
