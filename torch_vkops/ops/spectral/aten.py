"""Kernels for the three operators behind `torch.fft` and `stft`, and for the overlap-add in `istft`."""

from collections.abc import Sequence

import torch

from torch_vkops.dispatch import checks
from torch_vkops.dispatch.out import implements_out
from torch_vkops.dispatch.registry import implements, implements_composite
from torch_vkops.ops.spectral.fft import fft
from torch_vkops.plan.planner import NoShader, ceil_div

aten = torch.ops.aten


# These are composite so that the compiler traces our operator, whose fake kernel knows the strides of its result.
@implements_composite(aten._fft_r2c.default)
def real_to_complex(input: torch.Tensor, dims: Sequence[int], normalization: int, onesided: bool) -> torch.Tensor:
    return fft(input, "to_half" if onesided else "forward", dims, normalization)


@implements_composite(aten._fft_c2r.default)
def complex_to_real(input: torch.Tensor, dims: Sequence[int], normalization: int, length: int) -> torch.Tensor:
    return fft(input, "from_half", dims, normalization, length)


@implements_composite(aten._fft_c2c.default)
def complex_to_complex(input: torch.Tensor, dims: Sequence[int], normalization: int, forward: bool) -> torch.Tensor:
    return fft(input, "forward" if forward else "inverse", dims, normalization) if dims else input.clone()


for _packet in (aten._fft_r2c, aten._fft_c2r, aten._fft_c2c):
    implements_out(_packet.out, _packet.default)


@implements(aten.unfold_backward.default)
def overlap_add(frames: torch.Tensor, shape: Sequence[int], dim: int, size: int, step: int) -> torch.Tensor:
    """Adds up frames of `size` elements that start `step` apart along `dim`, which undoes the layout of `unfold`.

    Each frame is padded to whole hops of `step`, and the frames with zeros, so that one view lists every hop's terms.
    """
    checks.needs_shader(torch.float32 if frames.dtype == torch.complex64 else frames.dtype)
    if not shape or not frames.numel() or step < 1:
        raise NoShader("it has no frames to add")
    dim = checks.dimension("unfold_backward", dim, len(shape))
    count, hops = frames.size(dim), ceil_div(size, step)
    padded = torch.constant_pad_nd(frames.movedim(dim, -2), [0, hops * step - size, hops - 1, hops - 1]).contiguous()
    *outer, frame, _ = padded.stride()
    terms = padded[..., (hops - 1) * step :].as_strided(
        (*padded.shape[:-2], count + hops - 1, hops, step),
        (*outer, frame, (hops - 1) * step, 1),
    )
    sums = terms.sum(-2).flatten(-2)
    return torch.constant_pad_nd(sums, [0, shape[dim] - sums.size(-1)]).movedim(-1, dim).contiguous()
