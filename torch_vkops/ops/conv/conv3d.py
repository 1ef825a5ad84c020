"""The 3-D convolution operator: an implicit GEMM like `conv2d`, or a shader of its own if it is depthwise."""

import functools
import math
from collections.abc import Sequence

from torch_vkops.dispatch import checks
from torch_vkops.dispatch.library import Operator
from torch_vkops.ops.common import activation as activations
from torch_vkops.ops.common import window as windows
from torch_vkops.ops.conv import conv2d, implicit_gemm
from torch_vkops.ops.copy import strided
from torch_vkops.plan.operand import Operand, channels_last_order
from torch_vkops.plan.planner import Planner, divisor

_MAX_DEPTHWISE_TAPS = 512  # conv/depthwise3d.comp adds a window in one chain, and a longer one would drift


def _plan_depthwise(
    planner: Planner,
    result: Operand,
    input: Operand,
    weight: Operand,
    bias: Operand | None,
    window: windows.Window,
    activation: str,
) -> None:
    planar, (channels, depth, height, width) = result.is_dense(), input.shape[1:]
    source = strided.dense(planner, input, None if planar else channels_last_order(5))
    taps = weight.permute(1, 2, 3, 4, 0)
    bias = bias and strided.dense(planner, bias)
    vector = 1 if planar else min(operand.vector(channels, most=4) for operand in (source, bias or source))
    planner.launch_each(
        "depthwise3d",
        result.numel // vector,
        flops=2 * result.numel * math.prod(window.size),
        TYPE=input.code,
        VECTOR=vector,
        CHANNELS=channels,
        PLANAR=planar,
        BIAS=bias is not None,
        source=source,
        weight=planner.packed(taps, taps.shape, strided.copy),
        bias=bias,
        target=result,
        out_width=divisor(result.shape[4]),
        out_height=divisor(result.shape[3]),
        out_depth=divisor(result.shape[2]),
        depth=depth,
        height=height,
        width=width,
        **activations.constants(activation),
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
    activation: str,
    residual: Operand | None = None,
) -> None:
    checks.needs_shader(input.dtype)
    window = windows.window("conv3d", weight.shape[2:], stride, padding, dilation)
    if groups == input.shape[1] == result.shape[1] and not residual and math.prod(window.size) <= _MAX_DEPTHWISE_TAPS:
        _plan_depthwise(planner, result, input, weight, bias, window, activation)
    else:
        implicit_gemm.plan(planner, result, input, weight, bias, window, groups, activation, residual)


# The compiler fuses activations and residuals into it.
conv3d = Operator(
    "_conv3d(Tensor input, Tensor weight, Tensor? bias=None, int[3] stride=1, int[3] padding=0, int[3] dilation=1, "
    'int groups=1, str activation="none", Tensor? residual=None) -> Tensor',
    functools.partial(conv2d.check, allowed=activations.NAMES, sides=3),
    conv2d.reference,
    plan,
)
