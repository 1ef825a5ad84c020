"""Copies a dense Vulkan tensor to or from a CPU tensor with the same layout."""

import ctypes
import functools

import torch

from torch_vkops import runtime
from torch_vkops.plan.operand import is_dense, memory_order
from torch_vkops.torch_device import placeholders, tensors
from torch_vkops.torch_device.registration import DEVICE

# From this size up, `copy_` beats memmove: it uses several threads, which also share the page faults of a new tensor.
_THREADED_BYTES = 1 << 20


def _bytes_of(host: torch.Tensor) -> torch.Tensor:
    """Returns a dense CPU tensor's memory as a flat uint8 tensor."""
    raw = torch.empty(0, dtype=torch.uint8, device="cpu")
    return raw.set_(host.untyped_storage(), host.storage_offset() * host.itemsize, (host.nbytes,), (1,))


def _address(memory: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


def _is_small(host: torch.Tensor) -> bool:
    """Whether to copy a CPU tensor with memmove: it must be small, and its storage must really hold all its bytes."""
    end = host.storage_offset() * host.itemsize + host.nbytes
    return host.nbytes < _THREADED_BYTES and end <= host.untyped_storage().nbytes() and host.data_ptr() != 0


def upload(target: torch.Tensor, host: torch.Tensor) -> None:
    placeholders.needs_host("it takes values from the host")
    raw = None if _is_small(host) else _bytes_of(host)

    def fill(memory: memoryview, start: int) -> None:
        if raw is None:
            ctypes.memmove(_address(memory), host.data_ptr() + start, len(memory))
        else:
            torch.frombuffer(memory, dtype=torch.uint8).copy_(raw[start : start + len(memory)])

    runtime.context().staging.upload(*tensors.locate(target), host.nbytes, fill)


def download(host: torch.Tensor, source: torch.Tensor) -> None:
    """Copies `source` into `host`, and raises if an earlier call of this thread has failed on the device."""
    placeholders.needs_host("it reads values on the host")
    raw = None if _is_small(host) else _bytes_of(host)

    def drain(memory: memoryview, start: int) -> None:
        if raw is None:
            ctypes.memmove(host.data_ptr() + start, _address(memory), len(memory))
        else:
            raw[start : start + len(memory)].copy_(torch.frombuffer(memory, dtype=torch.uint8))

    context, (buffer, offset) = runtime.context(), tensors.locate(source)
    context.staging.download(buffer, offset, host.nbytes, drain)
    context.faults.check(buffer)


@functools.lru_cache(256)
def _is_dense(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    """Whether a layout is non-empty, and has no gaps or overlap in some order of its dimensions."""
    return 0 not in shape and is_dense(shape, strides, memory_order(strides))


def _is_plain(tensor: torch.Tensor) -> bool:
    """Whether a tensor can be copied as raw bytes: dense, not a subclass, and not lazily negated or conjugated."""
    lazy = type(tensor) is not torch.Tensor or tensor.is_neg() or tensor.is_conj()
    return not lazy and _is_dense(tensor.shape, tensor.stride())


def to_device(host: torch.Tensor) -> torch.Tensor:
    """Returns `host.detach().to(DEVICE)`. Plain tensors skip the dispatcher, which dominates a small copy's time."""
    if not (host.is_cpu and _is_plain(host)):
        return host.detach().to(DEVICE)
    target = tensors.wrap(tensors.allocate(host.nbytes), host.nbytes, host.shape, host.stride(), host.dtype)
    upload(target, host)
    return target


def to_host(source: torch.Tensor) -> torch.Tensor:
    """Returns `source.cpu()`. Plain tensors skip the dispatcher, as in `to_device`."""
    if not _is_plain(source):
        return source.cpu()
    host = torch.empty_strided(source.shape, source.stride(), dtype=source.dtype, device="cpu")
    download(host, source)
    return host
