"""Fourier transforms, and what `stft` and `istft` need besides."""

from torch_vkops.ops.spectral import aten, aten_windows
