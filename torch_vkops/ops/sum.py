"""Sums over any set of dimensions."""

import math
from collections.abc import Sequence

import torch

from torch_vkops.kernels.operand import Operand
from torch_vkops.kernels.plan import Planner
from torch_vkops.library import Operator
from torch_vkops.ops import activation, checks, scan, strided


def _reduced(dim: Sequence[int] | None, rank: int) -> list[int]:
    """As in PyTorch, no dimensions at all means every one."""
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
    return activation.widened(input.to(checks.sum_dtype(input, dtype))).sum(list(dim or ()), keepdim)


def plan(
    planner: Planner,
    result: Operand,
    input: Operand,
    dim: Sequence[int] | None,
    keepdim: bool,
    dtype: torch.dtype | None,
) -> None:
    if input.numel == 0:
        strided.fill(planner, result, bytes(result.itemsize))
        return
    dims, order = _reduced(dim, len(input.shape)), input.order
    result = result.view([1 if d in dims else size for d, size in enumerate(input.shape)])
    if result.shape == input.shape:
        strided.copy(planner, result, input)
        return
    # The input is read in its own memory order, as alternating runs of kept and summed dimensions.
    source = scan.terms(planner, input, result.dtype, order)
    sizes, passes = scan.runs(input, dims, order)
    last = result if result.is_dense(order) else planner.scratch(result.shape, result.dtype, order)
    for i in passes:
        outer, inner = math.prod(sizes[:i]), math.prod(sizes[i + 1 :])
        target = last if i == passes[-1] else planner.scratch((outer, inner), scan.accumulator(result.dtype))
        scan.plan(planner, target, source, (outer, sizes[i], inner), running=False)
        source, sizes[i] = target, 1
    if last is not result:
        strided.copy(planner, result, last)


sum = Operator(
    "sum(Tensor input, int[1]? dim=None, bool keepdim=False, *, ScalarType? dtype=None) -> Tensor",
    check,
    reference,
    plan,
)
