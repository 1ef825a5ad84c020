"""Importing this before torch_vkops takes torch's Vulkan slot, so that the package has to use PrivateUse1."""

import ctypes
from pathlib import Path

import torch

_TYPES = torch._C._autograd.DeviceType
_c10 = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libc10.so"))
_guards = (ctypes.c_void_p * 21).in_dll(_c10, "_ZN3c104impl26device_guard_impl_registryE")
_guards[int(_TYPES.Vulkan)] = _guards[int(_TYPES.CPU)]
