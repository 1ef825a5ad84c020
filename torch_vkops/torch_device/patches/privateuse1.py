"""Patches for the PrivateUse1 device only, which torch assumes is a full accelerator with fused kernels and streams."""

import functools
from typing import Any

import torch

from torch_vkops import runtime
from torch_vkops.torch_device import internals, module, tensors
from torch_vkops.torch_device.registration import DEVICE, NAME

_C: Any = torch._C


def _disable_fused_transformer() -> None:
    """Keeps `MultiheadAttention` and `TransformerEncoder` off their fused fast paths.

    They take those paths on the device type named by this variable, and then call operators that have no shader.
    """
    torch.utils.backend_registration._privateuse1_backend_name = ""


@functools.cache
def _become_the_accelerator() -> None:
    """Makes PrivateUse1 the accelerator in C++ only. Python code that saw it would try to pin memory."""
    accelerator, or_cpu = _C._accelerator_getAccelerator(), _C._get_accelerator()
    _C._rename_privateuse1_backend(NAME)
    _C._accelerator_getAccelerator = lambda: accelerator
    _C._get_accelerator = lambda check=False: or_cpu


def _allow_backward() -> None:
    """Makes backward passes work on the PrivateUse1 device.

    The engine accepts its gradients only if it is the process's one accelerator, and that cannot be undone. So the
    switch waits for a backward pass with the device open, and never displaces a working accelerator.
    """
    autograd: Any = torch.autograd
    stock = autograd._engine_run_backward

    @internals.untraced
    @functools.wraps(stock)
    def run_backward(roots: Any, *args: Any, **kwargs: Any) -> Any:
        if runtime.is_open():
            other = internals.other_accelerator()
            if other is None:
                _become_the_accelerator()
            elif any(map(tensors.is_ours, roots)):
                raise RuntimeError(
                    f"torch cannot run a backward pass on {DEVICE}, which replaces the vulkan device in this build, "
                    f"while {other.type} is available. Train on {other.type}, or use torch's CPU build."
                )
        return stock(roots, *args, **kwargs)

    autograd._engine_run_backward = autograd.graph._engine_run_backward = run_backward


def apply() -> None:
    torch.utils.backend_registration._setup_privateuseone_for_python_backend(backend_module=module)
    _disable_fused_transformer()
    _allow_backward()
