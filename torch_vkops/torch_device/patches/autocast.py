"""Makes torch's functions for autocast state take the Vulkan device. `torch.autocast` is built on them."""

from typing import Any

import torch

from torch_vkops.torch_device import autocast
from torch_vkops.torch_device.patches.replacing import replace_builtin
from torch_vkops.torch_device.registration import NAME

QUERIES = ("is_autocast_enabled", "get_autocast_dtype", "set_autocast_dtype")


def _on_our_state(stock: Any, *args: Any, **kwargs: Any) -> Any:
    if args and args[0] == NAME:
        return stock(autocast.STATE, *args[1:], **kwargs)
    if kwargs and kwargs.get("device_type") == NAME:
        kwargs["device_type"] = autocast.STATE
    return stock(*args, **kwargs)


def _set_enabled(stock: Any, *args: Any, **kwargs: Any) -> None:
    if (args[0] if args else kwargs.get("device_type")) != NAME:
        return stock(*args, **kwargs)
    return autocast.set_enabled(kwargs["enabled"] if "enabled" in kwargs else args[1])


def apply() -> None:
    for name in QUERIES:
        replace_builtin(torch, name, _on_our_state)
    replace_builtin(torch._C, "_is_autocast_available", _on_our_state)
    replace_builtin(torch, "set_autocast_enabled", _set_enabled)
