"""The operators, one folder for each family, named as in csrc_shaders/. Importing a family registers it."""

from torch_vkops.ops import attention, conv, copy, data, gemm, norm, pointwise, reduce, scan, spatial
