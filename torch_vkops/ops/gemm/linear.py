"""The product of two matrices with a prologue, which applies to the first. Only the compiler calls this operator."""

from typing import Any

import torch

from torch_vkops.dispatch import checks
from torch_vkops.dispatch.library import Operator
from torch_vkops.ops.common.window import check_rank
from torch_vkops.ops.gemm import matmul, prologue
from torch_vkops.ops.pointwise import epilogue
from torch_vkops.plan.operand import Operand
from torch_vkops.plan.planner import Planner

_NAME = "_linear"


def check(a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None, *programs: Any) -> torch.Tensor:
    check_rank(_NAME, 2, a=a, b=b)
    prologue.check(_NAME, a, *programs[:3])
    return matmul.check(a, b, bias, *programs[3:])


def reference(a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None, *programs: Any) -> torch.Tensor:
    return matmul.reference(prologue.reference(a, *programs[:3]), b, bias, *programs[3:])


def plan(planner: Planner, result: Operand, a: Operand, b: Operand, bias: Operand | None, *programs: Any) -> None:
    checks.needs_shader(a.dtype)
    bound = None
    if a.numel:
        a, bound = prologue.plan(planner, a, (0, 1), *programs[:3], tiled=all(size > 1 for size in result.shape))
    matmul.plan(planner, result, a, b, bias, *programs[3:], prologue=bound)


linear = Operator(
    f"{_NAME}(Tensor a, Tensor b, Tensor? bias, {prologue.PARAMETERS}, {epilogue.PARAMETERS}) -> Tensor",
    check,
    reference,
    plan,
)
