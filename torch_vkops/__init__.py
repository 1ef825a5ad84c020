"""PyTorch operators on any GPU through Vulkan. Importing registers them, and opens no device.

Public: the names in `__all__`, `torch.vulkan`, and the operators in `torch.ops.vkops` that have no leading
underscore. Every other module of this package is private.
"""

import torch

from torch_vkops import aten, functional  # noqa: F401  (importing aten registers its kernels)
from torch_vkops.backend import module, patches, registration
from torch_vkops.compiler.explain import explain
from torch_vkops.compiler.frozen import compile
from torch_vkops.errors import FallbackError, FallbackWarning, NoDeviceError, VulkanError
from torch_vkops.profiler import profile

__all__ = [
    "FallbackError",
    "FallbackWarning",
    "NoDeviceError",
    "VulkanError",
    "compile",
    "device",
    "explain",
    "functional",
    "profile",
]
__version__ = "0.1.0"

registration.install(module)
patches.apply()


def device() -> torch.device:
    """The device in use: `vulkan:0`, or `privateuseone:0` where torch's own Vulkan slot cannot be had."""
    return registration.DEVICE
