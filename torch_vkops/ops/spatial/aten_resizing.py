"""Kernels for `F.interpolate` in 1-D and 2-D, and for the pixel and channel shuffles."""

from collections.abc import Sequence
from typing import Any

import torch

from torch_vkops.dispatch.out import implements_out
from torch_vkops.dispatch.registry import implements, overrides
from torch_vkops.ops.common import images
from torch_vkops.ops.spatial.resize import MODES, resize
from torch_vkops.plan.operand import MAX_INDEX
from torch_vkops.plan.planner import NoShader
from torch_vkops.plan.symbols import computed

aten = torch.ops.aten
_truncated = computed(torch.sym_int)


def _register(packet: Any, mode: str, sides: int) -> None:
    """Registers the kernels of one of PyTorch's upsampling operators, which resizes `sides` dimensions in `mode`."""
    interpolates = MODES[mode].taps > 1  # such operators take `align_corners` before their scales

    @implements(packet.default)
    def to_size(input: torch.Tensor, size: Sequence[int], *rest: Any) -> torch.Tensor:
        scales = (*rest[interpolates:], *[None] * sides)[:sides]
        return resize(input, size, mode, interpolates and rest[0], [scale or 0.0 for scale in scales])

    # Without this override, tracing would use PyTorch's decomposition into indexing operators.
    @overrides(packet.vec)
    def to_size_or_scale(input: torch.Tensor, size: Sequence[int] | None, *rest: Any) -> torch.Tensor:
        scales = rest[-1]
        if (size is None) == (scales is None) or not input.dim() - 2 == len(size or scales or ()) == sides:
            raise NoShader("its arguments are invalid, and PyTorch's kernel raises the error")
        if any(isinstance(scale, float) and not abs(scale) <= MAX_INDEX for scale in scales or ()):
            raise RuntimeError(f"interpolate: scale_factor must be at most {MAX_INDEX:,}, but is {tuple(scales)}")
        size = size or [_truncated(side * scale) for side, scale in zip(input.shape[2:], scales, strict=True)]
        return resize(input, size, mode, interpolates and rest[0], scales)

    implements_out(packet.out, packet.default)


for _name, _mode in MODES.items():
    for _sides, _packet in _mode.operators.items():
        _register(_packet, _name, _sides)


def _check_shuffle(name: str, input: torch.Tensor, factor: int, *sizes: int) -> None:
    """Raises unless `input` has at least 3 dimensions, and `factor` is positive and divides each of `sizes`."""
    if input.dim() < 3 or factor < 1 or any(size % factor for size in sizes):
        raise RuntimeError(
            f"{name}: input must have at least 3 dimensions, and sizes that a positive factor divides, "
            f"but is {tuple(input.shape)} with a factor of {factor}"
        )


def _blocks(image: torch.Tensor, factor: int) -> torch.Tensor:
    """Returns a view of `image` as (..., channels, factor, factor, height / factor, width / factor)."""
    *batch, height, width = image.shape
    return image.view(*batch, height // factor, factor, width // factor, factor).movedim((-3, -1), (-4, -3))


@implements(aten.pixel_shuffle.default)
def pixel_shuffle(input: torch.Tensor, factor: int) -> torch.Tensor:
    _check_shuffle("pixel_shuffle", input, factor)
    channels, height, width = input.shape[-3:]
    _check_shuffle("pixel_shuffle", input, factor, channels, channels // factor)
    result = images.result(input, (channels // factor**2, height * factor, width * factor))
    blocks = _blocks(result, factor)
    blocks.copy_(input.view(blocks.shape))
    return result


@implements(aten.pixel_unshuffle.default)
def pixel_unshuffle(input: torch.Tensor, factor: int) -> torch.Tensor:
    _check_shuffle("pixel_unshuffle", input, factor, *input.shape[-2:])
    channels, height, width = input.shape[-3:]
    result = images.result(input, (channels * factor**2, height // factor, width // factor))
    blocks = _blocks(input, factor)
    result.view(blocks.shape).copy_(blocks)
    return result


@implements(aten.channel_shuffle.default)
def channel_shuffle(input: torch.Tensor, groups: int) -> torch.Tensor:
    _check_shuffle("channel_shuffle", input, groups, *input.shape[1:2])
    result, each = images.result(input, ()), input.shape[1] // groups
    result.unflatten(1, (each, groups)).copy_(input.unflatten(1, (groups, each)).transpose(1, 2))
    return result
