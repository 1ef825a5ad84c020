"""Prefix sums and products (`cumsum`, `cumprod`)."""

from torch_vkops.ops.scan import cumprod, cumsum
