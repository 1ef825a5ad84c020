"""Implements `out=` overloads by running the functional overload and copying its result into `out`."""

from collections.abc import Callable
from typing import Any

import torch

from torch_vkops.dispatch import checks
from torch_vkops.dispatch.overlap import refuse_overlaps
from torch_vkops.dispatch.registry import implements
from torch_vkops.errors import warn
from torch_vkops.torch_device import internals, tensors


def write_out(out: torch.Tensor, result: torch.Tensor, cast: bool = False) -> torch.Tensor:
    """Resizes `out` and copies `result` into it. The dtypes must be equal or, with `cast`, pass `torch.can_cast`."""
    if out.device != result.device or not (
        torch.can_cast(result.dtype, out.dtype) if cast else out.dtype == result.dtype
    ):
        raise RuntimeError(f"out must be {result.dtype} on {result.device}, but is {out.dtype} on {out.device}")
    resize_out(out, result.shape)
    return out.copy_(result)


def resize_out(out: torch.Tensor, shape: tuple[int, ...]) -> None:
    """Resizes `out` to `shape`. Like PyTorch, it warns if `out` had another shape and was not empty."""
    if out.shape != shape:
        if out.numel():
            warn(f"out was resized from {tuple(out.shape)} to {tuple(shape)}")
        out.resize_(shape)


def implements_out(operator: internals.Overload, functional: Callable[..., Any], cast: bool = False) -> None:
    """Registers a kernel for an `out=` overload that calls `functional` and then `write_out`."""
    names = [parameter.name for parameter in internals.schema(operator).arguments if parameter.is_out]

    @implements(operator, cached=False)
    def kernel(*args: Any, **kwargs: Any) -> Any:
        outs = [kwargs.pop(name) for name in names]
        given = [value for value in internals.leaves(args) if isinstance(value, torch.Tensor)]
        if not any(map(tensors.is_ours, given)):
            checks.same_device(operator.name(), out=outs[0], input=given)
        results = functional(*args, **kwargs)
        if len(outs) == 1:
            return write_out(outs[0], results, cast)
        return tuple(write_out(out, result, cast) for out, result in zip(outs, results, strict=True))


def in_dtype_of_out(functional: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Returns the `out=` kernel for a reduction, whose `dtype` argument defaults to the dtype of `out`."""
    return lambda *args, out, dtype=None: write_out(out, functional(*args, dtype=dtype or out.dtype))


def write_out_no_overlap(out: torch.Tensor, result: torch.Tensor, arguments: Any) -> torch.Tensor:
    """Like `write_out`, but raises as PyTorch does if `out` overlaps itself or a tensor in `arguments`."""
    refuse_overlaps(out, arguments)
    if out.shape != result.shape:
        resize_out(out, result.shape)
        refuse_overlaps(out.as_strided_(result.shape, result.stride()), arguments)
    return write_out(out, result)


def implements_out_no_overlap(
    operator: internals.Overload, functional: internals.Overload, may_overlap_first: bool = False
) -> None:
    """Registers a kernel for an `out=` overload that calls `functional` and then `write_out_no_overlap`.

    With `may_overlap_first`, `out` is allowed to overlap the first argument.
    """

    @implements(operator, cached=False)
    def kernel(*args: Any, out: torch.Tensor, **kwargs: Any) -> torch.Tensor:
        return write_out_no_overlap(out, functional(*args, **kwargs), args[1:] if may_overlap_first else args)
