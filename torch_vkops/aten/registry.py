"""Registers kernels for PyTorch's operators on our device."""

from collections.abc import Callable
from typing import Any

import torch

from torch_vkops.backend import dispatch, tensors
from torch_vkops.backend.dispatch import Function
from torch_vkops.backend.registration import AUTOGRAD_KEY, KEY
from torch_vkops.errors import warn

_library = torch.library.Library("aten", "IMPL")


def implements(operator: dispatch.Overload) -> Callable[[Function], Function]:
    def register(kernel: Function) -> Function:
        _library.impl(operator, dispatch.untraced(kernel), KEY)
        return kernel

    return register


def overrides(operator: dispatch.Overload, stock: Callable[..., Any]) -> Callable[[Function], Function]:
    """As `implements`, and also at the autograd key, so that tracing sees the operators that `kernel` calls.

    `stock` takes calls that need a gradient, and those of the other back ends that share that key.
    """

    def register(kernel: Function) -> Function:
        def at_autograd(*args: Any) -> Any:
            differentiated = dispatch.in_forward_mode() or (
                torch.is_grad_enabled() and dispatch.any_requires_grad(*args)
            )
            return (stock if differentiated or not any(map(tensors.is_ours, args)) else kernel)(*args)

        _library.impl(operator, dispatch.untraced(at_autograd), AUTOGRAD_KEY)
        return implements(operator)(kernel)

    return register


def write_out(out: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    """Finishes the `out=` form of an operator."""
    if (out.device, out.dtype) != (result.device, result.dtype):
        raise RuntimeError(f"out must be {result.dtype} on {result.device}, but is {out.dtype} on {out.device}")
    if out.shape != result.shape:
        if out.numel():
            warn(f"out was resized from {tuple(out.shape)} to {tuple(result.shape)}")
        out.resize_(result.shape)
    return out.copy_(result)
