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
from torch_vkops.compiler.graph import is_foreign
from torch_vkops.kernels.operand import VECTOR_BYTES, extent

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


class _Twin(NamedTuple):
    """A storage's copy on the other side, in which each byte lies `shift` bytes further on."""

    storage: torch.UntypedStorage
    shift: int

    def view_like(self, tensor: torch.Tensor) -> torch.Tensor:
        view = torch.empty(0, dtype=tensor.dtype, device=self.storage.device)
        view.set_(self.storage, tensor.storage_offset() + self.shift // tensor.itemsize, tensor.shape, tensor.stride())
        dispatch.copy_lazy_bits(view, tensor)
        return view


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def _upload_shared(inputs: Sequence[Any], sharing: Sharing) -> dict[int, _Twin]:
    """By the id of a storage, on either side. Only the part that the inputs span goes up: they may be of a data set."""
    spans: dict[int, tuple[torch.Tensor, int, int]] = {}
    for index in sharing.shared:
        item, storage = inputs[index], inputs[index].untyped_storage()
        start = item.storage_offset() * item.itemsize
        end = start + extent(item.shape, item.stride()) * item.itemsize
        start, end = (0, storage.nbytes()) if index in sharing.raw else (start - start % VECTOR_BYTES, end)
        _, first, last = spans.get(id(storage), (item, start, end))
        spans[id(storage)] = item, min(start, first), max(end, last)
    twins = {}
    for key, (item, start, end) in spans.items():
        there = _bytes_of(item)[start:end].to(DEVICE).untyped_storage()
        twins[key], twins[id(there)] = _Twin(there, -start), _Twin(item.untyped_storage(), start)
    return twins


def _write_back(item: torch.Tensor, there: torch.Tensor, raw: bool) -> None:
    """Only its own elements if possible, since another thread may be working on the rest of its storage."""
    if raw:
        _bytes_of(item).copy_(_bytes_of(there))
        torch.autograd.graph.increment_version(item)
    else:
        with torch.inference_mode(item.is_inference()):
            distinct = tuple(slice(None if stride else 1) for stride in item.stride())  # of an expanded input
            item.detach()[distinct].copy_(there[distinct])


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
                twins[key] = _Twin(_bytes_of(item).cpu().untyped_storage(), 0)
            originals[id(item)] = twins[key].view_like(item) if key in twins else transfer.to_host(item)
        return originals[id(item)]

    return [on_host(item) for item in results]
