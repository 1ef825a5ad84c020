"""Registers kernels for PyTorch's operators on our device.

A kernel is written in terms of our operators and PyTorch's own, and `eager.cached` makes that cost nothing a call.
It raises `NoShader` for valid arguments that it cannot take, and the operator is then a reported fallback.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from torch_vkops import eager, fallback
from torch_vkops.backend import dispatch, tensors
from torch_vkops.backend.dispatch import Function
from torch_vkops.backend.registration import AUTOGRAD_KEY, KEY
from torch_vkops.kernels.plan import NoShader

_library = torch.library.Library("aten", "IMPL")
KERNELS: dict[dispatch.Overload, Callable[..., Any]] = {}  # every operator that does not go to the general fallback
OVERRIDES: dict[dispatch.Overload, Callable[..., Any]] = {}  # those whose kernels also take fake tensors


def implements(
    operator: dispatch.Overload, cached: bool = True, deterministic: bool = True
) -> Callable[[Function], Function]:
    """Without `cached` it runs on every call, as one must that changes metadata, reads values or returns a view.

    One that is not `deterministic` gives way to the CPU under `torch.use_deterministic_algorithms`.
    """

    def register(kernel: Function) -> Function:
        def or_on_cpu(*args: Any, **kwargs: Any) -> Any:
            try:
                return kernel(*args, **kwargs)
            except NoShader as reason:
                why = str(reason)
            return fallback.because(why, operator, *args, **kwargs)

        wrapped = dispatch.untraced(or_on_cpu)
        quick = eager.cached(wrapped, dispatch.schema(operator).is_mutable) if cached else wrapped

        def unless_forbidden(*args: Any, **kwargs: Any) -> Any:
            if torch.are_deterministic_algorithms_enabled():
                return fallback.because("its shader is not deterministic", operator, *args, **kwargs)
            return quick(*args, **kwargs)

        _library.impl(operator, quick if deterministic else dispatch.untraced(unless_forbidden), KEY)
        KERNELS[operator] = kernel
        return kernel

    return register


def implements_by_parts(operator: dispatch.Overload) -> Callable[[Function], Function]:
    """As `implements`, for a kernel that only calls other operators. The compiler traces it, and so fuses those."""

    def register(kernel: Function) -> Function:
        OVERRIDES[operator] = kernel
        return implements(operator)(kernel)

    return register


def implements_directly(operator: dispatch.Overload, kernel: Callable[..., Any]) -> None:
    """For a kernel that launches nothing, and is too quick to be worth wrapping."""
    _library.impl(operator, dispatch.untraced(kernel), KEY)
    KERNELS[operator] = kernel


def overrides(operator: dispatch.Overload, stock: Callable[..., Any] | None = None) -> Callable[[Function], Function]:
    """As `implements`, and also at the autograd key. The compiler traces `kernel`, and so sees what it calls.

    `stock` takes calls that need a gradient or are being counted, and those of the other back ends that share that key.
    By default it is torch's composite kernel, which then also takes the calls for which `kernel` raises `NoShader`.
    """
    otherwise = stock or dispatch.composite_kernel(operator)

    def register(kernel: Function) -> Function:
        @functools.wraps(kernel)
        def or_stock(*args: Any, **kwargs: Any) -> Any:
            try:
                return kernel(*args, **kwargs)
            except NoShader:
                if stock:
                    raise
            return otherwise(*args, **kwargs)

        def at_autograd(*args: Any, **kwargs: Any) -> Any:
            ours = any(map(tensors.is_ours, args)) and not dispatch.differentiated(args, kwargs)
            return (or_stock if ours and not dispatch.counts_flops() else otherwise)(*args, **kwargs)

        _library.impl(operator, eager.cached(dispatch.untraced(at_autograd), at_autograd=True), AUTOGRAD_KEY)
        implements(operator)(or_stock)
        OVERRIDES[operator] = or_stock
        return kernel

    return register
