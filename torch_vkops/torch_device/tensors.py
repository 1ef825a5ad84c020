"""Plain `torch.Tensor`s whose storage is a Vulkan buffer."""

import ctypes
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch

from torch_vkops import runtime
from torch_vkops.plan.operand import extent
from torch_vkops.plan.planner import check_representable
from torch_vkops.runtime.allocator import Buffer
from torch_vkops.torch_device import internals, placeholders
from torch_vkops.torch_device.registration import DEVICE, ON_PRIVATEUSE1

_C: Any = torch._C
_storage_at = _C._construct_storage_from_data_pointer
_in_inference_mode = torch.is_inference_mode_enabled
set_storage = internals.cpu_kernel(torch.ops.aten.set_.source_Storage_storage_offset)

# torch tells storages apart by address. These are never valid on the host, so C++ code that mistakes
# one for CPU memory fails on every driver, and not only where device addresses are not host addresses.
_TAG_BASE, _TAG_STEP, _TAGS = 1 << 60, 1 << 36, 100_000_000
_next_tag = itertools.chain.from_iterable(
    itertools.repeat(range(_TAG_BASE, _TAG_BASE + _TAGS * _TAG_STEP, _TAG_STEP))
).__next__


def allocate(nbytes: int) -> Buffer:
    if placeholders.state.capture is not None:
        return placeholders.PlaceholderBuffer(nbytes)  # type: ignore[return-value]
    return runtime.context().allocate(nbytes)


def new_storage(buffer: Any, nbytes: int) -> torch.UntypedStorage:
    """torch keeps this Python object, and so the buffer, alive as long as any tensor uses the storage."""
    storage = _storage_at(_next_tag(), DEVICE, nbytes)
    storage.buffer = buffer
    return storage


@functools.cache
def _size_offset() -> int:
    """Where torch's C++ storage keeps its size. Only an allocator may change that, and we can register none."""
    probe = new_storage(None, 0x123456789)
    return 8 * list((ctypes.c_int64 * 10).from_address(probe._cdata)).index(probe.nbytes())


def move_storage(storage: Any, buffer: Buffer, nbytes: int) -> None:
    """Gives a storage, and so all its tensors, another buffer."""
    size = ctypes.c_int64.from_address(storage._cdata + _size_offset())
    touch(storage)
    storage.buffer, size.value = buffer, nbytes


def touch(storage: Any) -> None:
    """Tells whoever watches its buffer, as a write would. For changes that a tensor's address does not show."""
    if isinstance(buffer := getattr(storage, "buffer", None), Buffer):
        buffer.token = None


class _Seed(torch.Tensor):
    """The only way to get a tensor with the Vulkan dispatch key from Python is as a wrapper subclass."""

    __torch_function__ = _C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, *args: Any, **kwargs: Any) -> Any:
        return NotImplemented


@functools.cache
def _template(dtype: torch.dtype, inference: bool) -> torch.Tensor:
    with torch.inference_mode(inference), _C._DisableTorchDispatch():
        if ON_PRIVATEUSE1:
            return _C._acc.create_empty_tensor((0,), dtype)
        return torch.Tensor._make_wrapper_subclass(_Seed, (0,), dtype=dtype, device=DEVICE).data


def wrap(
    buffer: Any, nbytes: int, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, offset: int = 0
) -> torch.Tensor:
    storage = _storage_at(_next_tag(), DEVICE, nbytes)  # `new_storage`, written out on this hot path
    storage.buffer = buffer
    tensor = _template(dtype, _in_inference_mode()).data  # a new tensor with its own version counter
    return set_storage(tensor, storage, offset, shape, strides)


def view_of(
    storage: Any, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, offset: int
) -> torch.Tensor:
    return set_storage(_template(dtype, _in_inference_mode()).data, storage, offset, shape, strides)


def empty(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    nbytes = extent(shape, strides) * dtype.itemsize
    check_representable("a size in bytes of", [nbytes])
    return wrap(allocate(nbytes), nbytes, shape, strides, dtype)


def is_ours(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.device == DEVICE


def locate(tensor: torch.Tensor) -> tuple[Buffer, int]:
    """The buffer of one of our tensors, and the offset in bytes of its first element."""
    try:
        return tensor.untyped_storage().buffer, tensor.storage_offset() * tensor.itemsize  # type: ignore[attr-defined, return-value]
    except AttributeError:
        raise RuntimeError(
            f"torch rebuilt a {DEVICE} tensor from its address, as it does for a slice of a storage, and that "
            "cannot work. Do this on the CPU, and move the tensor afterwards."
        ) from None
