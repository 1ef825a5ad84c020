"""Kernels for `F.interpolate`, and for the pixel and channel shuffles."""

from collections.abc import Sequence
from typing import Any

import torch

from torch_vkops.dispatch.out import implements_out
from torch_vkops.dispatch.registry import implements, overrides
from torch_vkops.ops.common import images
from torch_vkops.ops.spatial import byte_weights, resample, resize
from torch_vkops.plan.operand import MAX_INDEX
from torch_vkops.plan.planner import NoShader
from torch_vkops.plan.symbols import computed

aten = torch.ops.aten
_truncated = computed(torch.sym_int)


def _resize(
    antialias: bool,
    input: torch.Tensor,
    size: Sequence[int],
    mode: str,
    align_corners: bool,
    scales: Sequence[float] | None,
) -> torch.Tensor:
    """Calls the operator that suits the dtype and `antialias`."""
    if input.dtype != torch.uint8 or len(size) != 2 or resize.MODES[mode].taps == 1:
        return (resample.antialiased if antialias else resize.resize)(input, size, mode, align_corners, scales)
    resize.check_sizes(input, size, mode, scales)
    scales, options = scales or (0, 0), (mode, align_corners, antialias)
    down = byte_weights.table(input, 2, size[0], scales[0], *options)
    across = byte_weights.table(input, 3, size[1], scales[1], *options)
    return resample.resize_bytes(input, down, across)


def _register(packet: Any, mode: str, sides: int, antialias: bool = False) -> None:
    """Registers the kernels of one of PyTorch's upsampling operators, which resizes `sides` dimensions in `mode`."""
    interpolates = resize.MODES[mode].taps > 1  # such operators take `align_corners` before their scales

    @implements(packet.default)
    def to_size(input: torch.Tensor, size: Sequence[int], *rest: Any) -> torch.Tensor:
        scales = (*rest[interpolates:], *[None] * sides)[:sides]
        return _resize(antialias, input, size, mode, interpolates and rest[0], [scale or 0.0 for scale in scales])

    # Without this override, tracing would use PyTorch's decomposition into indexing operators.
    @overrides(packet.vec)
    def to_size_or_scale(input: torch.Tensor, size: Sequence[int] | None, *rest: Any) -> torch.Tensor:
        scales = rest[-1]
        if (size is None) == (scales is None) or not input.dim() - 2 == len(size or scales or ()) == sides:
            raise NoShader("its arguments are invalid, and PyTorch's kernel raises the error")
        if any(isinstance(scale, float) and not abs(scale) <= MAX_INDEX for scale in scales or ()):
            raise RuntimeError(f"interpolate: scale_factor must be at most {MAX_INDEX:,}, but is {tuple(scales)}")
        size = size or [_truncated(side * scale) for side, scale in zip(input.shape[2:], scales, strict=True)]
        return _resize(antialias, input, size, mode, interpolates and rest[0], scales)

    implements_out(packet.out, packet.default)


for _name, _mode in resize.MODES.items():
    for _sides, _packet in _mode.operators.items():
        _register(_packet, _name, _sides)
    if _mode.antialiased:
        _register(_mode.antialiased, _name, 2, antialias=True)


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
