"""Allocation, views, copies, casts and fills."""

from torch_vkops.ops.copy import aten, aten_memory, flip
