"""torch takes PrivateUse1 for a full accelerator, with fused kernels and streams. These are for the stand-by alone."""

import functools
from typing import Any

import torch

from torch_vkops import runtime
from torch_vkops.backend.registration import DEVICE, NAME

_C: Any = torch._C


def _leave_the_fused_transformer() -> None:
    """On the device of this name, `MultiheadAttention` and `TransformerEncoder` call operators that have no shader."""
    torch.utils.backend_registration._privateuse1_backend_name = ""


def _allow_backward() -> None:
    """torch's engine takes PrivateUse1 gradients only if that is the process's one accelerator, which is for good.

    So we wait until it may be needed, never displace another, and keep it from Python, which would try to pin memory.
    """
    autograd: Any = torch.autograd
    stock = autograd._engine_run_backward

    @functools.wraps(stock)
    def run_backward(*args: Any, **kwargs: Any) -> Any:
        accelerator = torch.accelerator.current_accelerator()
        if accelerator is None and runtime.is_open():
            _C._rename_privateuse1_backend(NAME)
            _C._accelerator_getAccelerator = lambda: None
        try:
            return stock(*args, **kwargs)
        except RuntimeError as error:
            if accelerator is None or "opt_ready_stream" not in str(error):
                raise
            raise RuntimeError(
                f"torch cannot run a backward pass on {DEVICE}, the stand-by for the vulkan device, in a build for "
                f"{accelerator.type}. Train on another device, or use torch's CPU build."
            ) from error

    autograd._engine_run_backward = run_backward


def apply() -> None:
    _leave_the_fused_transformer()
    _allow_backward()
