"""Kernels for `F.pad` in all its modes."""

from collections.abc import Sequence
from typing import Any

import torch

from torch_vkops.dispatch.out import implements_out
from torch_vkops.dispatch.registry import implements, overrides
from torch_vkops.ops.spatial.pad import pad
from torch_vkops.plan.planner import NoShader

aten = torch.ops.aten


@implements(aten.constant_pad_nd.default)
def constant_pad_nd(input: torch.Tensor, amounts: Sequence[int], value: Any = 0) -> torch.Tensor:
    return pad(input, amounts, "constant", value)


def _register(name: str, mode: str, sides: int) -> None:
    """Registers the kernels of the PyTorch operator `name`, which pads the last `sides` dimensions in `mode`."""
    packet = getattr(aten, name)

    @implements(packet.default)
    def kernel(input: torch.Tensor, amounts: Sequence[int]) -> torch.Tensor:
        if len(amounts) != 2 * sides:
            raise RuntimeError(f"{name}: padding must be {2 * sides} integers, but is {tuple(amounts)}")
        return pad(input, amounts, mode)

    implements_out(packet.out, packet.default)


for _sides in (1, 2, 3):
    _register(f"reflection_pad{_sides}d", "reflect", _sides)
    _register(f"replication_pad{_sides}d", "replicate", _sides)


@overrides(aten._pad_circular.default)
def pad_circular(input: torch.Tensor, amounts: Sequence[int]) -> torch.Tensor:
    if len(amounts) > 6 or any(amount < 0 for amount in amounts):
        raise NoShader("its circular padding takes at most 3 dimensions, and no negative amounts")
    return pad(input, amounts, "circular")
