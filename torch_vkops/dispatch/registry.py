"""Registers kernels for PyTorch's operators on our device.

A kernel is written in terms of our operators and PyTorch's own, and `eager.cached` makes that cost nothing a call.
It raises `NoShader` for valid arguments that it cannot take, and the operator is then a reported fallback.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from torch_vkops.dispatch import fallback
from torch_vkops.execution import eager
from torch_vkops.plan.planner import NoShader
from torch_vkops.torch_device import internals, tensors
from torch_vkops.torch_device.internals import Function
from torch_vkops.torch_device.registration import AUTOGRAD_KEY, KEY

_library = torch.library.Library("aten", "IMPL")
KERNELS: dict[internals.Overload, Callable[..., Any]] = {}  # every operator that does not go to the general fallback
OVERRIDES: dict[internals.Overload, Callable[..., Any]] = {}  # those whose kernels also take fake tensors


def implements(
    operator: internals.Overload, cached: bool = True, deterministic: bool = True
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

        wrapped = internals.untraced(or_on_cpu)
        quick = eager.cached(wrapped, internals.schema(operator).is_mutable) if cached else wrapped

        def unless_forbidden(*args: Any, **kwargs: Any) -> Any:
            if torch.are_deterministic_algorithms_enabled():
                return fallback.because("its shader is not deterministic", operator, *args, **kwargs)
            return quick(*args, **kwargs)

        _library.impl(operator, quick if deterministic else internals.untraced(unless_forbidden), KEY)
        KERNELS[operator] = kernel
        return kernel

    return register


def implements_by_parts(operator: internals.Overload) -> Callable[[Function], Function]:
    """As `implements`, for a kernel that only calls other operators. The compiler traces it, and so fuses those."""

    def register(kernel: Function) -> Function:
        OVERRIDES[operator] = kernel
        return implements(operator)(kernel)

    return register


def implements_directly(operator: internals.Overload, kernel: Callable[..., Any]) -> None:
    """For a kernel that launches nothing, and is too quick to be worth wrapping."""
    _library.impl(operator, internals.untraced(kernel), KEY)
    KERNELS[operator] = kernel


def overrides(operator: internals.Overload, stock: Callable[..., Any] | None = None) -> Callable[[Function], Function]:
    """As `implements`, and also at the autograd key. The compiler traces `kernel`, and so sees what it calls.

    `stock` takes calls that need a gradient or are being counted, and those of the other back ends that share that key.
    By default it is torch's composite kernel, which then also takes the calls for which `kernel` raises `NoShader`.
    """
    otherwise = stock or internals.composite_kernel(operator)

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
            ours = any(map(tensors.is_ours, args)) and not internals.differentiated(args, kwargs)
            return (or_stock if ours and not internals.counts_flops() else otherwise)(*args, **kwargs)

        _library.impl(operator, eager.cached(internals.untraced(at_autograd), at_autograd=True), AUTOGRAD_KEY)
        implements(operator)(or_stock)
        OVERRIDES[operator] = or_stock
        return kernel

    return register
