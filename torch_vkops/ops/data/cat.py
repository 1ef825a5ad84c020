"""`cat`, which copies up to eight tensors in one launch, and `stack`, `repeat` and `roll`, which are built on it."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from torch_vkops.dispatch import checks
from torch_vkops.dispatch.library import Operator
from torch_vkops.dispatch.out import write_out_no_overlap
from torch_vkops.dispatch.registry import implements
from torch_vkops.ops.common import walk, window
from torch_vkops.ops.copy import strided
from torch_vkops.plan.operand import Operand, channels_last_order, dense_strides
from torch_vkops.plan.planner import Planner, check_representable, divisor, power_of_two
from torch_vkops.plan.symbols import gcd
from torch_vkops.torch_device import internals

aten = torch.ops.aten
_SOURCES, _STRIDED_SOURCES = 8, 4  # what fits in the push constants


class _Piece(NamedTuple):
    """One source and its part of the result.

    If data/cat.comp can copy the source, its rows are `width` long and `stride` apart. Otherwise `width` is 0.
    """

    source: Operand
    target: Operand
    width: int
    stride: int


def _is_included(shape: Sequence[int]) -> bool:
    """False for shape (0,), which PyTorch skips for backward compatibility whatever the rank of the other tensors."""
    return len(shape) != 1 or shape[0] != 0


def check(tensors: Sequence[torch.Tensor], dim: int) -> torch.Tensor:
    if not tensors:
        raise ValueError("cat: expected a non-empty list of Tensors")
    if any(tensor.dim() == 0 for tensor in tensors):
        raise RuntimeError("cat: a zero-dimensional tensor cannot be concatenated")
    dtype = functools.reduce(torch.promote_types, (tensor.dtype for tensor in tensors))
    shapes = [list(tensor.shape) for tensor in tensors if _is_included(tensor.shape)]
    if not shapes:
        return tensors[0].new_empty(0, dtype=dtype)
    first, rank = shapes[0], len(shapes[0])
    dim = checks.dimension("cat", dim, rank)
    for other in shapes:
        if len(other) != rank:
            raise RuntimeError(f"cat: Tensors must have same number of dimensions, but got {rank} and {len(other)}")
        if other[:dim] != first[:dim] or other[dim + 1 :] != first[dim + 1 :]:
            raise RuntimeError(
                f"cat: Sizes of tensors must match except in dimension {dim}, but got {tuple(first)} and {tuple(other)}"
            )
    shape = [*first[:dim], sum(other[dim] for other in shapes), *first[dim + 1 :]]
    check_representable("cat: a result of shape", shape)
    last = all(window.is_channels_last(tensor) for tensor in tensors)
    strides = dense_strides(shape, channels_last_order(rank) if last else None)
    return tensors[0].new_empty_strided(shape, strides, dtype=dtype)


def _as_matrix(operand: Operand, inner: Sequence[int], outer: Sequence[int]) -> tuple[int, int]:
    """Returns the width and the stride of rows that span the `inner` dimensions, or zeros if there are no such rows."""
    (row, *more), (rows, *still_more) = walk.merged(inner, operand), walk.merged(outer, operand)
    if more or still_more or (row.size > 1 and row.strides != (1,)):
        return 0, 0
    return row.size, rows.strides[0] if rows.size > 1 else row.size


def _has_gaps(pieces: Sequence[_Piece]) -> bool:
    """Whether any source has gaps between its rows."""
    return any(piece.stride != piece.width for piece in pieces)


def _plan_group(planner: Planner, pieces: Sequence[_Piece], stride: int) -> None:
    """Adds one launch that copies consecutive pieces. `stride` is that of the result's rows."""
    target = pieces[0].target
    rows = target.numel // pieces[0].width
    unit = gcd(target.vector(stride), *(p.source.vector(p.width, p.stride) for p in pieces))
    ends = list(itertools.accumulate(piece.width // unit for piece in pieces))
    columns = ends[-1]
    ends += [columns] * (_SOURCES - len(ends))
    if _has_gaps(pieces):
        ends[_STRIDED_SOURCES:] = [piece.stride // unit for piece in pieces]
    sources: dict[str, Any] = {f"source{k}": pieces[k].source if k < len(pieces) else None for k in range(_SOURCES)}
    planner.launch_each(
        "cat",
        rows * columns,
        nbytes=2 * rows * columns * unit * target.itemsize,
        UNIT=unit * target.itemsize,
        SOURCES=power_of_two(len(pieces)),
        STRIDED=_has_gaps(pieces),
        target=target,
        columns=divisor(columns),
        ends=tuple(ends),
        target_stride=stride // unit,
        **sources,
    )


def plan(planner: Planner, result: Operand, tensors: Sequence[Operand], dim: int) -> None:
    dim, start = dim % len(result.shape), 0
    inner = [d for d in result.order if d == dim or result.strides[d] < result.strides[dim]]
    outer = [d for d in result.order if d not in inner]
    width, stride = _as_matrix(result, inner, outer)
    groups: list[list[_Piece]] = []
    for source in (tensor for tensor in tensors if tensor.numel):
        matrix = _as_matrix(source, inner, outer) if width and source.dtype == result.dtype else (0, 0)
        piece = _Piece(source, result.view(source.shape, result.strides, start * result.strides[dim]), *matrix)
        start += source.shape[dim]
        group = [*groups[-1], piece] if groups else []
        if group and all(p.width for p in group) and len(group) <= (_STRIDED_SOURCES if _has_gaps(group) else _SOURCES):
            groups[-1] = group
        else:
            groups.append([piece])
    for group in groups:
        if len(group) > 1:
            _plan_group(planner, group, stride)
        else:
            strided.copy(planner, group[0].target, group[0].source)


cat = Operator("_cat(Tensor[] tensors, int dim=0) -> Tensor", check, torch.cat, plan)


implements(aten.cat.default)(cat)

# PyTorch builds these from views, `cat` and `copy_`. Registering its kernels caches each as a single call.
for _operator in (aten.stack.default, aten.repeat.default, aten.roll.default):
    implements(_operator)(internals.cpu_kernel(_operator))


@implements(aten.cat.out, cached=False)
def cat_out(tensors: Sequence[torch.Tensor], dim: int = 0, *, out: torch.Tensor) -> torch.Tensor:
    if not torch.can_cast(dtype := cat.check(tensors, dim).dtype, out.dtype):
        raise TypeError(f"cat: the tensors are {dtype}, which cannot be cast to out's {out.dtype}")
    return write_out_no_overlap(out, torch.cat([tensor.to(out.dtype) for tensor in tensors], dim), tensors)
