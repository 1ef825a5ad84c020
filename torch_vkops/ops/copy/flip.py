"""The flip operator, which reverses dimensions by copying from a view with negative strides."""

from collections.abc import Sequence

import torch

from torch_vkops.dispatch import checks
from torch_vkops.dispatch.library import Operator
from torch_vkops.dispatch.registry import implements
from torch_vkops.ops.copy import strided
from torch_vkops.plan.operand import Operand
from torch_vkops.plan.planner import Planner


def check(input: torch.Tensor, dims: Sequence[int]) -> torch.Tensor:
    if len({checks.dimension("flip", dim, input.dim()) for dim in dims}) < len(dims):
        raise RuntimeError(f"flip: dims must not name a dimension twice, but got {tuple(dims)}")
    return torch.empty_like(input)


def plan(planner: Planner, result: Operand, input: Operand, dims: Sequence[int]) -> None:
    strides, last = list(input.strides), 0
    for dim in dims if input.shape else ():
        last += (input.shape[dim] - 1) * strides[dim]
        strides[dim] *= -1
    strided.copy(planner, result, input.view(input.shape, strides, last))


flip = Operator("_flip(Tensor input, int[] dims) -> Tensor", check, torch.flip, plan)
implements(torch.ops.aten.flip.default)(flip)
