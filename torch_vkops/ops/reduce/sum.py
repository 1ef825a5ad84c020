"""The `sum` operator, over any set of dimensions."""

from collections.abc import Sequence
from typing import Any

import torch

from torch_vkops.dispatch import checks
from torch_vkops.dispatch.library import Operator
from torch_vkops.dispatch.widening import widened
from torch_vkops.ops.reduce import reduce
from torch_vkops.plan.operand import Operand
from torch_vkops.plan.planner import Planner


def _reduced(dim: Sequence[int] | None, rank: int) -> list[int]:
    """Returns the dimensions to reduce, counted from the front. As in PyTorch, None or an empty list means all."""
    dims = [checks.dimension("sum", d, rank) for d in dim or range(rank)]
    if len(set(dims)) < len(dims):
        raise RuntimeError(f"sum: dim must not name a dimension twice, but got {tuple(dim or ())}")
    return dims


def check(input: torch.Tensor, dim: Sequence[int] | None, keepdim: bool, dtype: torch.dtype | None) -> torch.Tensor:
    dims = _reduced(dim, input.dim())
    checks.arithmetic("sum", "dtype", checks.sum_dtype(input, dtype), allow_bool=True)
    shape = [1 if d in dims else size for d, size in enumerate(input.shape) if keepdim or d not in dims]
    return input.new_empty(shape, dtype=checks.sum_dtype(input, dtype))


def reference(input: torch.Tensor, dim: Sequence[int] | None, keepdim: bool, dtype: torch.dtype | None) -> torch.Tensor:
    return widened(input.to(checks.sum_dtype(input, dtype))).sum(list(dim or ()), keepdim)


def plan(planner: Planner, result: Operand, input: Operand, dim: Sequence[int] | None, keepdim: bool, _: Any) -> None:
    rank = len(input.shape)
    if input.dtype == result.dtype == torch.complex64:
        input, result = input.as_real(), result.as_real()
    reduce.plan(planner, result, input, "sum", sorted(_reduced(dim, rank)) if rank else [], keepdim, result.dtype, 0)


sum = Operator(
    "sum(Tensor input, int[1]? dim=None, bool keepdim=False, *, ScalarType? dtype=None) -> Tensor",
    check,
    reference,
    plan,
)
