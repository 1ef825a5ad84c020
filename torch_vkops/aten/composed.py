"""Operators that are a few of the others."""

import torch

from torch_vkops.aten.registry import implements, implements_out
from torch_vkops.kernels.plan import NoShader
from torch_vkops.ops import checks

aten = torch.ops.aten
_MOST_PAIRS = 1 << 26


@implements(aten.isin.Tensor_Tensor)
def isin(
    elements: torch.Tensor, test_elements: torch.Tensor, *, assume_unique: bool = False, invert: bool = False
) -> torch.Tensor:
    checks.needs_shader(elements.dtype, test_elements.dtype, integers=True)
    if torch.bool in (elements.dtype, test_elements.dtype):
        raise RuntimeError("isin: neither elements nor test_elements can be torch.bool")
    if elements.numel() * test_elements.numel() > _MOST_PAIRS:
        raise NoShader("its shader compares every pair, and here there are too many")
    found = (elements.reshape(-1, 1) == test_elements.flatten()).any(1).view(elements.shape)
    return ~found if invert else found


implements_out(aten.isin.Tensor_Tensor_out, aten.isin.Tensor_Tensor)


@implements(aten._weight_norm_interface.default)
def weight_norm(v: torch.Tensor, g: torch.Tensor, dim: int = 0) -> tuple[torch.Tensor, torch.Tensor]:
    checks.needs_shader(v.dtype, g.dtype)
    others = [other + 1 for other in range(v.dim()) if other != dim]
    norm = torch.linalg.vector_norm(v.unsqueeze(0), dim=[0, *others], keepdim=True, dtype=torch.float32)
    return (v * (g.reshape(norm.shape[1:]) / norm[0])).to(v.dtype), norm.view(g.shape)


@implements(aten.conj_physical_.default, cached=False)
def conj_physical_(input: torch.Tensor) -> torch.Tensor:
    """torch's own never reaches the fallback."""
    if input.is_complex():
        raise NoShader(f"its shaders do not compute in {input.dtype}")
    return input
