"""Running sums."""

from torch_vkops.ops.scan import cumsum
