"""Kernels for allocation, views, and changes to a tensor's size or storage."""

from collections.abc import Sequence
from typing import Any

import torch

from torch_vkops.dispatch.registry import implements, implements_as_on_cpu, implements_directly
from torch_vkops.plan.operand import dense_strides, extent
from torch_vkops.plan.planner import check_representable
from torch_vkops.torch_device import internals, tensors
from torch_vkops.torch_device.registration import check_device

aten = torch.ops.aten

# These operators only read or change metadata, so PyTorch's CPU kernels work on our tensors.
for _operator in (
    aten.as_strided.default,
    aten.view.default,
    aten._reshape_alias.default,
    aten.unfold.default,
    aten.view_as_real.default,
    aten.view_as_complex.default,
    aten.is_set_to.default,
    aten.set_.source_Storage,
    aten.set_.source_Tensor,
):
    implements_as_on_cpu(_operator)


# There is one queue, so memory is always reused in order and `record_stream` has nothing to do.
implements_directly(aten.record_stream.default, lambda tensor, stream: None)


def _strides(size: Sequence[int], memory_format: torch.memory_format | None) -> tuple[int, ...]:
    if memory_format in (None, torch.contiguous_format):
        return dense_strides(size)
    return torch.empty(size, device="meta", memory_format=memory_format).stride()


def _check_layout(size: Sequence[int], stride: Sequence[int]) -> None:
    if len(size) != len(stride) or min((*size, *stride), default=0) < 0:
        raise RuntimeError(f"size {tuple(size)} and stride {tuple(stride)} must be equally long and not negative")
    check_representable("a stride of", stride)


@implements(aten.empty_strided.default)
def empty_strided(size: Sequence[int], stride: Sequence[int], **options: Any) -> torch.Tensor:
    check_device(options.get("device"))
    _check_layout(size, stride)
    if options.get("pin_memory"):
        raise RuntimeError("pin_memory is only supported for CPU tensors")
    return tensors.empty(size, stride, options.get("dtype") or torch.get_default_dtype())


@implements(aten.empty.memory_format)
def empty(size: Sequence[int], memory_format: torch.memory_format | None = None, **options: Any) -> torch.Tensor:
    return empty_strided(size, _strides(size, memory_format), **options)


@implements(aten.set_.source_Storage_storage_offset, cached=False)
def set_(
    tensor: torch.Tensor, storage: Any, offset: int, size: Sequence[int], stride: Sequence[int] = ()
) -> torch.Tensor:
    """Points `tensor` at `storage`. A storage that is too short grows, and its other views see the new memory."""
    stride = stride or dense_strides(size)
    _check_layout(size, stride)
    needed = (offset + extent(size, stride)) * tensor.itemsize
    storage = storage if isinstance(storage, torch.UntypedStorage) else internals.untyped(storage)
    if storage.device != tensor.device:
        raise RuntimeError(f"set_: the tensor is on {tensor.device}, but the storage is on {storage.device}")
    if 0 not in size and needed > storage.nbytes():
        longer = tensors.empty((needed,), (1,), torch.uint8)
        longer[: storage.nbytes()].copy_(longer.new_empty(0).set_(storage))
        tensors.move_storage(storage, tensors.locate(longer)[0], needed)
    tensors.notify_watchers(tensor.untyped_storage())
    tensors.set_storage(tensor, storage, offset, size, stride)
    return tensor


_stock_as_strided_ = internals.cpu_kernel(aten.as_strided_.default)


def _as_strided_(tensor: torch.Tensor, *layout: Any) -> torch.Tensor:
    """Changes a tensor's layout in place, and notifies whatever watches its buffer.

    Every other in-place operator that changes only a tensor's shape or strides calls this one.
    """
    tensors.notify_watchers(tensor.untyped_storage())
    _stock_as_strided_(tensor, *layout)
    return tensor


implements_directly(aten.as_strided_.default, _as_strided_)


@implements(aten.set_.default, cached=False)
def set_empty(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.set_(tensor.new_empty(0).untyped_storage())


@implements(aten.resize_.default, cached=False)
def resize_(
    tensor: torch.Tensor, size: Sequence[int], memory_format: torch.memory_format | None = None
) -> torch.Tensor:
    if memory_format is None and tuple(size) == tensor.shape:
        return tensor
    return set_(tensor, tensor.untyped_storage(), int(tensor.storage_offset()), size, _strides(size, memory_format))
