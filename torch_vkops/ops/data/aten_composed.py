"""Kernels that are composed of a few other operators, and need no shader of their own."""

from collections.abc import Sequence

import torch

from torch_vkops.dispatch import checks
from torch_vkops.dispatch.out import implements_out
from torch_vkops.dispatch.registry import implements
from torch_vkops.plan.planner import NoShader

aten = torch.ops.aten
_MAX_PAIRS = 1 << 26  # that `isin` compares on the device


@implements(aten.isin.Tensor_Tensor)
def isin(
    elements: torch.Tensor, test_elements: torch.Tensor, *, assume_unique: bool = False, invert: bool = False
) -> torch.Tensor:
    checks.needs_shader(elements.dtype, test_elements.dtype, integers=True)
    if torch.bool in (elements.dtype, test_elements.dtype):
        raise RuntimeError("isin: neither elements nor test_elements can be torch.bool")
    if elements.numel() * test_elements.numel() > _MAX_PAIRS:
        raise NoShader("its shader compares every pair, and here there are too many")
    found = (elements.reshape(-1, 1) == test_elements.flatten()).any(1).view(elements.shape)
    return ~found if invert else found


implements_out(aten.isin.Tensor_Tensor_out, aten.isin.Tensor_Tensor)


@implements(aten.equal.default, cached=False)
def equal(input: torch.Tensor, other: torch.Tensor) -> bool:
    checks.same_device("equal", input=input, other=other)
    checks.needs_shader(input.dtype, other.dtype, integers=True)
    return input.shape == other.shape and bool((input == other).all())


@implements(aten.im2col.default)
def im2col(
    input: torch.Tensor, window: Sequence[int], dilation: Sequence[int], padding: Sequence[int], stride: Sequence[int]
) -> torch.Tensor:
    """Implements `F.unfold`, as a copy of a view of the windows."""
    shape = aten.im2col(torch.empty_like(input, device="meta"), window, dilation, padding, stride).shape
    windows = torch.constant_pad_nd(input, [padding[1]] * 2 + [padding[0]] * 2) if any(padding) else input
    for dim, size, spacing, step in zip((input.dim() - 2, input.dim() - 1), window, dilation, stride, strict=True):
        span = (size - 1) * spacing + 1  # the two `min`s keep a step that is never applied from overflowing a stride
        windows = windows.unfold(dim, span, min(step, windows.size(dim)))[..., :: min(spacing, span)]
    return windows.movedim((-2, -1), (-4, -3)).clone(memory_format=torch.contiguous_format).view(shape)


implements_out(aten.im2col.out, aten.im2col.default)


@implements(aten._weight_norm_interface.default)
def weight_norm(v: torch.Tensor, g: torch.Tensor, dim: int = 0) -> tuple[torch.Tensor, torch.Tensor]:
    checks.same_dtype("weight_norm", v=v, g=g)
    checks.needs_shader(v.dtype, g.dtype)
    others = [other + 1 for other in range(v.dim()) if other != dim]
    norm = torch.linalg.vector_norm(v.unsqueeze(0), dim=[0, *others], keepdim=True, dtype=torch.float32)
    return (v * (g.reshape(norm.shape[1:]) / norm[0])).to(v.dtype), norm.view(g.shape)
