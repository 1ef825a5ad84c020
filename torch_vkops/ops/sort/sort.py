"""The sort operator. It is stable, and treats zeros as equal and NaN as the greatest value."""

import torch

from torch_vkops.dispatch import checks
from torch_vkops.dispatch.library import Operator
from torch_vkops.ops.copy import strided
from torch_vkops.ops.reduce.tiling import shape_around
from torch_vkops.ops.sort import passes
from torch_vkops.plan.operand import TYPE_CODES, Operand
from torch_vkops.plan.planner import Planner

Pair = tuple[torch.Tensor, torch.Tensor]


def check(input: torch.Tensor, dim: int, descending: bool, count: int | None) -> Pair:
    dim = checks.dimension("sort", dim, input.dim())
    if input.is_complex():
        raise RuntimeError(f"sort: {input.dtype} has no order")
    if input.dtype not in (*TYPE_CODES, torch.float64):
        raise NotImplementedError(f"sort: input cannot be {input.dtype}")
    if count is None:
        return torch.empty_like(input), torch.empty_like(input, dtype=torch.int64)
    length = input.size(dim) if input.dim() else 1
    if count < 0 or count > length:
        raise RuntimeError(f"selected index k out of range: it is {count}, and dimension {dim} has size {length}")
    shape = [count if d == dim else size for d, size in enumerate(input.shape)]
    return input.new_empty(shape), input.new_empty(shape, dtype=torch.int64)


def reference(input: torch.Tensor, dim: int, descending: bool, count: int | None) -> Pair:
    values, indices = torch.sort(input, dim=dim, descending=descending, stable=True)
    if count is None or input.dim() == 0:
        return values, indices
    return values.narrow(dim, 0, count), indices.narrow(dim, 0, count)


def plan(
    planner: Planner, results: tuple[Operand, Operand], input: Operand, dim: int, descending: bool, count: int | None
) -> None:
    values, indices = results
    order = values.order if count is None else tuple(range(len(input.shape)))
    shape = shape_around([input.shape[d] for d in order], order.index(dim % len(order)) if order else 0)
    kept = shape[1] if count is None or not order else count
    passes.plan_sort(planner, values, indices, strided.dense(planner, input, order), shape, kept, descending)


# Returns values and indices, laid out like the input. With `count` it returns only that many, and they are contiguous.
sort = Operator(
    "_sort(Tensor input, int dim=-1, bool descending=False, SymInt? count=None) -> (Tensor, Tensor)",
    check,
    reference,
    plan,
)
