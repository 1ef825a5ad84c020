"""The operator that checks a tensor of probabilities or standard deviations on the device, so that nothing waits."""

import torch

from torch_vkops.dispatch import checks
from torch_vkops.dispatch.library import Operator
from torch_vkops.ops.copy import strided
from torch_vkops.plan.operand import Operand
from torch_vkops.plan.planner import FAULT, Planner


def check(input: torch.Tensor, most: float) -> torch.Tensor:
    return input.new_empty(input.shape)


def reference(input: torch.Tensor, most: float) -> torch.Tensor:
    if not ((input >= 0) & (input <= most)).all():
        raise RuntimeError(f"a probability or a standard deviation is not from 0 to {most}")
    return input.clone()


def plan(planner: Planner, result: Operand, input: Operand, most: float) -> None:
    checks.needs_shader(input.dtype)
    source = strided.dense(planner, input)
    planner.launch_each(
        "parameter", result.numel, TYPE=input.code, source=source, target=result, fault=FAULT, most=most
    )


# Returns a copy of `input`. A value that is NaN, negative or above `most` is reported later, like a bad index.
parameter = Operator("_parameter(Tensor input, float most) -> Tensor", check, reference, plan)
