"""Pointwise operators, whose shaders are generated from bytecode, except on complex numbers."""

from torch_vkops.ops.pointwise import aten, aten_complex
