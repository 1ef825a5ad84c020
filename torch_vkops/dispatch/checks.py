"""Argument checks that several operators share. Sizes may be symbolic."""

from collections.abc import Sequence
from typing import Any

import torch

from torch_vkops.plan.operand import FLOATS, TYPE_CODES
from torch_vkops.plan.planner import NoShader


def dimension(operator: str, dim: int, rank: int) -> int:
    """Checks `dim` and returns it as a non-negative index. A scalar counts as having one dimension."""
    bound = max(rank, 1)
    if not -bound <= dim < bound:
        raise IndexError(f"{operator}: dim must be in [{-bound}, {bound - 1}] for this input, but got {dim}")
    return dim % bound


def per_axis(operator: str, name: str, value: Sequence[int], least: int, axes: int = 2) -> tuple[int, ...]:
    """Checks an `int[2]` or `int[3]` argument, such as a stride, and returns it with a number for each axis."""
    if len(value) not in (1, axes):
        count = "two" if axes == 2 else "three"
        raise RuntimeError(f"{operator}: {name} must be one integer or {count}, but got {tuple(value)}")
    if min(value) < least:
        raise RuntimeError(f"{operator}: {name} must be at least {least}, but got {tuple(value)}")
    return tuple(value) * (axes // len(value))


def same_dtype(operator: str, **tensors: torch.Tensor | None) -> None:
    """Raises unless all the tensors that are not None have the same dtype."""
    (first, dtype), *others = ((name, tensor.dtype) for name, tensor in tensors.items() if tensor is not None)
    for name, other in others:
        if other != dtype:
            raise RuntimeError(f"{operator}: {first} is {dtype} but {name} is {other}; they must have one dtype")


def same_device(operator: str, /, **named: Any) -> None:
    """Raises unless all tensors and pointwise expressions among the arguments, lists included, share one device."""
    items: dict[str, Any] = {}
    for name, value in named.items():
        listed = isinstance(value, list | tuple)
        items |= {f"{name}[{index}]": item for index, item in enumerate(value)} if listed else {name: value}
    devices = {name: item.device for name, item in items.items() if type(getattr(item, "dtype", None)) is torch.dtype}
    if len(set(devices.values())) > 1:
        found = ", ".join(f"{name} is on {device}" for name, device in devices.items())
        raise RuntimeError(f"{operator} expected all tensors on one device, but {found}")


def arithmetic(operator: str, name: str, dtype: torch.dtype, allow_bool: bool = False) -> None:
    """Raises for the dtypes that PyTorch can store but not add, such as uint16 and float8."""
    integer = dtype in (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
    wide = dtype in (torch.float64, torch.complex64, torch.complex128)
    if not (dtype in FLOATS or integer or wide or (allow_bool and dtype == torch.bool)):
        raise NotImplementedError(f"{operator}: {name} cannot be {dtype}")


def sum_dtype(input: torch.Tensor, dtype: torch.dtype | None) -> torch.dtype:
    """Returns the result dtype of `sum` and `cumsum`, which by default promote integers and bool to int64."""
    return dtype or (input.dtype if input.is_floating_point() or input.is_complex() else torch.int64)


def needs_shader(*dtypes: torch.dtype, integers: bool = False) -> None:
    """Raises `NoShader`, which causes a CPU fallback, unless shaders can compute in all of `dtypes`."""
    for dtype in dtypes:
        if dtype not in (TYPE_CODES if integers else FLOATS):
            raise NoShader(f"its shaders do not compute in {dtype}")
