"""Plans a 2-D or 3-D convolution as a GEMM whose loader reads the windows straight from the image."""

import math
from typing import Any

from torch_vkops.ops.common.window import Window
from torch_vkops.ops.copy import strided
from torch_vkops.ops.gemm import gemm
from torch_vkops.ops.gemm.gemm import Factor, Kind
from torch_vkops.ops.gemm.ranking import Problem
from torch_vkops.ops.pointwise import epilogue
from torch_vkops.ops.pointwise.program import Bound
from torch_vkops.plan.operand import Operand, channels_last_order
from torch_vkops.plan.planner import Planner, round_up


def _by_group(tensor: Operand, dim: int, groups: int) -> Operand:
    """Returns a view with dimension `dim` split into (groups, size of a group)."""
    shape, strides, each = list(tensor.shape), list(tensor.strides), tensor.shape[dim] // groups
    shape[dim : dim + 1], strides[dim : dim + 1] = (groups, each), (each * strides[dim], strides[dim])
    return tensor.view(shape, strides)


def _image_factor(planner: Planner, input: Operand, groups: int, window: Window, nhwc: bool) -> tuple[Factor, int, int]:
    """Describes the input image to the GEMM, after copying it if its layout is unsuitable.

    Also returns the number of channels per group, which the copy may have padded with zeros, and the number of
    elements skipped after each pixel.
    """
    batch, channels, *sides = input.shape
    each, area = channels // groups, math.prod(sides)
    pointwise = window.size == window.stride == (1,) * len(sides) and not any(window.padding)
    planes = sides[0] if len(sides) == 3 else 0
    # Narrow loads would starve cooperative matrices, so an extra pass that allows wide loads is worth its time.
    least = 4 if gemm.fragment(planner.limits, input.dtype) else 1
    gap = input.row_gap(channels_last_order(len(input.shape)))
    if gap is None or input.vector(each, gap) < (4 if gap else least):
        vector = input.vector(area) if pointwise else 1
        if least == 1 and not nhwc and not input.is_dense():
            return _image_factor(planner, strided.dense(planner, input), groups, window, nhwc)
        if input.is_dense() and vector >= least:
            return Factor(input, Kind.NCHW, vector, planes, each * area), each, 0
        each = round_up(each, 8 if least > 1 and each > 4 else 4)
        padded = planner.scratch((batch, *sides, groups, each), input.dtype)
        strided.copy_padded(planner, padded, _by_group(input, 1, groups).permute(0, *range(3, 3 + len(sides)), 1, 2))
        input, gap = padded, 0
    kind, pitch = (Kind.ALONG_K, groups * each + gap) if pointwise else (Kind.NHWC, planes)
    return Factor(input, kind, input.vector(each, gap), pitch, each), each, gap


def _weight_factor(planner: Planner, weight: Operand, groups: int, each: int) -> Factor:
    """Describes the weight to the GEMM, after packing it if necessary. `each` is the padded channels per group.

    With cooperative matrices or padded channels, each output channel is a row of (tap, channel), as in channels_last.
    Otherwise the weight is transposed, so that output channels are adjacent.
    """
    outputs, channels, *sides = weight.shape
    own, depth = outputs // groups, math.prod(sides) * each
    if gemm.fragment(planner.limits, weight.dtype) or each != channels:
        rows = weight.permute(*channels_last_order(len(weight.shape)))
        if not (rows.is_dense() and each == channels and rows.vector(depth) >= 4):
            rows = planner.packed(rows, (outputs, *sides, each), strided.copy_padded)
        return Factor(rows, Kind.ALONG_K, rows.vector(depth), depth, own * depth)
    pitch = round_up(own, 4)
    columns = _by_group(weight, 0, groups).permute(0, *range(3, 3 + len(sides)), 2, 1)
    columns = planner.packed(columns, (groups, *sides, each, pitch), strided.copy_padded)
    return Factor(columns, Kind.ACROSS_K, 4, pitch, depth * pitch)


def plan(
    planner: Planner,
    result: Operand,
    input: Operand,
    weight: Operand,
    bias: Operand | None,
    window: Window,
    groups: int,
    *fused: Any,
    prologue: Bound | None = None,
) -> None:
    """Plans the convolution. `result` is contiguous, channels_last, or a slice of the channels of the latter."""
    last = channels_last_order(len(input.shape))
    nhwc = result.row_gap(last) is not None
    image, each, gap = _image_factor(planner, input, groups, window, nhwc)
    image = image._replace(prologue=prologue)
    weights = _weight_factor(planner, weight, groups, each)
    constants = window.constants(input.shape[2:]) | {"GROUP_CHANNELS": each, "CHANNELS": groups * each + gap}
    geometry = gemm.Geometry(
        Kind.NHWC if nhwc else Kind.NCHW,
        input.shape[2:],
        result.shape[2:],
        () if image.kind == Kind.ALONG_K else tuple(constants.items()),
    )
    sides = len(input.shape) - 2
    bias = bias and bias.view((*bias.shape, *[1] * sides), (*bias.strides, *[0] * sides))
    program = epilogue.program(input.dtype, *fused, bias=bias)
    pixels, own = result.numel // result.shape[1], result.shape[1] // groups
    depth = math.prod(window.size) * each
    if nhwc:
        gemm.plan_tiled(planner, result, image, weights, Problem(pixels, own, depth, groups), program, geometry)
    else:
        gemm.plan_tiled(planner, result, weights, image, Problem(own, pixels, depth, groups), program, geometry)
