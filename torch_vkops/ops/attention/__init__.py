"""Scaled dot-product attention."""

from torch_vkops.ops.attention import aten, aten_transformer
