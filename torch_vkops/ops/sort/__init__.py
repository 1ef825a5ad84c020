"""Sorting, and what is built on it: `topk`, `kthvalue`, medians and `quantile`."""

from torch_vkops.ops.sort import aten, aten_quantile
