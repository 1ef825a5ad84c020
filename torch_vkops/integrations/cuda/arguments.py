"""Makes "cuda", "cuda:0" and 0 mean our device wherever torch takes a device.

torch parses devices in C++, so each function that takes one is patched. A `TorchFunctionMode` would see them all, but
it reaches only one thread, and slows every other call.
"""

import os
from typing import Any

import numpy as np
import torch
from torch.utils._device import _device_constructors

from torch_vkops.torch_device import tensors
from torch_vkops.torch_device.patches import autocast
from torch_vkops.torch_device.patches.replacing import replace_builtin, replace_constructor, replace_function
from torch_vkops.torch_device.registration import DEVICE, NAME

_C: Any = torch._C
_MORE_FACTORIES = ("from_file", "frombuffer", "normal")  # that `torch.device` does not reach as a context manager


def _with_index(index: object) -> str:
    """Under `torchrun` a program names the device by its rank, but a process's one device always has the index 0."""
    return f"{NAME}:{0 if str(index) == os.environ.get('LOCAL_RANK') else index}"


def translated(device: Any) -> Any:
    """Returns our device's name for a CUDA device or an index. Anything else passes through."""
    if (type(device) is int or isinstance(device, np.integer)) and device >= 0:
        return _with_index(device)
    if isinstance(device, str | torch.device) and (parts := str(device).partition(":"))[0] == "cuda":
        return _with_index(parts[2]) if parts[1] else NAME
    return device


def with_device_first(stock: Any, *args: Any, **kwargs: Any) -> Any:
    """Calls a function that takes a device as its first argument, or by keyword."""
    return with_device_keyword(stock, *map(translated, args[:1]), *args[1:], **kwargs)


def with_device_keyword(stock: Any, *args: Any, **kwargs: Any) -> Any:
    if "device" in kwargs:
        kwargs["device"] = translated(kwargs["device"])
    return stock(*args, **kwargs)


def _factory(stock: Any, *args: Any, **kwargs: Any) -> Any:
    kwargs.pop("pin_memory", None)
    return with_device_keyword(stock, *args, **kwargs)


def _method(stock: Any, owner: Any, *args: Any, **kwargs: Any) -> Any:
    return with_device_keyword(stock, owner, *map(translated, args[:1]), *args[1:], **kwargs)


def _device(stock: Any, *args: Any, **kwargs: Any) -> torch.device:
    """Constructs a `torch.device`. Given only an index, torch would look for an accelerator of its own."""
    is_index = len(args) == 1 and type(args[0]) is int
    return stock(translated(args[0] if is_index else stock(*args, **kwargs)))


def _stream_or_event(stock: Any, *args: Any, **kwargs: Any) -> Any:
    """Constructs a `torch.Stream` or a `torch.Event`, whose default device is the accelerator."""
    if not args and "stream_id" not in kwargs and kwargs.get("device") is None:
        kwargs["device"] = DEVICE
    return with_device_first(stock, *args, **kwargs)


def _cuda(stock: Any, owner: Any, device: Any = None, *args: Any, **kwargs: Any) -> Any:
    return owner.vulkan(translated(device), *args, **kwargs)


def _autocast_state(stock: Any, *args: Any, **kwargs: Any) -> Any:
    """Calls a function for autocast state, where no device type means CUDA."""
    if "device_type" in kwargs:
        return stock(*args, **kwargs | {"device_type": translated(kwargs["device_type"])})
    if args and isinstance(args[0], str):
        return stock(translated(args[0]), *args[1:], **kwargs)
    return stock(NAME, *args, **kwargs)


def _cast_for_custom_fwd(stock: Any, value: Any, device_type: str, dtype: torch.dtype) -> Any:
    return stock(value, translated(device_type), dtype)


def _count_as_cuda() -> None:
    """Makes `x.is_cuda` true on our device, in compiled code too, since programs move data by it."""
    variables: Any = torch._dynamo.variables
    constant = variables.ConstantVariable.create
    variables.TensorVariable.method_attr_is_cuda = lambda tensor, _: constant(tensor.device == DEVICE)
    torch.Tensor.is_cuda = property(tensors.is_ours)  # type: ignore[assignment]


def apply() -> None:
    factories = {function.__name__ for function in _device_constructors()}.union(_MORE_FACTORIES)
    factories |= {name for name in dir(_C._VariableFunctions) if name.endswith("_like")}
    for name in factories & vars(torch).keys():
        replace_builtin(torch, name, _factory)
    for name in ("fftfreq", "rfftfreq"):
        replace_builtin(torch.fft, name, _factory)
    for name in dir(torch.Tensor):
        if name.partition("_")[0] == "new":
            replace_builtin(torch.Tensor, name, _factory)
    replace_builtin(torch.Tensor, "to", _method)
    replace_builtin(_C._nn, "_parse_to", with_device_first)  # for `Module.to`
    replace_builtin(torch.Tensor, "cuda", _cuda)
    replace_function(torch.nn.Module, "cuda", _cuda)
    replace_builtin(torch.Tensor, "pin_memory", lambda stock, tensor, *_, **__: tensor.clone())
    _count_as_cuda()
    replace_constructor(torch.device, _device)
    replace_constructor(torch.Generator, with_device_first)
    replace_constructor(torch.Stream, _stream_or_event)
    replace_constructor(torch.Event, _stream_or_event)
    for name in (*autocast.QUERIES, "set_autocast_enabled"):
        replace_builtin(torch, name, _autocast_state)
    replace_function(torch.amp.autocast_mode, "_cast", _cast_for_custom_fwd)
    replace_builtin(torch, "get_autocast_gpu_dtype", lambda stock: torch.get_autocast_dtype(NAME))
    replace_builtin(torch, "set_autocast_gpu_dtype", lambda stock, dtype: torch.set_autocast_dtype(NAME, dtype))
