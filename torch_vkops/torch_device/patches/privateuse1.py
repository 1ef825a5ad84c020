"""torch takes PrivateUse1 for a full accelerator, with fused kernels and streams. These are for the stand-by alone."""

import functools
from typing import Any

import torch

from torch_vkops import runtime
from torch_vkops.torch_device import internals, module, tensors
from torch_vkops.torch_device.registration import DEVICE, NAME

_C: Any = torch._C


def _leave_the_fused_transformer() -> None:
    """On the device of this name, `MultiheadAttention` and `TransformerEncoder` call operators that have no shader."""
    torch.utils.backend_registration._privateuse1_backend_name = ""


@functools.cache
def _become_the_accelerator() -> None:
    """Only in C++: Python code that knew of it would try to pin memory."""
    accelerator, or_cpu = _C._accelerator_getAccelerator(), _C._get_accelerator()
    _C._rename_privateuse1_backend(NAME)
    _C._accelerator_getAccelerator = lambda: accelerator
    _C._get_accelerator = lambda check=False: or_cpu


def _allow_backward() -> None:
    """torch's engine takes PrivateUse1 gradients only if that is the process's one accelerator, which is for good.

    So we wait until it may be needed, and never displace one that works.
    """
    autograd: Any = torch.autograd
    stock = autograd._engine_run_backward

    @internals.untraced
    @functools.wraps(stock)
    def run_backward(roots: Any, *args: Any, **kwargs: Any) -> Any:
        if runtime.is_open():
            other = torch.accelerator.current_accelerator(check_available=True)
            if other is None:
                _become_the_accelerator()
            elif any(map(tensors.is_ours, roots)):
                raise RuntimeError(
                    f"torch cannot run a backward pass on {DEVICE}, the stand-by for the vulkan device, beside "
                    f"{other.type}. Train on that, or use torch's CPU build."
                )
        return stock(roots, *args, **kwargs)

    autograd._engine_run_backward = autograd.graph._engine_run_backward = run_backward


def apply() -> None:
    torch.utils.backend_registration._setup_privateuseone_for_python_backend(backend_module=module)
    _leave_the_fused_transformer()
    _allow_backward()
