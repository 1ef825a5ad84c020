"""Pointwise operators, which all run as bytecode on one interpreter shader."""

from torch_vkops.ops.pointwise import aten
