"""Binary search in sorted rows: `searchsorted`, and `bucketize`, which is the case of a single row."""

from typing import Any

import torch

from torch_vkops.dispatch import checks
from torch_vkops.dispatch.library import Operator
from torch_vkops.dispatch.out import implements_out
from torch_vkops.dispatch.registry import implements
from torch_vkops.ops.copy import strided
from torch_vkops.plan.operand import MAX_INDEX, Operand
from torch_vkops.plan.planner import Planner, divisor

aten = torch.ops.aten
_NAME = "bucketize and searchsorted"


def check(input: torch.Tensor, boundaries: torch.Tensor, out_int32: bool, right: bool) -> torch.Tensor:
    if boundaries.dim() == 0:
        raise RuntimeError(f"{_NAME}: boundaries must have at least 1 dimension")
    if boundaries.dim() > 1 and boundaries.shape[:-1] != input.shape[:-1]:
        raise RuntimeError(
            f"{_NAME}: boundaries must have 1 dimension, or match input in all but the last, "
            f"but the shapes are {tuple(boundaries.shape)} and {tuple(input.shape)}"
        )
    if out_int32 and boundaries.size(-1) >= MAX_INDEX:
        raise RuntimeError(f"{_NAME}: with out_int32, a row must have fewer than {MAX_INDEX:,} boundaries")
    if input.numel():  # the CPU accepts any dtypes if there is nothing to compare
        dtype = torch.result_type(input, boundaries)
        if dtype.is_complex:
            raise NotImplementedError(f"{_NAME}: {dtype} has no order")
        checks.arithmetic(_NAME, "the common dtype of input and boundaries", dtype)
    return input.new_empty(input.shape, dtype=torch.int32 if out_int32 else torch.int64)


def reference(input: torch.Tensor, boundaries: torch.Tensor, out_int32: bool, right: bool) -> torch.Tensor:
    # PyTorch warns if it has to make these copies itself.
    return torch.searchsorted(boundaries.contiguous(), input.contiguous(), out_int32=out_int32, right=right)


def plan(planner: Planner, result: Operand, input: Operand, boundaries: Operand, out_int32: bool, right: bool) -> None:
    # Not `promote_types`: a 0-dim input takes the dtype of the boundaries if both are floating or both integer.
    dtype = torch.result_type(*(torch.empty(x.shape, dtype=x.dtype, device="meta") for x in (input, boundaries)))
    checks.needs_shader(dtype, integers=True)
    source = strided.dense(planner, input, dtype=dtype)
    planner.launch_each(
        "search",
        result.numel,
        accessed=result.numel * (2 + boundaries.shape[-1].bit_length()) * source.itemsize,
        TYPE=source.code,
        INDEX=result.itemsize,
        RIGHT=right,
        source=source,
        boundaries=strided.dense(planner, boundaries, dtype=dtype) if boundaries.numel else None,
        target=result,
        run=divisor(input.shape[-1] if len(boundaries.shape) > 1 else input.numel),
        length=boundaries.shape[-1],
    )


# `boundaries` is either one row for all of `input`, or has one row for each row of `input`.
search = Operator(
    "_searchsorted(Tensor input, Tensor boundaries, bool out_int32=False, bool right=False) -> Tensor",
    check,
    reference,
    plan,
)


def _as_tensor(input: Any, boundaries: torch.Tensor) -> torch.Tensor:
    """Moves a number or a 0-dim CPU tensor to the device of `boundaries`. Other tensors are unchanged.

    A number is cast as a tensor would be, so it wraps or overflows where a fill would raise.
    """
    if isinstance(input, torch.Tensor):
        return input.to(boundaries.device) if input.is_cpu and input.dim() == 0 else input
    wide = torch.float64 if isinstance(input, float) else torch.uint64 if input.real >= 2**63 else None
    cast = torch.tensor(input, dtype=wide, device="cpu").to(torch.result_type(boundaries, input))
    return boundaries.new_full((), cast.item(), dtype=cast.dtype)


@implements(aten.bucketize.Tensor)
@implements(aten.bucketize.Scalar)
def bucketize(input: Any, boundaries: torch.Tensor, *, out_int32: bool = False, right: bool = False) -> torch.Tensor:
    if boundaries.dim() != 1:
        raise RuntimeError(f"bucketize: boundaries must have 1 dimension, but has {boundaries.dim()}")
    return search(_as_tensor(input, boundaries), boundaries, out_int32, right)


@implements(aten.searchsorted.Tensor)
@implements(aten.searchsorted.Scalar)
def searchsorted(
    boundaries: torch.Tensor,
    input: Any,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: torch.Tensor | None = None,
) -> torch.Tensor:
    if side not in (None, "left", "right"):
        raise RuntimeError(f"searchsorted: side must be 'left' or 'right', but is {side!r}")
    if side == "left" and right:
        raise RuntimeError("searchsorted: side is 'left', but right is True")
    if sorter is not None:
        checks.same_device("searchsorted", sorted_sequence=boundaries, sorter=sorter)
        if (sorter.dtype, sorter.shape) != (torch.int64, boundaries.shape):
            raise RuntimeError(
                f"searchsorted: sorter must be torch.int64 of shape {tuple(boundaries.shape)}, "
                f"but is {sorter.dtype} of shape {tuple(sorter.shape)}"
            )
        boundaries = boundaries.gather(-1, sorter)  # checks every index, as the CPU does, not only those searched
    return search(_as_tensor(input, boundaries), boundaries, out_int32, right or side == "right")


implements_out(aten.bucketize.Tensor_out, aten.bucketize.Tensor)
implements_out(aten.bucketize.Scalar_out, aten.bucketize.Scalar)
implements_out(aten.searchsorted.Tensor_out, aten.searchsorted.Tensor)
implements_out(aten.searchsorted.Scalar_out, aten.searchsorted.Scalar)
