"""Runs a CPU model on the device: uploads its inputs and downloads its results, with eager mode's aliasing."""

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
    """Returns our device if `item` is the CPU `torch.device`, and otherwise `item` unchanged."""
    return DEVICE if isinstance(item, torch.device) and item.type == "cpu" else item


class _RedirectToDevice(tracing.TorchDispatchMode):
    supports_higher_order_operators = True

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is aten._assert_tensor_metadata.default:
            return None
        if function is aten.lift_fresh.default:
            return args[0].to(DEVICE)
        args = [redirect_to_device()(arg.forward) if isinstance(arg, GraphModule) else on_device(arg) for arg in args]
        kwargs = {name: on_device(item) for name, item in (kwargs or {}).items()}
        if is_foreign(function) and not tracing.has_own_kernel(function):
            return fallback.run_with_reason("it was written for CPU tensors", function, *args, **kwargs)
        return function(*args, **kwargs)


@contextlib.contextmanager
def redirect_to_device() -> Iterator[None]:
    """Makes the enclosed code of a CPU model create its tensors on our device instead of on the CPU."""
    # Skipping the autograd key makes our kernels run below the mode, where they can still create CPU tensors.
    with _RedirectToDevice(), internals.below_autograd():
        yield


class Sharing(NamedTuple):
    """The indices of the inputs whose aliasing matters. Every other input is uploaded as an independent copy."""

    shared: Sequence[int]  # inputs that may share memory with another input or with a result
    raw: Sequence[int]  # shared inputs whose whole storage may be accessed, as by `as_strided`
    mutated: Sequence[int]  # shared inputs that may be written


def _upload_shared(hosts: dict[int, torch.Tensor], raw: Sequence[int]) -> dict[int, Mirror]:
    """Uploads the storages of `hosts`. Returns a map from each CPU or device storage's id to its mirror."""
    groups: dict[int, list[torch.Tensor]] = {}
    for index, item in hosts.items():
        groups.setdefault(id(item.untyped_storage()), []).append(bytes_of(item) if index in raw else item)
    mirrored = {}
    for key, group in groups.items():
        uploaded = mirrored[key] = mirror(group, DEVICE)
        mirrored[id(uploaded.storage)] = Mirror(group[0].untyped_storage(), -uploaded.shift)
    return mirrored


def _write_back(item: torch.Tensor, device_mirror: Mirror, raw: bool) -> None:
    """Copies a written input back to the CPU.

    Unless `raw`, it copies only the input's own elements, since another thread may be using the rest of the storage.
    """
    if raw:
        if device_mirror.storage.nbytes() > item.untyped_storage().nbytes():
            item.untyped_storage().resize_(device_mirror.storage.nbytes())
        bytes_of(item).copy_(bytes_of(device_mirror.view_like(item)))
    else:
        with torch.inference_mode(item.is_inference()):
            copy_back(item.detach(), device_mirror.view_like(item))


def _location(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.untyped_storage().data_ptr(), tensor.storage_offset(), tensor.shape, tensor.stride()


def _upload(item: Any) -> Any:
    return transfer.to_device(item) if isinstance(item, torch.Tensor) else item


def _download(items: Sequence[Any], mirrored: dict[int, Mirror]) -> dict[int, torch.Tensor]:
    """Returns a CPU tensor for each device tensor in `items`, by its id. They share memory as on the device."""
    ours = {id(item): item for item in items if tensors.is_ours(item)}
    sharers = Counter(id(item.untyped_storage()) for item in ours.values())

    def view_on_host(item: torch.Tensor) -> torch.Tensor:
        key = id(item.untyped_storage())
        if key not in mirrored and sharers[key] > 1:
            mirrored[key] = mirror([bytes_of(item)], "cpu")
        if key in mirrored:
            return mirrored[key].view_like(item)
        return mirror([item], "cpu").view_like(item) if 0 in item.stride() and item.numel() else transfer.to_host(item)

    return {key: view_on_host(item) for key, item in ours.items()}


def round_trip(
    function: Callable[..., Sequence[Any]], sharing: Sharing, *inputs: Any, meanwhile: Callable[[], None] = lambda: None
) -> list[Any]:
    """Calls `function` on device copies of the CPU `inputs`, and returns its results on the CPU.

    Writes to inputs are copied back, and results share memory with inputs and each other as they do on the device.
    `meanwhile` is called while the device works.
    """
    if not sharing.shared:  # as in most models. What the host does before and after the device's work adds to latency
        results = function(*map(_upload, inputs))
        meanwhile()
        on_host = _download(results, {})
        return [on_host.get(id(item), item) for item in results]
    hosts = {index: inputs[index] for index in sharing.shared}
    if sharing.mutated:
        hosts = dict(zip(hosts, aliasing.in_shared_storages(list(hosts.values())), strict=True))
    mirrored = _upload_shared(hosts, sharing.raw)
    mirror_of = {index: mirrored[id(item.untyped_storage())] for index, item in hosts.items()}
    views = {id(inputs[index]): mirror_of[index].view_like(item) for index, item in hosts.items()}
    moved = [views[id(item)] if index in hosts else _upload(item) for index, item in enumerate(inputs)]
    before = {index: (tensors.locate(moved[index])[0].watch(), _location(moved[index])) for index in sharing.mutated}
    results = function(*moved)
    meanwhile()
    for index, (unwritten, _) in before.items():
        if not unwritten():
            _write_back(hosts[index], mirror_of[index], index in sharing.raw)
            torch.autograd.graph.increment_version(inputs[index])
    reshaped = [index for index, (_, location) in before.items() if _location(moved[index]) != location]
    on_host = _download([*results, *(moved[index] for index in reshaped)], mirrored)
    for index in reshaped:
        with torch.inference_mode(inputs[index].is_inference()), torch.no_grad():
            inputs[index].set_(on_host[id(moved[index])])
    on_host |= {id(moved[index]): inputs[index] for index in hosts}
    return [on_host.get(id(item), item) for item in results]
