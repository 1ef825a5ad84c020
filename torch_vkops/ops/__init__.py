"""The operators, one a file. `strided`, `scan`, `gemm` and `tiles` plan the kernels that several of them share."""

from torch_vkops.ops import conv2d, cumsum, depthwise, local_response_norm, matmul, pool, sum, window

__all__ = ["conv2d", "cumsum", "depthwise", "local_response_norm", "matmul", "pool", "sum", "window"]
