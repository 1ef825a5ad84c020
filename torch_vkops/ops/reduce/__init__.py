"""Sums and the other reductions."""

from torch_vkops.ops.reduce import aten, aten_composed
