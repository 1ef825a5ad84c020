"""Running sums over one dimension."""

import math

import torch

from torch_vkops.kernels.operand import Operand
from torch_vkops.kernels.plan import Planner
from torch_vkops.library import Operator
from torch_vkops.ops import activation, checks, scan


def check(input: torch.Tensor, dim: int, dtype: torch.dtype | None) -> torch.Tensor:
    checks.dimension("cumsum", dim, input.dim())
    checks.arithmetic("cumsum", "dtype", checks.sum_dtype(input, dtype))
    return input.new_empty(input.shape, dtype=checks.sum_dtype(input, dtype))


def reference(input: torch.Tensor, dim: int, dtype: torch.dtype | None) -> torch.Tensor:
    return activation.widened(input.to(checks.sum_dtype(input, dtype))).cumsum(dim)


def plan(planner: Planner, result: Operand, input: Operand, dim: int, dtype: torch.dtype | None) -> None:
    shape = input.shape or (1,)
    dim %= len(shape)
    axes = (math.prod(shape[:dim]), shape[dim], math.prod(shape[dim + 1 :]))
    scan.plan(planner, result, scan.terms(planner, input, result.dtype), axes, running=True)


cumsum = Operator("cumsum(Tensor input, int dim, *, ScalarType? dtype=None) -> Tensor", check, reference, plan)
