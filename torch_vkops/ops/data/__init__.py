"""Operators that move or generate data: concatenation, indexing, ranges, searching, counting and triangles."""

from torch_vkops.ops.data import (
    arange,
    aten_composed,
    aten_grouping,
    aten_indexing,
    aten_scattering,
    cat,
    histogram,
    search,
    triangle,
)
