"""Makes torch accept tensors on a device that is implemented in Python.

Stock wheels know the `vulkan` device and lack only its device guard. Where we cannot supply that, the stand-by is
PrivateUse1. It is not renamed, because a renamed one becomes `torch.accelerator` and breaks pinned memory.
"""

import contextlib
import ctypes
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

_C: Any = torch._C
_TYPES = _C._autograd.DeviceType
_ITANIUM = "_ZN3c104impl26device_guard_impl_registryE"
_MSVC = (
    "?device_guard_impl_registry@impl@c10@@3V?$array@U?$atomic@PEBUDeviceGuardImplInterface@impl@c10@@@std@@"
    "$0BF@@std@@A"
)
_REGISTRIES = {"win32": ("c10.dll", _MSVC), "darwin": ("libc10.dylib", _ITANIUM)}


class _VulkanGuard(_C._acc.DeviceGuard):
    def type_(self, kind: Any = _TYPES.Vulkan) -> Any:  # a default outlives this module's globals at exit
        return kind


def _guards() -> Any:
    """torch's table of device guards, by device type."""
    library, symbol = _REGISTRIES.get(sys.platform, ("libc10.so", _ITANIUM))
    c10 = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / library))
    return (ctypes.c_void_p * (int(_TYPES.PrivateUse1) + 1)).in_dll(c10, symbol)


@contextlib.contextmanager
def guard_hidden() -> Iterator[None]:
    """Inside, torch knows no `vulkan` device, on any thread. Not for the stand-by."""
    guards, vulkan = _guards(), int(_TYPES.Vulkan)
    ours = guards[vulkan]
    try:
        guards[vulkan] = None
        yield
    finally:
        guards[vulkan] = ours


def _claim_vulkan() -> bool:
    """torch takes a Python guard for PrivateUse1 alone, so register one there, move it, and restore that slot."""
    vulkan, spare = int(_TYPES.Vulkan), int(_TYPES.PrivateUse1)
    try:
        guards = _guards()
    except (OSError, ValueError):
        return False
    if guards[vulkan]:
        return False
    previous, guards[spare] = guards[spare], None
    try:
        _C._acc.register_python_privateuseone_device_guard(_VulkanGuard())
        guards[vulkan] = guards[spare]
    finally:
        guards[spare] = previous
    return bool(guards[vulkan])


ON_PRIVATEUSE1 = not _claim_vulkan()
if ON_PRIVATEUSE1 and hasattr(torch, _C._get_privateuse1_backend_name()):
    raise ImportError(
        "torch_vkops cannot claim torch's `vulkan` device in this build, and its stand-by, PrivateUse1, "
        f"is taken by {_C._get_privateuse1_backend_name()!r}"
    )
NAME = "privateuseone" if ON_PRIVATEUSE1 else "vulkan"
KEY = "PrivateUse1" if ON_PRIVATEUSE1 else "Vulkan"
AUTOGRAD_KEY = "AutogradPrivateUse1" if ON_PRIVATEUSE1 else "AutogradOther"  # the latter also serves other back ends
DEVICE = torch.device(NAME, 0)


def check_device(device: torch.device | str | int | None) -> None:
    if device is None or device == DEVICE:
        return
    if not isinstance(device, int):
        device = torch.device(device)
        if device.type not in (NAME, "vulkan"):
            raise ValueError(f"expected a {NAME} device, but got {device}")
        device = device.index or 0
    if device != 0:
        raise RuntimeError(
            f"there is no device {NAME}:{device}: a process has one Vulkan device, {DEVICE}. "
            "Choose which GPU that is with VKOPS_DEVICE."
        )
