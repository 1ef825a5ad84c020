"""A depthwise convolution and the 1x1 convolution after it as one launch, which never stores the image between them.

The operator is private: the compiler calls it. Its result is always channels-last. Each layer has an epilogue, and that
of the depthwise layer reads no tensors and keeps the input's dtype.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

from torch_vkops.dispatch.library import Operator
from torch_vkops.ops.common import window as windows
from torch_vkops.ops.common.walk import used_strides
from torch_vkops.ops.common.window import CHANNELS_LAST
from torch_vkops.ops.conv import conv2d, depthwise, separable_tiles
from torch_vkops.ops.copy import strided
from torch_vkops.ops.pointwise import epilogue
from torch_vkops.plan.operand import Operand, dense_strides
from torch_vkops.plan.planner import Planner, ceil_div, divisor

_NAME = "_separable_conv2d"
_UNIT = (1, 1), (0, 0), (1, 1), 1  # the stride, padding, dilation and groups of the 1x1
_SHADER = "separable_coopmat_f16"


def _apart(input: Any, arguments: Sequence[Any]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """Returns the arguments of `conv2d.fused` for each layer, without its input."""
    return (*arguments[:4], (1, 1), input.shape[1], (), *arguments[4:6]), (*arguments[6:8], *_UNIT, *arguments[8:])


def check(input: torch.Tensor, *arguments: Any) -> torch.Tensor:
    windows.check_rank(_NAME, input=input)
    first, second = _apart(input, arguments)
    between = conv2d.check(input, *first)
    result = conv2d.check(between, *second)
    if between.shape[1] != input.shape[1] or second[0].shape[2:] != (1, 1):
        shapes = f"{tuple(first[0].shape)} and {tuple(second[0].shape)}"
        raise RuntimeError(f"{_NAME}: the weights must be (C, 1, KH, KW) and (O, C, 1, 1), but are {shapes}")
    if between.dtype != input.dtype:
        raise RuntimeError(f"{_NAME}: the first epilogue must keep the input's dtype, {input.dtype}")
    return result.new_empty_strided(result.shape, dense_strides(result.shape, CHANNELS_LAST))


def reference(input: torch.Tensor, *arguments: Any) -> torch.Tensor:
    first, second = _apart(input, arguments)
    return conv2d.reference(conv2d.reference(input, *first).to(input.dtype), *second)


def _plan_pack(planner: Planner, result: Operand, weight: Operand) -> None:
    """Plans the packing of an (O, C, 1, 1) weight as fragments: (along k, along n, FRAGMENT_N, FRAGMENT_K)."""
    (steps, across, n, k), strides = result.shape, used_strides(weight)
    planner.launch(
        "separable_pack_coopmat_f16",
        steps * across,
        THREADS=planner.limits.subgroup_size,
        SUBGROUP=planner.limits.subgroup_size,
        FRAGMENT_N=n,
        FRAGMENT_K=k,
        source=weight,
        target=result,
        across=divisor(across),
        count=steps * across,
        outputs=weight.shape[0],
        channels=weight.shape[1],
        output_stride=strides[0],
        channel_stride=strides[1],
    )


def _plan_apart(planner: Planner, result: Operand, input: Operand, *arguments: Any) -> None:
    first, second = _apart(input, arguments)
    between = planner.scratch((*input.shape[:2], *result.shape[2:]), input.dtype, CHANNELS_LAST)
    conv2d.plan(planner, between, input, *first)
    conv2d.plan(planner, result, between, *second)


def _has_aligned_pixels(image: Operand) -> bool:
    gap = image.row_gap(CHANNELS_LAST)
    return gap is not None and image.vector(gap, most=4) == 4


def plan(planner: Planner, result: Operand, input: Operand, *arguments: Any) -> None:
    """Plans one launch, or else the two layers apart: the sizes and layouts may not be those that the compiler saw."""
    taps, first_bias, stride, padding, code, scalars, weight, bias, *fused = arguments
    limits, (batch, outputs, *image), channels = planner.limits, result.shape, input.shape[1]
    window = windows.window(_NAME, taps.shape[2:], stride, padding, (1, 1))
    layers, pixels = separable_tiles.Layers(window.size, window.stride, channels, outputs), (batch, *image)
    input = strided.in_rows(planner, input, CHANNELS_LAST)
    fragment = limits.float16_fragment if input.dtype == torch.float16 else None
    prologue = epilogue.as_prologue(epilogue.program(input.dtype, (), code, scalars), input, [1])
    aligned = _has_aligned_pixels(input) and _has_aligned_pixels(result)
    aligned = aligned and (not first_bias or (first_bias.is_dense() and first_bias.vector(most=4) == 4))
    if not (fragment and aligned and prologue.fits(_SHADER, limits) and separable_tiles.wins(layers, pixels, limits)):
        _plan_apart(planner, result, input, *arguments)
        return
    tile: Any = planner.choose(separable_tiles.ranked, layers, pixels, limits, default=separable_tiles.best)
    m, n, k = fragment
    epilogue.launch(
        planner,
        _SHADER,
        tile.workgroups(layers, pixels),
        result,
        epilogue.program(input.dtype, *fused, bias=bias and bias.view((outputs, 1, 1), (*bias.strides, 0, 0))),
        [1],
        4,
        prologue=prologue,
        flops=2 * math.prod(pixels) * channels * (math.prod(window.size) + outputs),
        THREADS=tile.threads(layers, limits),
        CHANNELS=channels,
        OUTPUTS=outputs,
        BIAS=first_bias is not None,
        IN_GAP=input.row_gap(CHANNELS_LAST),
        OUT_GAP=result.row_gap(CHANNELS_LAST),
        SUBGROUP=limits.subgroup_size,
        FRAGMENT_M=m,
        FRAGMENT_N=n,
        FRAGMENT_K=k,
        source=input,
        taps=planner.packed(taps, depthwise.packed_shape(taps.shape), depthwise.plan_prepack),
        bias=first_bias,
        weight=planner.packed(weight, (ceil_div(channels, k), ceil_div(outputs, n), n, k), _plan_pack),
        count=tile.all_patches(pixels),
        tiles_x=divisor(ceil_div(image[1], tile.tile_w)),
        tiles_y=divisor(ceil_div(image[0], tile.tile_h)),
        height=input.shape[2],
        width=input.shape[3],
        out_height=image[0],
        out_width=image[1],
        **{name.upper(): value for name, value in tile._asdict().items()},
        **window.constants(input.shape[2:]),
    )


separable = Operator(
    f"{_NAME}(Tensor input, Tensor depthwise_weight, Tensor? depthwise_bias, int[2] stride, int[2] padding, "
    "int[] depthwise_code, Scalar[] depthwise_scalars, Tensor weight, Tensor? bias, "
    f"{epilogue.PARAMETERS}) -> Tensor",
    check,
    reference,
    plan,
)
