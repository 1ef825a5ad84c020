"""Pointwise operators, which all run on one shader."""

from torch_vkops.ops.pointwise import aten
