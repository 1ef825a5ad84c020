"""The 1x1 convolution with a prologue. Only the compiler calls this operator, whose result is always channels-last."""

from typing import Any

import torch

from torch_vkops.dispatch import checks
from torch_vkops.dispatch.library import Operator
from torch_vkops.ops.common import window as windows
from torch_vkops.ops.common.window import CHANNELS_LAST
from torch_vkops.ops.conv import conv2d, implicit_gemm
from torch_vkops.ops.copy import strided
from torch_vkops.ops.gemm import prologue
from torch_vkops.ops.pointwise import epilogue
from torch_vkops.plan.operand import Operand, dense_strides
from torch_vkops.plan.planner import Planner

_NAME = "_conv1x1"
_WINDOW = (1, 1), (0, 0), (1, 1)  # the stride, padding and dilation


def check(input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, *programs: Any) -> torch.Tensor:
    result = conv2d.check(input, weight, bias, *_WINDOW, 1, *programs[3:])
    if weight.shape[2:] != (1, 1):
        raise RuntimeError(f"{_NAME}: weight must be (O, I, 1, 1), but is {tuple(weight.shape)}")
    prologue.check(_NAME, input, *programs[:3])
    return result.new_empty_strided(result.shape, dense_strides(result.shape, CHANNELS_LAST))


def reference(input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, *programs: Any) -> torch.Tensor:
    return conv2d.reference(prologue.reference(input, *programs[:3]), weight, bias, *_WINDOW, 1, *programs[3:])


def plan(
    planner: Planner, result: Operand, input: Operand, weight: Operand, bias: Operand | None, *programs: Any
) -> None:
    checks.needs_shader(input.dtype)
    if result.row_gap(CHANNELS_LAST) is None:
        strided.staged(planner, result, CHANNELS_LAST, plan, input, weight, bias, *programs)
        return
    input, bound = prologue.plan(planner, input, CHANNELS_LAST, *programs[:3])
    window = windows.window(_NAME, (1, 1), *_WINDOW)
    implicit_gemm.plan(planner, result, input, weight, bias, window, 1, *programs[3:], prologue=bound)


conv1x1 = Operator(
    f"{_NAME}(Tensor input, Tensor weight, Tensor? bias, {prologue.PARAMETERS}, {epilogue.PARAMETERS}) -> Tensor",
    check,
    reference,
    plan,
)
