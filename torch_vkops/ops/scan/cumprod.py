"""The `cumprod` operator, and the kernels for PyTorch's."""

import torch

from torch_vkops.dispatch import checks
from torch_vkops.dispatch.library import Operator
from torch_vkops.dispatch.out import in_dtype_of_out
from torch_vkops.dispatch.registry import implements
from torch_vkops.dispatch.widening import widened
from torch_vkops.ops.reduce import passes, tiling
from torch_vkops.ops.scan.passes import plan_products
from torch_vkops.plan.operand import Operand
from torch_vkops.plan.planner import Planner

aten = torch.ops.aten


def check(input: torch.Tensor, dim: int, dtype: torch.dtype | None) -> torch.Tensor:
    checks.dimension("cumprod", dim, input.dim())
    checks.arithmetic("cumprod", "dtype", checks.sum_dtype(input, dtype))
    return input.new_empty(input.shape, dtype=checks.sum_dtype(input, dtype))


def reference(input: torch.Tensor, dim: int, dtype: torch.dtype | None) -> torch.Tensor:
    return widened(input.to(checks.sum_dtype(input, dtype))).cumprod(dim)


def plan(planner: Planner, result: Operand, input: Operand, dim: int, dtype: torch.dtype | None) -> None:
    factors = passes.terms(planner, input, result.dtype)
    plan_products(planner, result, factors, tiling.shape_around(input.shape, dim))


cumprod = Operator("_cumprod(Tensor input, int dim, *, ScalarType? dtype=None) -> Tensor", check, reference, plan)
implements(aten.cumprod.default)(cumprod)
implements(aten.cumprod.out, cached=False)(in_dtype_of_out(cumprod))


@implements(aten.cumprod_.default)
def cumprod_(input: torch.Tensor, dim: int, *, dtype: torch.dtype | None = None) -> torch.Tensor:
    return in_dtype_of_out(cumprod)(input, dim, dtype=dtype, out=input)
