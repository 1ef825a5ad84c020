"""Sorting, and what is built on it: `topk`, `kthvalue` and medians."""

from torch_vkops.ops.sort import aten
