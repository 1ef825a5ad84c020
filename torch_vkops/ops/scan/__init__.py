"""Prefix sums and products (`cumsum`, `cumprod`, `logcumsumexp`)."""

from torch_vkops.ops.scan import aten_composed, cumulative
