"""Moves the bytes of a dense tensor to or from a CPU tensor with the same layout."""

import ctypes
import functools

import torch

from torch_vkops import runtime
from torch_vkops.plan.operand import Operand
from torch_vkops.torch_device import placeholders, tensors
from torch_vkops.torch_device.registration import DEVICE

# torch copies on several threads, which also spreads the page faults of a fresh result. Below this, it only adds calls.
_THREADED_BYTES = 1 << 20


def _bytes_of(host: torch.Tensor) -> torch.Tensor:
    raw = torch.empty(0, dtype=torch.uint8, device="cpu")
    return raw.set_(host.untyped_storage(), host.storage_offset() * host.itemsize, (host.nbytes,), (1,))


def _address(memory: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


def _is_small(host: torch.Tensor) -> bool:
    """And so is copied by its address, which must then be that of all its bytes."""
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
    operand = Operand(0, shape, strides, torch.uint8)
    return operand.numel > 0 and operand.is_dense(operand.order)


def _is_plain(tensor: torch.Tensor) -> bool:
    lazy = type(tensor) is not torch.Tensor or tensor.is_neg() or tensor.is_conj()
    return not lazy and _is_dense(tensor.shape, tensor.stride())


def to_device(host: torch.Tensor) -> torch.Tensor:
    """`host.detach().to(DEVICE)`. A plain dense tensor skips the dispatcher, which is most of a small one's time."""
    if not (host.is_cpu and _is_plain(host)):
        return host.detach().to(DEVICE)
    target = tensors.wrap(tensors.allocate(host.nbytes), host.nbytes, host.shape, host.stride(), host.dtype)
    upload(target, host)
    return target


def to_host(source: torch.Tensor) -> torch.Tensor:
    """The same for `source.cpu()`."""
    if not _is_plain(source):
        return source.cpu()
    host = torch.empty_strided(source.shape, source.stride(), dtype=source.dtype, device="cpu")
    download(host, source)
    return host
