"""The operators, one a file; importing one registers it. The other modules here plan kernels that several share."""

from torch_vkops.ops import (  # noqa: F401
    attention,
    cat,
    conv2d,
    conv_transpose,
    cumsum,
    depthwise,
    flip,
    gather,
    local_response_norm,
    matmul,
    normalize,
    pad,
    pointwise,
    pool,
    reduce,
    resize,
    softmax,
    sum,
    triangle,
    window,
)
