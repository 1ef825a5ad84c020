"""Creates and inspects Vulkan tensors: plain `torch.Tensor`s whose storage has a `Buffer` as its `buffer` attribute."""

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
from torch_vkops.torch_device import internals, placeholders, symbolic_tensor
from torch_vkops.torch_device.registration import DEVICE, ON_PRIVATEUSE1

_C: Any = torch._C
_storage_at = _C._construct_storage_from_data_pointer
_in_inference_mode = torch.is_inference_mode_enabled
set_storage = internals.cpu_kernel(torch.ops.aten.set_.source_Storage_storage_offset)

# torch tells storages apart by data pointer, so each storage gets a fake one, its tag. A tag is never a valid host
# address, so C++ code that mistakes it for CPU memory fails on every driver, even where device addresses are host ones.
_TAG_BASE, _TAG_STEP, _TAGS = 1 << 60, 1 << 36, 100_000_000
_next_tag = itertools.chain.from_iterable(
    itertools.repeat(range(_TAG_BASE, _TAG_BASE + _TAGS * _TAG_STEP, _TAG_STEP))
).__next__


def allocate(nbytes: int) -> Buffer:
    """Allocates a device buffer, or a `PlaceholderBuffer` during a capture."""
    if placeholders.state.capture is not None:
        return placeholders.PlaceholderBuffer(nbytes)  # type: ignore[return-value]
    return runtime.context().allocate(nbytes)


def new_storage(buffer: Any, nbytes: int) -> torch.UntypedStorage:
    """Wraps a buffer in a storage.

    torch keeps the Python storage object, and so the buffer, alive for as long as any tensor uses the storage.
    """
    storage = _storage_at(_next_tag(), DEVICE, nbytes)
    storage.buffer = buffer
    return storage


@functools.cache
def size_offset() -> int:
    """Finds the byte offset of the size field in torch's C++ StorageImpl.

    torch only resizes a storage through an allocator, which Python cannot register, so `move_storage` writes the field.
    """
    probe = new_storage(None, 0x123456789)
    return 8 * list((ctypes.c_int64 * 10).from_address(probe._cdata)).index(probe.nbytes())


def move_storage(storage: Any, buffer: Buffer, nbytes: int) -> None:
    """Gives a storage, and so all its tensors, another buffer and size."""
    size = ctypes.c_int64.from_address(storage._cdata + size_offset())
    notify_watchers(storage)
    storage.buffer, size.value = buffer, nbytes


def notify_watchers(storage: Any) -> None:
    """Notifies the watchers of a storage's buffer (`Buffer.watch`), as a write would.

    Use it for changes that cannot be seen from a tensor's address.
    """
    if isinstance(buffer := getattr(storage, "buffer", None), Buffer):
        buffer.token = None


class _Seed(torch.Tensor):
    """The wrapper subclass that `_template` starts from.

    A wrapper subclass is the only way to create a tensor with the Vulkan dispatch key from Python.
    """

    __torch_function__ = _C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, *args: Any, **kwargs: Any) -> Any:
        return NotImplemented


@functools.cache
def _template(dtype: torch.dtype, inference: bool) -> torch.Tensor:
    """Returns an empty Vulkan tensor. Each read of its `.data` cheaply creates a new tensor object.

    It also gets the two parts of the CPU's dispatch key, which ranks below ours: see `registry.implements_as_on_cpu`.
    Adding them together would replace our autograd key with the CPU's. The CPU's autocast key comes with them, and
    casts only CPU tensors.
    """
    with torch.inference_mode(inference), _C._DisableTorchDispatch():
        if ON_PRIVATEUSE1:
            return _C._acc.create_empty_tensor((0,), dtype)
        dense = _C.DispatchKeySet(_C.DispatchKey.Dense)
        seed = torch.Tensor._make_wrapper_subclass(_Seed, (0,), dtype=dtype, device=DEVICE, _extra_dispatch_keys=dense)
        return torch.Tensor._make_subclass(torch.Tensor, seed.data, device_for_backend_keys=torch.device("cpu")).data


def wrap(
    buffer: Any, nbytes: int, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, offset: int = 0
) -> torch.Tensor:
    """Returns a tensor on a new storage of `nbytes` around `buffer`. `offset` is in elements."""
    storage = _storage_at(_next_tag(), DEVICE, nbytes)  # `new_storage`, inlined on this hot path
    storage.buffer = buffer
    tensor = _template(dtype, _in_inference_mode()).data  # a new tensor with its own version counter
    return set_storage(tensor, storage, offset, shape, strides)


def view_of(
    storage: Any, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, offset: int
) -> torch.Tensor:
    """Returns a tensor on an existing storage. `offset` is in elements."""
    return set_storage(_template(dtype, _in_inference_mode()).data, storage, offset, shape, strides)


def empty(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    if (capture := placeholders.state.capture) is not None and capture.symbolic:
        return symbolic_tensor.empty(shape, strides, dtype)
    nbytes = extent(shape, strides) * dtype.itemsize
    check_representable("a size in bytes of", [nbytes])
    return wrap(allocate(nbytes), nbytes, shape, strides, dtype)


def is_ours(value: object) -> bool:
    """Whether `value` is a tensor on the Vulkan device."""
    return isinstance(value, torch.Tensor) and value.device == DEVICE


def locate(tensor: torch.Tensor) -> tuple[Buffer, int]:
    """Returns a Vulkan tensor's buffer, and the byte offset of its first element in that buffer."""
    try:
        return tensor.untyped_storage().buffer, tensor.storage_offset() * tensor.itemsize  # type: ignore[attr-defined, return-value]
    except AttributeError:
        raise RuntimeError(
            f"torch rebuilt a {DEVICE} tensor from its address, as it does for a slice of a storage, and that "
            "cannot work. Do this on the CPU, and move the tensor afterwards."
        ) from None
