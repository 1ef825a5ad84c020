"""Runs a CPU model on the device: its inputs go there and its results come back, and share memory as they would."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule

from torch_vkops.compiler import aliasing
from torch_vkops.compiler.graph import is_foreign
from torch_vkops.dispatch import fallback
from torch_vkops.torch_device import internals, tensors, tracing, transfer
from torch_vkops.torch_device.mirrors import Mirror, bytes_of, copy_back, mirror
from torch_vkops.torch_device.registration import DEVICE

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
    with _Moving(), internals.below_autograd():  # so that our own kernels run below the mode, and can reach the CPU
        yield


class Sharing(NamedTuple):
    """Indices of inputs. Each of the others goes up as a copy of its own."""

    shared: Sequence[int]  # whose memory another input or a result may share
    raw: Sequence[int]  # of those, the ones whose whole storage may be reached
    mutated: Sequence[int]


def _upload_shared(hosts: dict[int, torch.Tensor], raw: Sequence[int]) -> dict[int, Mirror]:
    """By the id of a storage, on either side."""
    groups: dict[int, list[torch.Tensor]] = {}
    for index, item in hosts.items():
        groups.setdefault(id(item.untyped_storage()), []).append(bytes_of(item) if index in raw else item)
    mirrored = {}
    for key, group in groups.items():
        there = mirrored[key] = mirror(group, DEVICE)
        mirrored[id(there.storage)] = Mirror(group[0].untyped_storage(), -there.shift)
    return mirrored


def _write_back(item: torch.Tensor, there: Mirror, raw: bool) -> None:
    """Only its own elements if possible, since another thread may be working on the rest of its storage."""
    if raw:
        if there.storage.nbytes() > item.untyped_storage().nbytes():
            item.untyped_storage().resize_(there.storage.nbytes())
        bytes_of(item).copy_(bytes_of(there.view_like(item)))
    else:
        with torch.inference_mode(item.is_inference()):
            copy_back(item.detach(), there.view_like(item))


def _place(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.untyped_storage().data_ptr(), tensor.storage_offset(), tensor.shape, tensor.stride()


def round_trip(function: Callable[..., Sequence[Any]], inputs: Sequence[Any], sharing: Sharing) -> list[Any]:
    hosts = {index: inputs[index] for index in sharing.shared}
    if sharing.mutated:
        hosts = dict(zip(hosts, aliasing.in_shared_storages(list(hosts.values())), strict=True))
    mirrored = _upload_shared(hosts, sharing.raw)
    theres = {index: mirrored[id(item.untyped_storage())] for index, item in hosts.items()}
    same = {id(inputs[index]): theres[index].view_like(item) for index, item in hosts.items()}
    moved = [
        same[id(item)] if index in hosts else transfer.to_device(item) if isinstance(item, torch.Tensor) else item
        for index, item in enumerate(inputs)
    ]
    before = {index: (tensors.locate(moved[index])[0].watch(), _place(moved[index])) for index in sharing.mutated}
    results = function(*moved)
    for index, (unwritten, _) in before.items():
        if not unwritten():
            _write_back(hosts[index], theres[index], index in sharing.raw)
            torch.autograd.graph.increment_version(inputs[index])
    reshaped = [index for index, (_, place) in before.items() if _place(moved[index]) != place]
    leaving = [item for item in (*results, *(moved[index] for index in reshaped)) if tensors.is_ours(item)]
    sharers = Counter(id(item.untyped_storage()) for item in leaving)
    originals = {id(moved[index]): inputs[index] for index in hosts}

    def view_on_host(item: torch.Tensor) -> torch.Tensor:
        key = id(item.untyped_storage())
        if key not in mirrored and sharers[key] > 1:
            mirrored[key] = mirror([bytes_of(item)], "cpu")
        if key in mirrored:
            return mirrored[key].view_like(item)
        return mirror([item], "cpu").view_like(item) if 0 in item.stride() and item.numel() else transfer.to_host(item)

    for index in reshaped:
        with torch.inference_mode(inputs[index].is_inference()), torch.no_grad():
            inputs[index].set_(view_on_host(moved[index]))
    for item in leaving:
        if id(item) not in originals:
            originals[id(item)] = view_on_host(item)
    return [originals.get(id(item), item) for item in results]
