"""Prefix sums (`cumsum`)."""

from torch_vkops.ops.scan import cumsum
