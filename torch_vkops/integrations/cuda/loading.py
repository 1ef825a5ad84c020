"""Loads onto our device what was saved from a CUDA device."""

import io
import pickletools
import re
import zipfile
from typing import Any

import torch

from torch_vkops.torch_device.patches import torchscript
from torch_vkops.torch_device.patches.replacing import replace_function
from torch_vkops.torch_device.registration import DEVICE, NAME

_LOCATION = re.compile(r"cuda(:\d+)?")


def _restore(storage: Any, location: str) -> Any:
    return torch.serialization.default_restore_location(storage, NAME) if _LOCATION.fullmatch(location) else None


def _has_cuda_tensors(source: str | bytes) -> bool:
    """Whether a saved TorchScript module names a CUDA device in its pickles. torch reports a damaged file itself."""
    try:
        with zipfile.ZipFile(io.BytesIO(source) if isinstance(source, bytes) else source) as archive:
            names = [name for name in archive.namelist() if name.endswith(("/data.pkl", "/constants.pkl"))]
            words = [word for name in names for _, word, _ in pickletools.genops(archive.read(name))]
    except (zipfile.BadZipFile, ValueError):
        return False
    return any(isinstance(word, str) and _LOCATION.fullmatch(word) for word in words)


def _load_torchscript(stock: Any, unit: Any, source: str | bytes, location: Any, *others: Any) -> Any:
    return stock(unit, source, DEVICE if location is None and _has_cuda_tensors(source) else location, *others)


def apply() -> None:
    torch.serialization.register_package(16, lambda storage: None, _restore)  # CUDA's own has the priority 20
    for name in torchscript.LOADERS:
        replace_function(torch._C, name, _load_torchscript)
