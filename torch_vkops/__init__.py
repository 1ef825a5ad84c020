"""PyTorch operators on any GPU through Vulkan. Importing registers them, and opens no device.

Public: the names in `__all__`, `torch.vulkan`, and the operators in `torch.ops.vkops` that have no leading
underscore. Every other module of this package is private.
"""

import gc
import importlib
import typing

import torch

# Pause garbage collection: these imports leave no garbage, and a pass over torch's objects would double their time.
_collecting = gc.isenabled()
gc.disable()
try:
    from torch_vkops import functional, integrations, ops  # noqa: F401  (importing ops registers the operators)
    from torch_vkops.errors import FallbackError, FallbackWarning, NoDeviceError, VulkanError
    from torch_vkops.profiler import profile
    from torch_vkops.torch_device import patches, registration
finally:
    if _collecting:
        gc.enable()

# Public names that are imported on first use, and their modules.
_DEFERRED = {
    "compile": "compiler.frozen",
    "define_operator": "custom",
    "explain": "compiler.explain",
    "quantize": "quantization",
    "replace_cuda": "integrations.cuda",
}
if typing.TYPE_CHECKING:
    from torch_vkops.compiler.explain import explain
    from torch_vkops.compiler.frozen import compile
    from torch_vkops.custom import define_operator
    from torch_vkops.integrations.cuda import replace_cuda
    from torch_vkops.quantization import quantize
else:  # so that type checkers still catch a misspelt name

    def __getattr__(name: str) -> object:
        if name not in _DEFERRED:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{_DEFERRED[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *_DEFERRED})


__all__ = [
    "FallbackError",
    "FallbackWarning",
    "NoDeviceError",
    "VulkanError",
    "compile",
    "define_operator",
    "device",
    "explain",
    "functional",
    "profile",
    "quantize",
    "replace_cuda",
]
__version__ = "0.1.0"

patches.apply()
integrations.apply()


def device() -> torch.device:
    """Returns the device in use: `vulkan:0`, or `privateuseone:0` if this torch build's `vulkan` cannot be used."""
    return registration.DEVICE
