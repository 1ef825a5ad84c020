"""Scaled dot-product attention, and rotary embedding."""

from torch_vkops.ops.attention import aten, aten_transformer, rotary
