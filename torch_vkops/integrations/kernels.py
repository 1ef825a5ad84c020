"""Lets `kernelize` take our device. It has no kernels for it, so each layer keeps its own `forward`."""

from typing import Any

from torch_vkops.torch_device.patches.replacing import replace_function
from torch_vkops.torch_device.registration import NAME


def _validate(stock: Any, *args: Any, **kwargs: Any) -> Any:
    return None if args == (NAME,) else stock(*args, **kwargs)


def _patch(kernelize: Any) -> None:
    replace_function(kernelize, "_validate_device_type", _validate)


PATCHES = {"kernels._internals.layer.kernelize": _patch, "kernels.layer.kernelize": _patch}
