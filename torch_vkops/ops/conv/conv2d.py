"""The `conv2d` operator: an implicit GEMM with a fused bias and epilogue.

Depthwise convolutions, and channels_last ones with narrow groups, use the depthwise shader instead.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from torch_vkops.dispatch import checks
from torch_vkops.dispatch.library import Operator
from torch_vkops.dispatch.widening import widened
from torch_vkops.ops.common import window as windows
from torch_vkops.ops.common.window import CHANNELS_LAST
from torch_vkops.ops.conv import activation, depthwise, implicit_gemm
from torch_vkops.ops.copy import strided
from torch_vkops.ops.pointwise import epilogue
from torch_vkops.plan.operand import Operand
from torch_vkops.plan.planner import Planner


def check(
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    *fused: Any,
    sides: int = 2,
) -> torch.Tensor:
    name = f"conv{sides}d"
    windows.check_rank(name, sides + 2, input=input, weight=weight)
    checks.same_dtype(name, input=input, weight=weight, bias=bias)
    if groups < 1:
        raise RuntimeError(f"{name}: groups must be at least 1, but got {groups}")
    if weight.shape[0] < groups or weight.shape[0] % groups != 0:
        raise RuntimeError(
            f"{name}: weight's {weight.shape[0]} output channels must be a positive multiple of groups, {groups}"
        )
    if input.shape[1] != weight.shape[1] * groups:
        raise RuntimeError(
            f"{name}: weight {tuple(weight.shape)} with groups={groups} needs an input with "
            f"{weight.shape[1] * groups} channels, but input {tuple(input.shape)} has {input.shape[1]}"
        )
    window = windows.window(name, weight.shape[2:], stride, padding, dilation)
    channels_last = windows.is_channels_last(input) or windows.is_channels_last(weight)
    return epilogue.check(name, windows.result(name, input, bias, weight.shape[0], window, channels_last), *fused)


def reference(input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, *options: Any) -> torch.Tensor:
    stride, padding, dilation, groups, *fused = options
    convolve = F.conv2d if weight.dim() == 4 else F.conv3d
    sums = convolve(widened(input), widened(weight), widened(bias), stride, padding, dilation, groups)
    return epilogue.reference(sums, input.dtype, *fused)


def plan(
    planner: Planner,
    result: Operand,
    input: Operand,
    weight: Operand,
    bias: Operand | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    *fused: Any,
) -> None:
    checks.needs_shader(input.dtype)
    window = windows.window("conv2d", weight.shape[2:], stride, padding, dilation)
    nhwc = result.row_gap(CHANNELS_LAST) is not None
    if not nhwc and not result.is_dense():
        order = CHANNELS_LAST if result.strides[1] == 1 else None
        strided.staged(planner, result, order, plan, input, weight, bias, stride, padding, dilation, groups, *fused)
        return
    # A GEMM tile of one narrow group would read only a few bytes of each pixel. The depthwise shader reads across
    # groups.
    narrow = nhwc and groups >= 4 and max(weight.shape[1], weight.shape[0] // groups) <= 8
    if (narrow or groups == input.shape[1]) and math.prod(weight.shape[1:]) <= depthwise.MAX_TAPS:
        packed = planner.packed(weight, depthwise.packed_shape(weight.shape), depthwise.plan_pack_groups)
        depthwise.plan_packed(planner, result, input, packed, bias, window, *fused)
        return
    implicit_gemm.plan(planner, result, input, weight, bias, window, groups, *fused)


_PARAMETERS = (
    "Tensor input, Tensor weight, Tensor? bias=None, int[2] stride=1, int[2] padding=0, int[2] dilation=1, int groups=1"
)
conv2d = Operator(
    f'conv2d({_PARAMETERS}, str activation="none") -> Tensor',
    *activation.in_place_of_epilogue("conv2d", check, reference, plan),
)
# The private operator that the compiler fuses into.
fused = Operator(f"_conv2d_fused({_PARAMETERS}, {epilogue.PARAMETERS}) -> Tensor", check, reference, plan)
