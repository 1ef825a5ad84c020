"""Loads onto our device what was saved from a CUDA device."""

import re
from typing import Any

import torch

from torch_vkops.torch_device.patches import torchscript
from torch_vkops.torch_device.patches.replacing import replace_function
from torch_vkops.torch_device.registration import NAME

_LOCATION = re.compile(r"cuda(:\d+)?")


def _restore(storage: Any, location: str) -> Any:
    return torch.serialization.default_restore_location(storage, NAME) if _LOCATION.fullmatch(location) else None


def _load_torchscript(stock: Any, unit: Any, source: str | bytes, location: Any, *others: Any) -> Any:
    if location is None and any(map(_LOCATION.fullmatch, torchscript.saved_words(source, "data.pkl", "constants.pkl"))):
        location = torchscript.saved_device(source)
    return stock(unit, source, location, *others)


def apply() -> None:
    torch.serialization.register_package(16, lambda storage: None, _restore)  # CUDA's own has the priority 20
    for name in torchscript.LOADERS:
        replace_function(torch._C, name, _load_torchscript)
