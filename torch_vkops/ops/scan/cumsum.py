"""The `cumsum` operator, and the kernels for PyTorch's."""

import torch

from torch_vkops.dispatch import checks
from torch_vkops.dispatch.library import Operator
from torch_vkops.dispatch.out import in_dtype_of_out
from torch_vkops.dispatch.registry import implements
from torch_vkops.dispatch.widening import widened
from torch_vkops.ops.reduce import passes, tiling
from torch_vkops.ops.scan.passes import plan_sums
from torch_vkops.plan.operand import Operand
from torch_vkops.plan.planner import Planner

aten = torch.ops.aten


def check(input: torch.Tensor, dim: int, dtype: torch.dtype | None) -> torch.Tensor:
    checks.dimension("cumsum", dim, input.dim())
    checks.arithmetic("cumsum", "dtype", checks.sum_dtype(input, dtype))
    return input.new_empty(input.shape, dtype=checks.sum_dtype(input, dtype))


def reference(input: torch.Tensor, dim: int, dtype: torch.dtype | None) -> torch.Tensor:
    return widened(input.to(checks.sum_dtype(input, dtype))).cumsum(dim)


def plan(planner: Planner, result: Operand, input: Operand, dim: int, dtype: torch.dtype | None) -> None:
    plan_sums(planner, result, passes.terms(planner, input, result.dtype), tiling.shape_around(input.shape, dim))


cumsum = Operator("cumsum(Tensor input, int dim, *, ScalarType? dtype=None) -> Tensor", check, reference, plan)
implements(aten.cumsum.default)(cumsum)
implements(aten.cumsum.out, cached=False)(in_dtype_of_out(cumsum))


@implements(aten.cumsum_.default)
def cumsum_(input: torch.Tensor, dim: int, *, dtype: torch.dtype | None = None) -> torch.Tensor:
    return in_dtype_of_out(cumsum)(input, dim, dtype=dtype, out=input)
