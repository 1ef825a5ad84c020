"""Convolutions: dense, depthwise and transposed."""

from torch_vkops.ops.conv import aten, conv1x1, conv2d, conv3d, separable

FUSED = (conv2d.fused.overload, conv3d.conv3d.overload)  # the convolutions that the compiler fuses into
