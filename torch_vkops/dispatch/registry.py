"""Decorators that register kernels for ATen operators on our device.

A kernel is ordinary Python that calls our operators and PyTorch's. `eager.cached` runs it once for each signature, so
its speed hardly matters. A kernel raises `NoShader` for valid arguments that it does not support, and the operator then
falls back to the CPU.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch

from torch_vkops.dispatch import fallback
from torch_vkops.execution import eager
from torch_vkops.plan.planner import NoShader
from torch_vkops.torch_device import autocast, internals, symbolic_tensor, tensors
from torch_vkops.torch_device.internals import Function
from torch_vkops.torch_device.registration import AUTOGRAD_KEY, KEY, ON_PRIVATEUSE1

_library = torch.library.Library("aten", "IMPL")
KERNELS: dict[internals.Overload, Callable[..., Any]] = {}  # every ATen operator that has a kernel for our device
OVERRIDES: dict[internals.Overload, Callable[..., Any]] = {}  # the kernels that the compiler traces on fake tensors
_SECOND_KERNELS: dict[internals.Overload, Callable[..., Any]] = {}


def implements(
    operator: internals.Overload, cached: bool = True, deterministic: bool | Callable[..., bool] = True
) -> Callable[[Function], Function]:
    """Returns a decorator that registers a kernel for `operator`, with a CPU fallback if it raises `NoShader`.

    With `cached=False` the kernel runs on every call, which is necessary if it changes a tensor's metadata, reads
    values or returns a view. With `deterministic=False` the operator falls back to the CPU under
    `torch.use_deterministic_algorithms`. It may also be a function that answers for each call's arguments.
    """

    def register(kernel: Function) -> Function:
        def or_on_cpu(*args: Any, **kwargs: Any) -> Any:
            try:
                return autocast.call_without(kernel, args, kwargs)
            except NoShader as reason:
                why = str(reason)
            if operator in _SECOND_KERNELS:
                with contextlib.suppress(NoShader):
                    return autocast.call_without(_SECOND_KERNELS[operator], args, kwargs)
            return fallback.run_with_reason(why, operator, *args, **kwargs)

        wrapped = internals.untraced(or_on_cpu)
        fast = eager.cached(wrapped, internals.schema(operator).is_mutable) if cached else wrapped

        def unless_deterministic(*args: Any, **kwargs: Any) -> Any:
            if torch.are_deterministic_algorithms_enabled() and not (callable(deterministic) and deterministic(*args)):
                return fallback.run_with_reason("its shader is not deterministic", operator, *args, **kwargs)
            return fast(*args, **kwargs)

        _library.impl(operator, fast if deterministic is True else internals.untraced(unless_deterministic), KEY)
        KERNELS[operator] = kernel
        if deterministic is True:
            symbolic_tensor.HANDLERS[operator] = kernel
        return kernel

    return register


def also_implements(operator: internals.Overload, kernel: Callable[..., Any]) -> None:
    """Adds a kernel for the calls for which the one from `implements` raises `NoShader`, such as those of a dtype.

    If it raises `NoShader` too, the fallback reports the first kernel's reason.
    """
    _SECOND_KERNELS[operator] = kernel


def implements_composite(operator: internals.Overload) -> Callable[[Function], Function]:
    """Like `implements`, for a kernel that only calls other operators. The compiler traces and fuses those calls."""

    def register(kernel: Function) -> Function:
        OVERRIDES[operator] = kernel
        return implements(operator)(kernel)

    return register


def implements_directly(operator: internals.Overload, kernel: Callable[..., Any]) -> None:
    """Registers `kernel` with no caching and no CPU fallback. This suits fast kernels that launch nothing."""
    _library.impl(operator, internals.untraced(kernel), KEY)
    KERNELS[operator] = kernel


def implements_as_on_cpu(operator: internals.Overload) -> None:
    """Registers PyTorch's CPU kernel for an operator that touches no tensor data.

    A `vulkan` tensor also has the CPU's dispatch key, below its own, so a fallthrough reaches it with no Python.
    """
    KERNELS[operator] = kernel = internals.cpu_kernel(operator)
    _library.impl(operator, kernel if ON_PRIVATEUSE1 else torch.library.fallthrough_kernel, KEY)


def overrides(operator: internals.Overload, stock: Callable[..., Any] | None = None) -> Callable[[Function], Function]:
    """Like `implements_composite`, but also registers at the autograd key, before PyTorch can decompose `operator`.

    `stock` is PyTorch's own kernel. It gets the calls that need a gradient, that run under `FlopCounterMode`, or that
    are for another device type with the same autograd key. The default is the operator's composite kernel, which then
    also gets the calls for which our kernel raises `NoShader`.
    """
    otherwise = stock or internals.composite_kernel(operator)

    def register(kernel: Function) -> Function:
        @functools.wraps(kernel)
        def or_stock(*args: Any, **kwargs: Any) -> Any:
            try:
                return autocast.call_without(kernel, args, kwargs)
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
