"""The `conv2d` operator: an implicit GEMM with a fused bias, residual and activation.

Depthwise convolutions, and channels_last ones with narrow groups, use the depthwise shader instead.
"""

import functools
import math
from collections.abc import Collection, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from torch_vkops.dispatch import checks
from torch_vkops.dispatch.library import Operator
from torch_vkops.dispatch.widening import widened
from torch_vkops.ops.common import activation as activations
from torch_vkops.ops.common import window as windows
from torch_vkops.ops.common.window import CHANNELS_LAST, Window
from torch_vkops.ops.conv import depthwise
from torch_vkops.ops.copy import strided
from torch_vkops.ops.gemm import gemm
from torch_vkops.ops.gemm.gemm import Factor, Kind
from torch_vkops.ops.gemm.ranking import Problem
from torch_vkops.plan.operand import Operand
from torch_vkops.plan.planner import Planner, round_up

_NAME = "conv2d"


def check(
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    activation: str,
    residual: torch.Tensor | None = None,
    allowed: Collection[str] = activations.PUBLIC,
) -> torch.Tensor:
    windows.check_rank(_NAME, input=input, weight=weight)
    checks.same_dtype(_NAME, input=input, weight=weight, bias=bias, residual=residual)
    activations.check(_NAME, activation, input.dtype, allowed)
    if groups < 1:
        raise RuntimeError(f"conv2d: groups must be at least 1, but got {groups}")
    if weight.shape[0] < groups or weight.shape[0] % groups != 0:
        raise RuntimeError(
            f"conv2d: weight's {weight.shape[0]} output channels must be a positive multiple of groups, {groups}"
        )
    if input.shape[1] != weight.shape[1] * groups:
        raise RuntimeError(
            f"conv2d: weight {tuple(weight.shape)} with groups={groups} needs an input with "
            f"{weight.shape[1] * groups} channels, but input {tuple(input.shape)} has {input.shape[1]}"
        )
    window = windows.window(_NAME, weight.shape[2:], stride, padding, dilation)
    channels_last = windows.is_channels_last(input) or windows.is_channels_last(weight)
    result = windows.result(_NAME, input, bias, weight.shape[0], window, channels_last)
    if residual is not None and residual.shape != result.shape:
        raise RuntimeError(f"conv2d: residual must be {tuple(result.shape)}, but is {tuple(residual.shape)}")
    return result


def reference(input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, *options: Any) -> torch.Tensor:
    stride, padding, dilation, groups, activation, *fused = options  # only `_conv2d_fused` has a residual
    sums = F.conv2d(widened(input), widened(weight), widened(bias), stride, padding, dilation, groups)
    return activations.reference(activation, sums + fused[0] if fused and fused[0] is not None else sums)


def _by_group(tensor: Operand, dim: int, groups: int) -> Operand:
    """Returns a view with dimension `dim` split into (groups, size of a group)."""
    shape, strides, each = list(tensor.shape), list(tensor.strides), tensor.shape[dim] // groups
    shape[dim : dim + 1], strides[dim : dim + 1] = (groups, each), (each * strides[dim], strides[dim])
    return tensor.view(shape, strides)


def _image_factor(planner: Planner, input: Operand, groups: int, window: Window, nhwc: bool) -> tuple[Factor, int]:
    """Describes the input image to the GEMM, after copying it if its layout is unsuitable.

    Also returns the number of channels per group, which the copy may have padded with zeros.
    """
    batch, channels, height, width = input.shape
    each, area = channels // groups, height * width
    pointwise = window.size == window.stride == (1, 1) and window.padding == (0, 0)
    # Narrow loads would starve cooperative matrices, so an extra pass that allows wide loads is worth its time.
    least = 4 if gemm.fragment(planner.limits, input.dtype) else 1
    if not (input.is_dense(CHANNELS_LAST) and input.vector(each) >= least):
        vector = input.vector(area) if pointwise else 1
        if least == 1 and not nhwc and not input.is_dense():
            return _image_factor(planner, strided.dense(planner, input), groups, window, nhwc)
        if input.is_dense() and vector >= least:
            return Factor(input, Kind.NCHW, vector, 0, each * area), each
        each = round_up(each, 8 if least > 1 and each > 4 else 4)
        padded = planner.scratch((batch, height, width, groups, each), input.dtype)
        strided.copy_padded(planner, padded, _by_group(input, 1, groups).permute(0, 3, 4, 1, 2))
        input = padded
    return Factor(input, Kind.ALONG_K if pointwise else Kind.NHWC, input.vector(each), groups * each, each), each


