"""PyTorch's own operators on the device: those that map to ours, and the CPU fallback for the rest."""

import functools

import torch

from torch_vkops import fallback
from torch_vkops.aten import (  # noqa: F401
    attention,
    batch_norm,
    composed,
    convolution,
    copying,
    creating,
    indexing,
    joining,
    memory,
    normalization,
    padding,
    pointwise,
    pooling,
    products,
    reductions,
    resizing,
    scattering,
    transformer,
)
from torch_vkops.backend.registration import KEY

_everything_else = torch.library.Library("_", "IMPL")
_everything_else.fallback(fallback.run, KEY)

# torch's kernel for this one serves every device, and refuses ours.
_refused = torch.library.Library("aten", "IMPL")
_refused.impl("mode.values", functools.partial(fallback.run, torch.ops.aten.mode.values), KEY)
