"""Decomposes the fused operators of PyTorch's transformer modules.

The modules call these operators for CPU tensors, so they appear in the graph when a CPU model is compiled.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_vkops.dispatch.registry import implements_composite

aten = torch.ops.aten
_KEY_PADDING = 1  # the `mask_type` of a (batch, keys) padding mask


@implements_composite(aten._native_multi_head_attention.default)
def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Computes multi-head attention from linear layers and attention. A nonzero in `mask` hides that key."""
    if query is key and key is value:
        parts = F.linear(query, qkv_weight, qkv_bias).chunk(3, -1)
    else:
        parts = tuple(map(F.linear, (query, key, value), qkv_weight.chunk(3), qkv_bias.chunk(3)))
    query, key, value = (part.unflatten(-1, (heads, width // heads)).transpose(1, 2) for part in parts)
    visible = None if mask is None else (mask[:, None, None] if mask_type == _KEY_PADDING else mask) == 0
    weights = None
    if need_weights:
        scores = query * (width // heads) ** -0.5 @ key.mT
        weights = (scores if visible is None else scores.where(visible, -torch.inf)).softmax(-1)
        mixed, weights = weights @ value, weights.mean(1) if average_weights else weights
    else:
        mixed = F.scaled_dot_product_attention(query, key, value, visible)
    return F.linear(mixed.transpose(1, 2).flatten(2), out_weight, out_bias), weights


@implements_composite(aten._transformer_encoder_layer_fwd.default)
def encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    """Computes `nn.TransformerEncoderLayer`. Its two norms and two linear layers are each a weight and a bias."""
    qkv_weight, qkv_bias, out_weight, out_bias, use_gelu, norm_first, eps = rest[:7]
    first_norm, second_norm, up, down = (rest[at : at + 2] for at in range(7, 15, 2))
    mask, mask_type, *_ = *rest[15:], None, None

    def attend(x: Tensor) -> Tensor:
        weights = qkv_weight, qkv_bias, out_weight, out_bias
        return multi_head_attention(x, x, x, width, heads, *weights, mask, False, False, mask_type)[0]

    def feed_forward(x: Tensor) -> Tensor:
        return F.linear((F.gelu if use_gelu else F.relu)(F.linear(x, *up)), *down)

    for block, (gain, shift) in ((attend, first_norm), (feed_forward, second_norm)):
        if norm_first:
            x = x + block(F.layer_norm(x, (width,), gain, shift, eps))
        else:
            x = F.layer_norm(x + block(x), (width,), gain, shift, eps)
    return x
