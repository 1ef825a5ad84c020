"""The 3-D convolution operator: an implicit GEMM like `conv2d`, or a shader of its own if it is depthwise."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from torch_vkops.dispatch import checks
from torch_vkops.dispatch.library import Operator
from torch_vkops.ops.common import window as windows
from torch_vkops.ops.conv import conv2d, implicit_gemm
from torch_vkops.ops.copy import strided
from torch_vkops.ops.pointwise import epilogue
from torch_vkops.plan.operand import Operand, channels_last_order
from torch_vkops.plan.planner import Planner, ceil_div, divisor

_MAX_DEPTHWISE_TAPS = 512  # conv/depthwise3d.comp adds a window in one chain, and a longer one would drift


def _plan_depthwise(
    planner: Planner,
    result: Operand,
    input: Operand,
    weight: Operand,
    bias: Operand | None,
    window: windows.Window,
    *fused: Any,
) -> None:
    planar, (channels, depth, height, width) = result.is_dense(), input.shape[1:]
    source = strided.dense(planner, input, None if planar else channels_last_order(5))
    taps = weight.permute(1, 2, 3, 4, 0)
    bias = bias and strided.dense(planner, bias)
    vector = 1 if planar else min(operand.vector(channels, most=4) for operand in (source, bias or source))
    count = result.numel // vector
    epilogue.launch(
        planner,
        "depthwise3d",
        ceil_div(count, planner.threads),
        result,
        epilogue.program(input.dtype, *fused),
        range(5) if planar else channels_last_order(5),
        vector,
        THREADS=planner.threads,
        flops=2 * result.numel * math.prod(window.size),
        TYPE=input.code,
        CHANNELS=channels,
        PLANAR=planar,
        BIAS=bias is not None,
        source=source,
        weight=planner.packed(taps, taps.shape, strided.copy),
        bias=bias,
        count=count,
        out_width=divisor(result.shape[4]),
        out_height=divisor(result.shape[3]),
        out_depth=divisor(result.shape[2]),
        depth=depth,
        height=height,
        width=width,
        **window.constants(input.shape[2:]),
    )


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
    window = windows.window("conv3d", weight.shape[2:], stride, padding, dilation)
    if groups == input.shape[1] == result.shape[1] and math.prod(window.size) <= _MAX_DEPTHWISE_TAPS:
        _plan_depthwise(planner, result, input, weight, bias, window, *fused)
    else:
        implicit_gemm.plan(planner, result, input, weight, bias, window, groups, *fused)


conv3d = Operator(
    "_conv3d(Tensor input, Tensor weight, Tensor? bias=None, int[3] stride=1, int[3] padding=0, int[3] dilation=1, "
    f"int groups=1, {epilogue.PARAMETERS}) -> Tensor",
    functools.partial(conv2d.check, sides=3),
    conv2d.reference,
    plan,
)