def _weight_factor(planner: Planner, weight: Operand, groups: int, each: int) -> Factor:
    """Describes the weight to the GEMM, after packing it if necessary. `each` is the padded channels per group.

    With cooperative matrices or padded channels, each output channel is a row of (y, x, channel), as in channels_last.
    Otherwise the weight is transposed, so that output channels are adjacent.
    """
    outputs, channels, height, width = weight.shape
    own, depth = outputs // groups, height * width * each
    if gemm.fragment(planner.limits, weight.dtype) or each != channels:
        rows = weight.permute(*CHANNELS_LAST)
        if not (rows.is_dense() and each == channels and rows.vector(depth) >= 4):
            rows = planner.packed(rows, (outputs, height, width, each), strided.copy_padded)
        return Factor(rows, Kind.ALONG_K, rows.vector(depth), depth, own * depth)
    pitch = round_up(own, 4)
    columns = _by_group(weight, 0, groups).permute(0, 3, 4, 2, 1)
    columns = planner.packed(columns, (groups, height, width, each, pitch), strided.copy_padded)
    return Factor(columns, Kind.ACROSS_K, 4, pitch, depth * pitch)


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
    window = windows.window(_NAME, weight.shape[2:], stride, padding, dilation)
    nhwc = result.is_dense(CHANNELS_LAST)
    # A GEMM tile of one narrow group would read only a few bytes of each pixel. The depthwise shader reads across
    # groups.
    narrow = nhwc and groups >= 4 and max(weight.shape[1], weight.shape[0] // groups) <= 8
    if (narrow or groups == input.shape[1]) and residual is None and math.prod(weight.shape[1:]) <= depthwise.MAX_TAPS:
        packed = planner.packed(weight, depthwise.packed_shape(weight.shape), depthwise.plan_pack_groups)
        depthwise.plan_packed(planner, result, input, packed, bias, window, activation)
        return
    image, each = _image_factor(planner, input, groups, window, nhwc)
    weights = _weight_factor(planner, weight, groups, each)
    constants = window.constants(input.shape[2:]) | {"GROUP_CHANNELS": each, "CHANNELS": groups * each}
    geometry = gemm.Geometry(
        Kind.NHWC if nhwc else Kind.NCHW,
        input.shape[2:],
        result.shape[2:],
        () if image.kind == Kind.ALONG_K else tuple(constants.items()),
    )
    epilogue = gemm.Epilogue(
        bias and strided.dense(planner, bias),
        residual and strided.dense(planner, residual, CHANNELS_LAST if nhwc else None),
        activation,
    )
    pixels, own = result.numel // result.shape[1], result.shape[1] // groups
    depth = window.size[0] * window.size[1] * each
    if nhwc:
        gemm.plan_tiled(planner, result, image, weights, Problem(pixels, own, depth, groups), epilogue, geometry)
    else:
        gemm.plan_tiled(planner, result, weights, image, Problem(own, pixels, depth, groups), epilogue, geometry)


_PARAMETERS = (
    "Tensor input, Tensor weight, Tensor? bias=None, int[2] stride=1, int[2] padding=0, int[2] dilation=1, "
    'int groups=1, str activation="none"'
)
conv2d = Operator(f"conv2d({_PARAMETERS}) -> Tensor", check, reference, plan)
# The private operator that the compiler fuses into. It also takes a residual, and every activation.
_check_fused = functools.partial(check, allowed=activations.NAMES)
fused = Operator(f"_conv2d_fused({_PARAMETERS}, Tensor? residual=None) -> Tensor", _check_fused, reference, plan)
