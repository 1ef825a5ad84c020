"""Operators that move or generate data: concatenation, indexing, ranges, searching and triangles."""

from torch_vkops.ops.data import (
    aten_composed,
    aten_creating,
    aten_indexing,
    aten_joining,
    aten_scattering,
    search,
    triangle,
)
