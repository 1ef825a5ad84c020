"""The operators, with one folder for each family, named as in csrc_shaders/. Importing a family registers it.

In a family, the `aten*.py` modules register kernels for PyTorch's operators. Most other modules define one of our own
operators from a `check`, a `reference` and a `plan`, which `dispatch.library.Operator` describes.
"""

from torch_vkops.ops import (
    attention,
    conv,
    copy,
    data,
    detection,
    gemm,
    mask,
    norm,
    pointwise,
    random,
    reduce,
    scan,
    sort,
    spatial,
    spectral,
)
