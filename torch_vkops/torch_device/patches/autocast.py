"""Keeps autocast off on the Vulkan device. Unpatched, torch raises even for querying or disabling it there."""

import contextlib
import functools
from typing import Any

import torch

from torch_vkops.torch_device.registration import NAME

_stock_is_enabled = torch.is_autocast_enabled


class _IsEnabled:
    """Replaces `torch.is_autocast_enabled`.

    It compares equal to the original, because Dynamo's tables hold whichever of the two it found when it was imported.
    """

    def __call__(self, *args: Any, **kwargs: Any) -> bool:
        if args == (NAME,) or kwargs.get("device_type") == NAME:
            return False
        return _stock_is_enabled(*args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return other is self or other is _stock_is_enabled

    def __hash__(self) -> int:
        return hash(_stock_is_enabled)

    def __reduce__(self) -> str:
        return _stock_is_enabled.__name__


class _Off(contextlib.nullcontext, contextlib.ContextDecorator):
    """The no-op context manager and decorator that `torch.autocast` returns when disabled on the Vulkan device."""


@functools.wraps(torch.autocast.__init__)  # Dynamo reads the class's signature
def _new(cls: type, device_type: Any = None, dtype: Any = None, enabled: Any = True, *args: Any, **kwargs: Any) -> Any:
    """Replaces `torch.autocast.__new__`."""
    if device_type != NAME:
        return object.__new__(cls)
    if enabled:
        raise RuntimeError(
            f"there is no autocast on {NAME}. Cast the model and its inputs with .half() or .bfloat16()."
        )
    return _Off()


def apply() -> None:
    is_enabled: Any = functools.update_wrapper(_IsEnabled(), _stock_is_enabled)
    torch.jit._builtins._register_builtin(is_enabled, "aten::is_autocast_enabled")
    torch.is_autocast_enabled = is_enabled
    torch.autocast.__new__ = staticmethod(_new)  # type: ignore[method-assign]
