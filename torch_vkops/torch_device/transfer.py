"""Copies dense tensors between the CPU and the Vulkan device as raw bytes."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import torch

from torch_vkops import runtime
from torch_vkops.plan.operand import is_dense, memory_order
from torch_vkops.runtime.allocator import ALIGNMENT, Buffer
from torch_vkops.runtime.staging import CHUNK
from torch_vkops.torch_device import placeholders, tensors
from torch_vkops.torch_device.registration import DEVICE

_C: Any = torch._C
# From this size up, `copy_` beats memmove: it uses several threads, which also share the page faults of a new tensor.
_THREADED_BYTES = 1 << 20
# The most that `upload_together` takes. It leaves half of the staging ring for a download in the same submit. Larger
# uploads gain more from several submits, since the device then copies one chunk while the host fills the next.
_TOGETHER_BYTES = 2 * CHUNK
# The dispatch keys of an ordinary CPU tensor. Any other key marks a tensor whose bytes are not simply its values.
_ORDINARY_KEYS = (
    _C.DispatchKeySet(_C.DispatchKey.CPU)
    .add(_C.DispatchKey.ADInplaceOrView)
    .add(_C.DispatchKey.AutogradCPU)
    .add(_C.DispatchKey.AutocastCPU)
    .raw_repr()
)


def _bytes_of(host: torch.Tensor, start: int, nbytes: int) -> torch.Tensor:
    """Returns part of a dense CPU tensor's memory as a flat uint8 tensor."""
    raw = torch.empty(0, dtype=torch.uint8, device="cpu")
    return raw.set_(host.untyped_storage(), host.storage_offset() * host.itemsize + start, (nbytes,), (1,))


def _address(memory: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


def _is_small(host: torch.Tensor) -> bool:
    """Whether to copy a CPU tensor with memmove: it must be small, and its storage must really hold all its bytes."""
    end = host.storage_offset() * host.itemsize + (nbytes := host.nbytes)
    return nbytes < _THREADED_BYTES and end <= host.untyped_storage().nbytes() and host.data_ptr() != 0


def _fill(host: torch.Tensor, memory: memoryview, start: int) -> None:
    """Fills `memory` with the bytes of a dense CPU tensor, from byte `start` on."""
    if _is_small(host):
        ctypes.memmove(_address(memory), host.data_ptr() + start, len(memory))
    else:
        torch.frombuffer(memory, dtype=torch.uint8).copy_(_bytes_of(host, start, len(memory)))


def _drain(host: torch.Tensor, memory: memoryview, start: int) -> None:
    """Copies `memory` into a dense CPU tensor, from byte `start` on."""
    if _is_small(host):
        ctypes.memmove(host.data_ptr() + start, _address(memory), len(memory))
    else:
        _bytes_of(host, start, len(memory)).copy_(torch.frombuffer(memory, dtype=torch.uint8))


def upload(target: torch.Tensor, host: torch.Tensor) -> None:
    """Copies `host` into `target`, which has the same dense layout."""
    placeholders.needs_host("it takes values from the host")
    runtime.context().staging.upload(*tensors.locate(target), host.nbytes, functools.partial(_fill, host))


def download(host: torch.Tensor, source: torch.Tensor) -> None:
    """Copies `source` into `host`, and raises if an earlier call of this thread has failed on the device."""
    placeholders.needs_host("it reads values on the host")
    context, (buffer, offset) = runtime.context(), tensors.locate(source)
    context.staging.download(buffer, offset, host.nbytes, functools.partial(_drain, host))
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
    placeholders.needs_host("it takes values from the host")
    context, nbytes = runtime.context(), host.nbytes
    context.staging.upload(buffer := context.allocate(nbytes), 0, nbytes, functools.partial(_fill, host))
    return tensors.wrap(buffer, nbytes, host.shape, host.stride(), host.dtype)  # while the device copies


def to_host(source: torch.Tensor) -> torch.Tensor:
    """Returns `source.cpu()`. Plain tensors skip the dispatcher, as in `to_device`."""
    if not _is_plain(source):
        return source.cpu()
    host = torch.empty_strided(source.shape, source.stride(), dtype=source.dtype, device="cpu")
    download(host, source)
    return host


def are_ordinary(values: Sequence[torch.Tensor]) -> bool:
    """Whether all are ordinary CPU tensors, and no mode, tracer or `torch.func` transform has to see calls on them."""
    if _C._len_torch_dispatch_stack() or _C._are_functorch_transforms_active() or _C._is_tracing():
        return False
    for value in values:
        if _C._dispatch_keys(value).raw_repr() & ~_ORDINARY_KEYS:
            return False
    return not torch.overrides.has_torch_function(values)


def dense(host: torch.Tensor) -> torch.Tensor:
    """Returns a CPU tensor, or a copy with the strides that `to` would give it if it has gaps or overlap."""
    return host if _is_dense(host.shape, host.stride()) else host.clone()


def can_upload_together(values: Sequence[torch.Tensor]) -> bool:
    """Whether `upload_together` takes these ordinary tensors: none is empty, and they are small enough."""
    sizes = [value.nbytes for value in values]
    return all(sizes) and sum(sizes) + ALIGNMENT * len(sizes) <= _TOGETHER_BYTES


def upload_together(hosts: Sequence[torch.Tensor]) -> tuple[Buffer, list[int]]:
    """Uploads dense CPU tensors with one transfer, which is left in the open batch.

    Returns the one buffer that holds them, and the aligned byte offset of each.
    """
    placeholders.needs_host("it takes values from the host")
    places, nbytes = [], 0
    for host in hosts:
        first = nbytes + -nbytes % ALIGNMENT
        nbytes = first + host.nbytes
        places.append((host, first, nbytes))

    def fill(memory: memoryview, start: int) -> None:
        stop = start + len(memory)
        for host, first, end in places:
            if first < stop and start < end:
                at = first - start  # negative if the tensor began in an earlier chunk
                _fill(host, memory[max(at, 0) : end - start], max(-at, 0))

    context = runtime.context()
    buffer = context.allocate(nbytes)
    context.staging.upload(buffer, 0, nbytes, fill, early=False)
    return buffer, [first for _, first, _ in places]
