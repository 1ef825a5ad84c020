"""Convolutions: dense, depthwise and transposed."""

from torch_vkops.ops.conv import aten
