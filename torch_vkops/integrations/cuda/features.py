"""Keeps the parts of torch that have code of their own for CUDA working: optimizers, the profiler and others."""

import sys
from typing import Any

import torch

from torch_vkops.torch_device.patches.replacing import replace_function
from torch_vkops.torch_device.registration import DEVICE, NAME


def _profile_the_cpu(stock: Any, *args: Any, **kwargs: Any) -> None:
    """torch's profiler has no view of our device, and prints hundreds of lines if it cannot reach CUDA's."""
    if kwargs.pop("use_cuda", False) or kwargs.get("use_device") == "cuda":
        kwargs |= {"use_device": None, "use_cpu": True}
    stock(*args, **kwargs)


def apply() -> None:
    optimizers = sys.modules[torch.optim.Optimizer.__module__]
    replace_function(optimizers, "_get_fused_kernels_supported_devices", lambda stock: [*stock(), NAME])
    replace_function(torch.autograd.profiler.profile, "__init__", _profile_the_cpu)
    replace_function(torch.backends.cudnn, "is_available", lambda stock: False)
    replace_function(torch.backends.cudnn, "version", lambda stock: None)
    # With one device, `DataParallel` only moves its inputs there.
    replace_function(torch.nn.parallel.comm, "scatter", lambda stock, tensor, *_, **__: (tensor.to(DEVICE),))
