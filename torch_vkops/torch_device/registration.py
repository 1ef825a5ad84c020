"""Registers the `vulkan` device type with torch, so that it can be implemented in Python.

Stock wheels know the `vulkan` device type and lack only its device guard. Where a guard cannot be installed, the
PrivateUse1 device is used instead. PrivateUse1 keeps its default name, because once renamed it becomes
`torch.accelerator`, which breaks pinned memory.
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
# The mangled names of c10::impl::device_guard_impl_registry.
_ITANIUM = "_ZN3c104impl26device_guard_impl_registryE"
_MSVC = (
    "?device_guard_impl_registry@impl@c10@@3V?$array@U?$atomic@PEBUDeviceGuardImplInterface@impl@c10@@@std@@"
    "$0BF@@std@@A"
)
_REGISTRIES = {"win32": ("c10.dll", _MSVC), "darwin": ("libc10.dylib", _ITANIUM)}


class _VulkanGuard(_C._acc.DeviceGuard):
    def type_(self, kind: Any = _TYPES.Vulkan) -> Any:  # at exit, a default argument outlives the module's globals
        return kind


def _guards() -> Any:
    """Returns c10's array of device guards, indexed by device type, as a writable ctypes array."""
    library, symbol = _REGISTRIES.get(sys.platform, ("libc10.so", _ITANIUM))
    c10 = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / library))
    return (ctypes.c_void_p * (int(_TYPES.PrivateUse1) + 1)).in_dll(c10, symbol)


@contextlib.contextmanager
def guard_hidden() -> Iterator[None]:
    """Temporarily removes the `vulkan` device guard, for all threads. Do not use it on the PrivateUse1 device."""
    guards, vulkan = _guards(), int(_TYPES.Vulkan)
    ours = guards[vulkan]
    try:
        guards[vulkan] = None
        yield
    finally:
        guards[vulkan] = ours


def _claim_vulkan() -> bool:
    """Installs a device guard for `vulkan`, and returns whether that worked.

    torch accepts a Python guard only for PrivateUse1, so this registers one there, moves it, and restores that slot.
    """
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
        "torch_vkops cannot claim torch's `vulkan` device in this build, and the alternative, PrivateUse1, "
        f"is taken by {_C._get_privateuse1_backend_name()!r}"
    )
NAME = "privateuseone" if ON_PRIVATEUSE1 else "vulkan"
KEY = "PrivateUse1" if ON_PRIVATEUSE1 else "Vulkan"
AUTOGRAD_KEY = "AutogradPrivateUse1" if ON_PRIVATEUSE1 else "AutogradOther"  # other device types share AutogradOther
DEVICE = torch.device(NAME, 0)


def check_device(device: torch.device | str | int | None) -> None:
    """Raises unless `device` is None or names this process's one Vulkan device."""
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
