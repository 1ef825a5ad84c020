"""Matrix multiplication, and the tiled GEMM that convolutions use too."""

from torch_vkops.ops.gemm import aten, linear, projections, quantized_linear
