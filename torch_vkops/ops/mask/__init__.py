"""Operators that find or replace the elements that a mask selects: `nonzero`, `masked_scatter`, `unique` and others."""

from torch_vkops.ops.mask import aten, aten_unique, masked_scatter
