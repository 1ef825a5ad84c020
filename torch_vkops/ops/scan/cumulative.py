"""The `cumsum` and `cumprod` operators, and the kernels for PyTorch's."""

from collections.abc import Callable

import torch

from torch_vkops.dispatch import checks
from torch_vkops.dispatch.library import Operator
from torch_vkops.dispatch.out import in_dtype_of_out
from torch_vkops.dispatch.registry import implements
from torch_vkops.dispatch.widening import widened
from torch_vkops.ops.reduce import passes, tiling
from torch_vkops.ops.scan.passes import plan_products, plan_sums
from torch_vkops.plan.operand import Operand
from torch_vkops.plan.planner import Planner

aten = torch.ops.aten


def _define(our_name: str, plan_passes: Callable[[Planner, Operand, Operand, tiling.Shape], None]) -> Operator:
    """Defines one of the two operators, and registers it for PyTorch's of that name."""
    name = our_name.lstrip("_")

    def check(input: torch.Tensor, dim: int, dtype: torch.dtype | None) -> torch.Tensor:
        checks.dimension(name, dim, input.dim())
        checks.arithmetic(name, "dtype", checks.sum_dtype(input, dtype))
        return input.new_empty(input.shape, dtype=checks.sum_dtype(input, dtype))

    def reference(input: torch.Tensor, dim: int, dtype: torch.dtype | None) -> torch.Tensor:
        return getattr(widened(input.to(checks.sum_dtype(input, dtype))), name)(dim)

    def plan(planner: Planner, result: Operand, input: Operand, dim: int, dtype: torch.dtype | None) -> None:
        plan_passes(planner, result, passes.terms(planner, input, result.dtype), tiling.shape_around(input.shape, dim))

    def in_place(input: torch.Tensor, dim: int, *, dtype: torch.dtype | None = None) -> torch.Tensor:
        return in_dtype_of_out(operator)(input, dim, dtype=dtype, out=input)

    schema = f"{our_name}(Tensor input, int dim, *, ScalarType? dtype=None) -> Tensor"
    operator = Operator(schema, check, reference, plan)
    implements(getattr(aten, name).default)(operator)
    implements(getattr(aten, name).out, cached=False)(in_dtype_of_out(operator))
    implements(getattr(aten, f"{name}_").default)(in_place)
    return operator


cumsum = _define("cumsum", plan_sums)
cumprod = _define("_cumprod", plan_products)
