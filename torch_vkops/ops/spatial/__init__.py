"""Pooling, resizing, sampling and padding."""

from torch_vkops.ops.spatial import aten_padding, aten_pooling, aten_resizing, aten_sampling
