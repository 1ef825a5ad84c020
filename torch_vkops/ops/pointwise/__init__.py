"""Pointwise operators, which run as bytecode on one interpreter shader, except on complex numbers."""

from torch_vkops.ops.pointwise import aten, aten_complex
