"""Operators that move or make data: joining, indexing, ranges, searching."""

from torch_vkops.ops.data import (
    aten_composed,
    aten_creating,
    aten_indexing,
    aten_joining,
    aten_scattering,
    search,
    triangle,
)
