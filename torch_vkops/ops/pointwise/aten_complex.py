"""Kernels for pointwise operators on complex64. Most get the calls that an operator's formula declines."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from torch_vkops.dispatch.out import resize_out, write_out
from torch_vkops.dispatch.registry import KERNELS, also_implements, implements
from torch_vkops.execution import eager
from torch_vkops.ops.pointwise.aten import variants
from torch_vkops.ops.pointwise.complex import OPERAND_DTYPES, complex_pointwise
from torch_vkops.ops.pointwise.expression import on_host
from torch_vkops.ops.pointwise.formulas import device_of, overloads
from torch_vkops.plan.planner import NoShader
from torch_vkops.plan.symbols import example
from torch_vkops.torch_device import internals, tensors

aten = torch.ops.aten
Kernel = Callable[..., torch.Tensor]


def _apply(operation: str, a: Any, b: Any = 0, alpha: Any = 1) -> torch.Tensor:
    """Calls our operator on tensors and at most one number, which may be a 0-dim CPU tensor."""
    numbers = [value for value in (a, b) if not tensors.is_ours(value)]
    number = numbers[0] if numbers else 0
    number = number.item() if isinstance(number, torch.Tensor) else number
    return complex_pointwise(*(value if tensors.is_ours(value) else None for value in (a, b)), operation, number, alpha)


def _power(input: torch.Tensor, exponent: Any) -> torch.Tensor:
    if not input.is_complex() or exponent != 2:
        raise NoShader("its complex shader only squares")
    return _apply("mul", input, input)


def _divide(a: Any, b: Any, rounding_mode: None = None) -> torch.Tensor:
    return _apply("div", a, b)


def _miniature(value: Any) -> Any:
    """Returns an argument for a dry run: a CPU tensor of one element for a tensor."""
    if not isinstance(value, torch.Tensor):
        return example(value)
    if tensors.is_ours(value) and value.dtype not in OPERAND_DTYPES:
        raise NoShader(f"its shaders do not compute in {value.dtype}")
    return torch.ones([1] * min(value.dim(), 1), dtype=value.dtype, device="cpu")


def _functional(operator: internals.Overload, compute: Kernel, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Returns `compute(*args, **kwargs)` if PyTorch would compute it in complex64.

    A dry run of the CPU kernel raises PyTorch's errors for bad dtypes and scalars.
    """
    device_of(internals.schema(operator).name, args)
    with on_host():
        small = list(map(_miniature, args))
        dtype = operator.overloadpacket(*small, **example(kwargs)).dtype
        if not dtype.is_complex:
            dtype = torch.result_type(small[0], small[:2][-1])
    if dtype != torch.complex64 or not any(map(tensors.is_ours, args)):
        raise NoShader(f"its shaders do not compute in {dtype}")
    return compute(*args, **kwargs)


def _in_place(functional: Kernel, target: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    result = functional(target, *args, **kwargs)
    if result.dtype == torch.float32:
        raise NoShader("its result is real")  # the CPU then raises PyTorch's error for `abs_`
    if result.shape != target.shape or not torch.can_cast(result.dtype, target.dtype):
        raise RuntimeError(
            f"a result of {result.dtype} with shape {list(result.shape)} can't be written to an output of "
            f"{target.dtype} with shape {list(target.shape)}"
        )
    return target.copy_(result)


def _out(functional: Kernel, *args: Any, out: torch.Tensor, **kwargs: Any) -> torch.Tensor:
    result = functional(*args, **kwargs)
    if out.dtype != result.dtype and torch.can_cast(result.dtype, out.dtype):
        raise NoShader("out has another dtype than the result")  # only some operators allow that
    if out.shape != result.shape:
        resize_out(out, result.shape)
        out.as_strided_(result.shape, result.stride())
    return write_out(out, result)


def _register(names: str, compute: Kernel) -> None:
    """Registers `compute` for the overloads in `names` and their in-place and `out=` forms."""
    for operator in overloads(names):
        functional = functools.partial(_functional, operator, compute)
        kernels: dict[internals.Overload, Kernel] = {operator: functional}
        for variant in variants(operator):
            if internals.schema(variant).arguments[-1].is_out:
                kernels[variant] = functools.partial(_out, eager.cached(functional))
            else:
                kernels[variant] = functools.partial(_in_place, functional)
        for overload, kernel in kernels.items():
            if overload in KERNELS:
                also_implements(overload, kernel)
            elif not internals.is_composite(overload):
                implements(overload, cached=overload is operator)(kernel)


for _name in ("neg", "exp", "abs", "angle", "complex", "polar"):
    _register(_name, functools.partial(_apply, _name))
for _name in ("add", "mul", "eq", "ne"):
    _register(f"{_name}.Tensor {_name}.Scalar", functools.partial(_apply, _name))
_register("sub.Tensor sub.Scalar", lambda a, b, alpha=1: _apply("add", a, b, -alpha))
_register("rsub.Tensor rsub.Scalar", lambda a, b, alpha=1: _apply("add", b, a, -alpha))
_register("div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode", _divide)
_register("reciprocal", functools.partial(_divide, 1))
_register("pow.Tensor_Scalar", _power)


# Unlike most operators, these two are given lazily conjugated tensors.
@implements(aten._conj_physical.default)
def conj_physical(input: torch.Tensor) -> torch.Tensor:
    if input.is_conj() or not input.is_complex():
        return input.conj().clone()
    if input.dtype != torch.complex64:
        raise NoShader(f"its shaders do not compute in {input.dtype}")
    return _apply("conj", input)


@implements(aten.conj_physical_.default, cached=False)
def conj_physical_(input: torch.Tensor) -> torch.Tensor:
    return input.copy_(input.conj_physical()) if input.is_complex() else input
