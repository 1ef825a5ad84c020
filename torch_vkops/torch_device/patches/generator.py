"""Makes `torch.Generator("vulkan")` work. It is a CPU generator underneath, so a seed gives the CPU's numbers."""

import copy
from typing import Any

import torch

from torch_vkops.torch_device.patches.replacing import replace_constructor
from torch_vkops.torch_device.registration import DEVICE, NAME, check_device


class Generator(torch.Generator):
    """A CPU generator that reports our device."""

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return DEVICE

    def clone_state(self) -> "Generator":
        return copy.copy(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return torch.Generator, (DEVICE,), super().__reduce__()[2]


def _construct(stock: Any, *args: Any, **kwargs: Any) -> torch.Generator:
    device = args[0] if args else kwargs.get("device")
    if not isinstance(device, str | torch.device) or torch.device(device).type != NAME:
        return stock(*args, **kwargs)
    check_device(device)
    return Generator()


def apply() -> None:
    replace_constructor(torch.Generator, _construct)
