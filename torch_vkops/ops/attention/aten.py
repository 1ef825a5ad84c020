"""The kernel for `scaled_dot_product_attention`, which PyTorch would decompose into nine or more operators."""

import torch

from torch_vkops.dispatch import checks
from torch_vkops.dispatch.registry import implements, overrides
from torch_vkops.ops.attention.attention import attention
from torch_vkops.plan.planner import NoShader

aten = torch.ops.aten


@overrides(aten.scaled_dot_product_attention.default)
def scaled_dot_product_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    checks.needs_shader(query.dtype)
    if dropout_p > 0:
        raise NoShader("its shaders have no dropout")
    return attention(query, key, value, attn_mask, is_causal, scale, enable_gqa)


@implements(aten._nested_tensor_from_mask_left_aligned.default, cached=False)
def _is_left_aligned(input: torch.Tensor, mask: torch.Tensor) -> bool:
    """Checks on the CPU whether a padding mask is left-aligned.

    nn.TransformerEncoder calls this before it looks at the device, and needs the answer as a Python bool.
    """
    shape_only = torch.empty((), device="cpu").expand(input.shape)
    return aten._nested_tensor_from_mask_left_aligned.default(shape_only, mask.cpu())
