"""2-D convolution as an implicit matrix product, with a fused bias, residual and activation."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from torch_vkops.dispatch import checks
from torch_vkops.dispatch.library import Operator
from torch_vkops.ops.common import activation as activations
from torch_vkops.ops.common import window as windows
from torch_vkops.ops.common.window import CHANNELS_LAST, Window
from torch_vkops.ops.conv import depthwise
from torch_vkops.ops.copy import strided
from torch_vkops.ops.gemm import gemm
from torch_vkops.ops.gemm.gemm import Factor, Kind
from torch_vkops.ops.gemm.tiles import Problem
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


def _check_fused(*arguments: Any) -> torch.Tensor:
    return check(*arguments, allowed=activations.NAMES)  # type: ignore[misc]


def reference(
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    activation: str,
    residual: torch.Tensor | None = None,
) -> torch.Tensor:
    wide = activations.widened
    sums = F.conv2d(wide(input), wide(weight), bias if bias is None else wide(bias), stride, padding, dilation, groups)
    return activations.reference(activation, sums if residual is None else sums + residual)


def _by_group(tensor: Operand, dim: int, groups: int) -> Operand:
    """A view with dimension `dim` split into groups and what each has."""
    shape, strides, each = list(tensor.shape), list(tensor.strides), tensor.shape[dim] // groups
    shape[dim : dim + 1], strides[dim : dim + 1] = (groups, each), (each * strides[dim], strides[dim])
    return tensor.view(shape, strides)


def _image(planner: Planner, input: Operand, groups: int, window: Window, nhwc: bool) -> tuple[Factor, int]:
    """The image's side of the product, and its channels a group, to which a copy may have added zeros."""
    batch, channels, height, width = input.shape
    each, area = channels // groups, height * width
    pointwise = window.kernel == window.stride == (1, 1) and window.padding == (0, 0)
    # Matrix units outrun narrow loads by so much that a pass which widens them pays.
    least = 4 if gemm.fragment(planner.limits, input.dtype) else 1
    if not (input.is_dense(CHANNELS_LAST) and input.vector(each) >= least):
        vector = input.vector(area) if pointwise else 1
        if least == 1 and not nhwc and not input.is_dense():
            return _image(planner, strided.dense(planner, input), groups, window, nhwc)
        if input.is_dense() and vector >= least:
            return Factor(input, Kind.NCHW, vector, 0, each * area), each
        each = round_up(each, 8 if least > 1 and each > 4 else 4)
        padded = planner.scratch((batch, height, width, groups, each), input.dtype)
        strided.copy_padded(planner, padded, _by_group(input, 1, groups).permute(0, 3, 4, 1, 2))
        input = padded
    return Factor(input, Kind.ALONG_K if pointwise else Kind.NHWC, input.vector(each), groups * each, each), each


def _weights(planner: Planner, weight: Operand, groups: int, each: int) -> Factor:
    """Matrix units take rows of (y, x, channel), as channels_last has them; the plain multiply takes columns."""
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
    # A tile of one narrow group would read a few bytes of each pixel; the depthwise shader reads across groups.
    narrow = nhwc and groups >= 4 and max(weight.shape[1], weight.shape[0] // groups) <= 8
    if (narrow or groups == input.shape[1]) and residual is None and math.prod(weight.shape[1:]) <= depthwise.MOST_TAPS:
        packed = planner.packed(weight, depthwise.packed_shape(weight.shape), depthwise.plan_pack_groups)
        depthwise.launch(planner, result, input, packed, bias, window, activation)
        return
    image, each = _image(planner, input, groups, window, nhwc)
    weights = _weights(planner, weight, groups, each)
    constants = window.constants(input.shape[2:]) | {"GROUP_CHANNELS": each, "CHANNELS": groups * each}
    geometry = gemm.Image(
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
    depth = window.kernel[0] * window.kernel[1] * each
    if nhwc:
        gemm.tiled(planner, result, image, weights, Problem(pixels, own, depth, groups), epilogue, geometry)
    else:
        gemm.tiled(planner, result, weights, image, Problem(own, pixels, depth, groups), epilogue, geometry)


_PARAMETERS = (
    "Tensor input, Tensor weight, Tensor? bias=None, int[2] stride=1, int[2] padding=0, int[2] dilation=1, "
    'int groups=1, str activation="none"'
)
conv2d = Operator(f"conv2d({_PARAMETERS}) -> Tensor", check, reference, plan)
# Private: the whole epilogue, for a compiler to fuse into.
fused = Operator(f"_conv2d_fused({_PARAMETERS}, Tensor? residual=None) -> Tensor", _check_fused, reference, plan)
