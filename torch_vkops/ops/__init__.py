"""The operators, one a file. `strided`, `scan`, `gemm` and `tiles` plan the kernels that several of them share."""

from torch_vkops.ops import (
    cat,
    conv2d,
    conv_transpose,
    cumsum,
    depthwise,
    flip,
    gather,
    local_response_norm,
    matmul,
    pad,
    pointwise,
    pool,
    resize,
    sum,
    triangle,
    window,
)

__all__ = [
    "cat",
    "conv2d",
    "conv_transpose",
    "cumsum",
    "depthwise",
    "flip",
    "gather",
    "local_response_norm",
    "matmul",
    "pad",
    "pointwise",
    "pool",
    "resize",
    "sum",
    "triangle",
    "window",
]
