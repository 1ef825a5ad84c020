"""The `depthwise_conv2d` operator, and `prepack_depthwise_weight`, which packs its weight."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from torch_vkops.dispatch import checks
from torch_vkops.dispatch.library import Operator
from torch_vkops.dispatch.widening import widened
from torch_vkops.ops.common import window as windows
from torch_vkops.ops.common.walk import used_strides
from torch_vkops.ops.common.window import CHANNELS_LAST, Sides, Window
from torch_vkops.ops.conv import activation
from torch_vkops.ops.copy import strided
from torch_vkops.ops.pointwise import epilogue
from torch_vkops.plan.operand import Operand
from torch_vkops.plan.planner import NoShader, Planner, ceil_div, check_indexable, divisor, round_up

_NAME = "depthwise_conv2d"
_THREADS = 128
MAX_TAPS = 16384  # one invocation adds a whole window, and lavapipe ends its loops after 65,535 iterations


def packed_shape(shape: Sequence[int]) -> tuple[int, int, int, int]:
    """Returns the packed shape of an (O, I, KH, KW) weight: (ceil(O / 4), I * KH, KW, 4)."""
    return (shape[0] + 3) // 4, shape[1] * shape[2], shape[3], 4


def check_prepack(weight: torch.Tensor) -> torch.Tensor:
    if weight.dim() != 4 or weight.shape[1] != 1:
        raise RuntimeError(f"prepack_depthwise_weight: weight must be (O, 1, KH, KW), but is {tuple(weight.shape)}")
    return weight.new_empty(packed_shape(weight.shape))


def reference_prepack(weight: torch.Tensor) -> torch.Tensor:
    blocks, height, width, _ = packed_shape(weight.shape)
    padded = weight.new_zeros(4 * blocks, height, width)
    padded[: len(weight)] = weight[:, 0]
    return padded.view(blocks, 4, height, width).permute(0, 2, 3, 1)


def plan_prepack(planner: Planner, result: Operand, weight: Operand) -> None:
    strides = used_strides(weight)
    planner.launch_each(
        "depthwise_pack",
        result.numel,
        SIZE=weight.itemsize,
        source=weight,
        target=result,
        kernel_h=divisor(weight.shape[2]),
        kernel_w=divisor(weight.shape[3]),
        channels=weight.shape[0],
        channel_stride=strides[0],
        row_stride=strides[2],
        column_stride=strides[3],
    )


def plan_pack_groups(planner: Planner, result: Operand, weight: Operand) -> None:
    """Plans the packing of a weight with several input channels per group, by viewing it as (O, 1, I * KH, KW)."""
    outputs, inputs, height, width = weight.shape
    if inputs > 1:
        weight = strided.dense(planner, weight).view((outputs, 1, inputs * height, width))
    plan_prepack(planner, result, weight)


def check(
    input: torch.Tensor,
    packed_weight: torch.Tensor,
    bias: torch.Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    multiplier: int,
    *fused: Any,
) -> torch.Tensor:
    windows.check_rank(_NAME, input=input, packed_weight=packed_weight)
    checks.same_dtype(_NAME, input=input, packed_weight=packed_weight, bias=bias)
    if multiplier < 1:
        raise RuntimeError(f"{_NAME}: multiplier must be at least 1, but got {multiplier}")
    channels = input.shape[1] * multiplier
    if packed_weight.shape[0] != (channels + 3) // 4 or packed_weight.shape[3] != 4:
        raise RuntimeError(
            f"{_NAME}: packed_weight must be ({(channels + 3) // 4}, KH, KW, 4) for {input.shape[1]} input channels "
            f"and multiplier {multiplier}, but is {tuple(packed_weight.shape)}. Use prepack_depthwise_weight."
        )
    window = windows.window(_NAME, packed_weight.shape[1:3], stride, padding, dilation)
    result = windows.result(_NAME, input, bias, channels, window, windows.is_channels_last(input))
    return epilogue.check(_NAME, result, *fused)


def reference(input: torch.Tensor, packed: torch.Tensor, bias: torch.Tensor | None, *options: Any) -> torch.Tensor:
    stride, padding, dilation, multiplier, *fused = options
    if (channels := input.shape[1]) == 0:
        return check(input, packed, bias, *options)
    weight = packed.permute(0, 3, 1, 2).flatten(0, 1)[: channels * multiplier, None]
    sums = F.conv2d(widened(input), widened(weight), widened(bias), stride, padding, dilation, channels)
    return epilogue.reference(sums, input.dtype, *fused)


class Patch(NamedTuple):
    """The work of one invocation. The fields are VECTOR, TILE_*, BLOCK_* and AHEAD in conv/depthwise.comp."""

    vector: int
    tile: Sides
    block: Sides
    ahead: int


def _patch(window: Window, image: Sequence[int], vector: int, planar: bool, grouped: bool, load: int) -> Patch:
    """Chooses how many outputs an invocation computes. `load` is the number of outputs per compute unit.

    Neighbouring outputs share inputs only if the window's stride and span are small. The weights and inputs must fit in
    registers: with much over 100 inputs, NVIDIA's compiler stops unrolling and the shader is ten times slower.
    """
    compact = [window.stride[i] <= 2 and window.span[i] <= 11 for i in range(2)]
    if not all(compact) or max(window.span) > 7:
        wide = compact[1] and not planar
        return Patch(vector, (2 if compact[0] else 1, 4 if wide else 1), (1, window.size[1] if compact[1] else 1), 1)
    small, unit_stride = max(window.span) <= 3, window.stride == (1, 1)
    if planar:  # neighbouring invocations take neighbouring columns
        return Patch(1, (7 if unit_stride else 2, 1), window.size, 3)
    if not unit_stride or load < 16384:
        return Patch(vector if small else min(vector, 2), (2, 2), window.size, 1)
    if grouped and small:  # a wide vector is what saves loads here
        return Patch(vector, (4, 4), window.size, 3)
    height, width = (min((7, 4) if small else (4,), key=functools.partial(round_up, size)) for size in image)
    return Patch(min(vector, 2), (height, width), window.size, 3 if small else 1)


def plan_packed(
    planner: Planner,
    result: Operand,
    input: Operand,
    packed: Operand,
    bias: Operand | None,
    window: Window,
    *fused: Any,
) -> None:
    """Plans the depthwise shader for a weight that is already packed. `conv2d` also calls this, for narrow groups."""
    checks.needs_shader(input.dtype)
    if math.prod(window.size) > MAX_TAPS:
        raise NoShader(f"its shader takes windows of at most {MAX_TAPS:,} elements")
    batch, outputs, *image = result.shape
    channels, inputs = input.shape[1], packed.shape[1] // window.size[0]
    multiplier = outputs * inputs // channels
    out_gap = result.row_gap(CHANNELS_LAST)
    planar = out_gap is None or (channels == outputs == 1 and not out_gap)
    source = strided.dense(planner, input) if planar else strided.in_rows(planner, input, CHANNELS_LAST)
    in_gap, out_gap = 0 if planar else source.row_gap(CHANNELS_LAST) or 0, out_gap or 0
    step = 1 if planar else channels + in_gap
    packed, bias = strided.dense(planner, packed), bias and strided.dense(planner, bias)
    # The shader computes addresses from the start of a row's left padding, so the padding must be indexable too.
    check_indexable("a row of the input, with its padding,", (input.shape[3] + window.padding[1]) * step)
    vector = source.vector(channels, in_gap, most=4) if multiplier == inputs == 1 else math.gcd(multiplier, 4)
    vector = 1 if planar else min(operand.vector(out_gap, most=vector) for operand in (result, packed, bias or packed))
    patch = _patch(window, image, vector, planar, inputs > 1, result.numel // planner.limits.compute_units)
    tiles_y, tiles_x = map(ceil_div, image, patch.tile)
    count = batch * tiles_y * tiles_x * outputs // patch.vector
    epilogue.launch(
        planner,
        "depthwise",
        ceil_div(count, _THREADS),
        result,
        epilogue.program(input.dtype, *fused),
        [1],
        patch.vector,
        THREADS=_THREADS,
        flops=2 * result.numel * inputs * math.prod(window.size),
        TYPE=input.code,
        CHANNELS=channels,
        MULTIPLIER=multiplier,
        INPUTS=inputs,
        PLANAR=planar,
        IN_GAP=in_gap,
        OUT_GAP=out_gap,
        BIAS=bias is not None,
        TILE_H=patch.tile[0],
        TILE_W=patch.tile[1],
        BLOCK_H=patch.block[0],
        BLOCK_W=patch.block[1],
        AHEAD=patch.ahead,
        source=source,
        weight=packed,
        bias=bias,
        count=count,
        tiles_x=divisor(tiles_x),
        tiles_y=divisor(tiles_y),
        height=input.shape[2],
        width=input.shape[3],
        out_height=image[0],
        out_width=image[1],
        **window.constants(input.shape[2:]),
    )


def plan(planner: Planner, result: Operand, input: Operand, packed: Operand, bias: Operand | None, *rest: Any) -> None:
    stride, padding, dilation, _, *fused = rest
    window = windows.window(_NAME, packed.shape[1:3], stride, padding, dilation)
    plan_packed(planner, result, input, packed, bias, window, *fused)


prepack_depthwise_weight = Operator(
    "prepack_depthwise_weight(Tensor weight) -> Tensor", check_prepack, reference_prepack, plan_prepack
)
depthwise_conv2d = Operator(
    "depthwise_conv2d(Tensor input, Tensor packed_weight, Tensor? bias=None, int[2] stride=1, int[2] padding=0, "
    'int[2] dilation=1, int multiplier=1, str activation="none") -> Tensor',
    *activation.in_place_of_epilogue(_NAME, check, reference, plan),
)
