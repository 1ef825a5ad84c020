"""Adds `vulkan()` to tensors and modules, and mends the tensor methods that have a fixed list of device types."""

import numbers
from typing import Any, TypeVar

import torch

from torch_vkops.torch_device import internals, tensors
from torch_vkops.torch_device.patches.replacing import replace_builtin
from torch_vkops.torch_device.registration import DEVICE, NAME, check_device

_Module = TypeVar("_Module", bound=torch.nn.Module)
_Device = torch.device | str | int | None
TYPE_PREFIX = f"torch.{NAME}."  # as in "torch.vulkan.FloatTensor"


def _tensor_to_device(
    self: torch.Tensor,
    device: _Device = None,
    non_blocking: bool = False,
    memory_format: torch.memory_format = torch.preserve_format,
) -> torch.Tensor:
    """Returns this tensor on the Vulkan device, as `cuda()` does for CUDA."""
    check_device(device)
    return self.to(DEVICE, non_blocking=non_blocking, memory_format=memory_format)


def _module_to_device(self: _Module, device: _Device = None) -> _Module:
    """Moves this module's parameters and buffers to the Vulkan device, as `cuda()` does for CUDA."""
    check_device(device)
    return self._apply(_tensor_to_device)


def _is_ours(tensor: torch.Tensor) -> bool:
    with torch._C.DisableTorchFunction():  # which would see a call that the program did not make
        return tensors.is_ours(tensor)


def _type(stock: Any, tensor: torch.Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Implements `Tensor.type`, which names a device and a dtype together."""
    if dtype is None and _is_ours(tensor):
        return stock(torch.empty(0, dtype=tensor.dtype, device="cpu")).replace("torch.", TYPE_PREFIX)
    if isinstance(dtype, str) and dtype.startswith(TYPE_PREFIX):
        on_cpu = stock(torch.empty(0, device="cpu"), dtype.replace(TYPE_PREFIX, "torch."))
        return tensor.to(DEVICE, on_cpu.dtype)
    return stock(tensor, *args, **kwargs) if dtype is None and not args else stock(tensor, dtype, *args, **kwargs)


def _new(stock: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Implements `Tensor.new`, which takes sizes, data, or a tensor or storage to share."""
    if not _is_ours(tensor):
        return stock(tensor, *args, **kwargs)
    check_device(kwargs.pop("device", None))
    first = args[0] if args and not kwargs else None
    if isinstance(first, torch.Size):
        return tensor.new_empty(*args)
    if isinstance(first, numbers.Integral | torch.SymInt):
        return tensor.new_empty(args)
    if isinstance(first, torch.Tensor | torch.UntypedStorage | torch.TypedStorage) and len(args) == 1:
        if first.device != DEVICE or getattr(first, "dtype", tensor.dtype) != tensor.dtype:
            raise TypeError(f"new() expected a {tensor.type()}, or its storage, but got a {first.type()}")
        return first[...] if isinstance(first, torch.Tensor) else tensor.new_empty(0).set_(first)
    return stock(torch.empty(0, dtype=tensor.dtype, device="cpu"), *args, **kwargs).to(DEVICE)


def _pin_memory(stock: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Returns an ordinary copy where torch has no accelerator to pin memory for. Uploads gain nothing from pinning."""
    return tensor.clone() if tensor.is_cpu and not internals.other_accelerator() else stock(tensor, *args, **kwargs)


def apply() -> None:
    torch.Tensor.vulkan = _tensor_to_device  # type: ignore[attr-defined]
    torch.nn.Module.vulkan = _module_to_device  # type: ignore[attr-defined]
    replace_builtin(torch.Tensor, "type", _type)
    replace_builtin(torch.Tensor, "new", _new)
    replace_builtin(torch.Tensor, "pin_memory", _pin_memory)
