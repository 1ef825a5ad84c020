"""Exceptions and warnings. Bad arguments raise the built-in types that PyTorch raises for them."""

import inspect
import warnings

from torch import OutOfMemoryError as OutOfMemoryError  # raised once emptying the caches has not helped


class VulkanError(RuntimeError):
    """A Vulkan call failed, or the validation layer reported a fault."""


class NoDeviceError(VulkanError):
    """There is no Vulkan loader, no driver, or no device with the required features."""


class AllocationError(VulkanError):
    """The driver is out of memory. The runtime catches this, frees its caches and retries."""


class OutOfRangeError(IndexError, RuntimeError):
    """An index was out of range. It has both bases because PyTorch raises either, depending on the operator."""


class FallbackError(RuntimeError):
    """Work meant for Vulkan would have run on the CPU, and `VKOPS_FALLBACK=error` forbids that."""


class FallbackWarning(UserWarning):
    """Work meant for Vulkan ran on the CPU."""


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Issues a warning that points at the nearest caller outside this package, torch and `contextlib`'s decorators."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("torch", "torch_vkops", "contextlib"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
