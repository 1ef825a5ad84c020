"""2-D and 3-D transposed convolution, computed as ordinary convolutions and a pass that interleaves their results.

Along one axis, tap k of the window sends input pixel i to result pixel i * stride + k * dilation. The taps that can
reach the same result pixel form a *phase*. A phase is an ordinary convolution, and fills every stride-th pixel.

Phases with the same number of taps run as the channels of one convolution. Along each axis the *long* phases have one
tap more than the *short* ones, so there are at most four convolutions, or eight in 3-D. No zeros are inserted into the
input, and each result is a single fp32 sum. In 2-D, the interleaving pass also applies an epilogue.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from torch_vkops.dispatch import checks
from torch_vkops.dispatch.library import Operator
from torch_vkops.dispatch.widening import widened
from torch_vkops.ops.common import window as windows
from torch_vkops.ops.common.window import CHANNELS_LAST
from torch_vkops.ops.conv import conv2d, conv3d
from torch_vkops.ops.copy import strided
from torch_vkops.ops.gemm import gemm
from torch_vkops.ops.pointwise import epilogue
from torch_vkops.plan.operand import Operand, channels_last_order, dense_strides
from torch_vkops.plan.planner import NoShader, Planner, ceil_div, check_indexable, check_representable, divisor

_MAX_PERIOD = 1 << 16  # conv/interleave.comp multiplies two numbers below the period in 32 bits
Ints = Sequence[int]


def check(
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    stride: Ints,
    padding: Ints,
    output_padding: Ints,
    groups: int,
    dilation: Ints,
    *fused: Any,
    sides: int = 2,
) -> torch.Tensor:
    name = f"conv_transpose{sides}d"
    windows.check_rank(name, sides + 2, input=input, weight=weight)
    checks.same_dtype(name, input=input, weight=weight, bias=bias)
    checks.arithmetic(name, "input", input.dtype)
    window = windows.window(name, weight.shape[2:], stride, padding, dilation)
    extra = checks.per_axis(name, "output_padding", output_padding, 0, sides)
    if groups < 1 or weight.numel() == 0 or weight.shape[0] % groups != 0 or input.shape[1] != weight.shape[0]:
        raise RuntimeError(
            f"{name}: weight {tuple(weight.shape)} must not be empty, and its first size must equal the channels "
            f"of input {tuple(input.shape)} and be a multiple of groups, {groups}"
        )
    channels = weight.shape[1] * groups
    if bias is not None and (bias.dim() != 1 or bias.shape[0] != channels):
        raise RuntimeError(f"{name}: bias must have shape ({channels},), but has {tuple(bias.shape)}")
    if any(extra[i] >= max(window.stride[i], window.dilation[i]) for i in range(sides)):
        raise RuntimeError(f"{name}: output_padding must be below the stride or the dilation, but is {extra}")
    if input.numel() == 0 and input.shape[0] != 0:
        raise RuntimeError(f"{name}: only input's batch may be empty, but it is {tuple(input.shape)}")
    image = [
        (input.shape[2 + i] - 1) * window.stride[i] + window.span[i] - 2 * window.padding[i] + extra[i]
        for i in range(sides)
    ]
    if any(side < 1 for side in image):
        raise RuntimeError(f"{name}: padding {window.padding} leaves a result of size {tuple(image)}")
    check_representable(f"{name}: with this stride and dilation, a result of size", image)
    channels_last = input.numel() != 0 and (windows.is_channels_last(input) or windows.is_channels_last(weight))
    result = windows.empty(input, (input.shape[0], channels, *image), channels_last)
    return epilogue.check(name, result, *fused) if fused else result


def reference(input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, *options: Any) -> torch.Tensor:
    convolve = F.conv_transpose2d if weight.dim() == 4 else F.conv_transpose3d
    sums, fused = convolve(widened(input), widened(weight), widened(bias), *options[:5]), options[5:]
    return epilogue.reference(sums, input.dtype, *fused) if fused else sums


class _Phases(NamedTuple):
    """The phases of one axis that have the same number of taps. Phase r starts with tap r, at pixel r * dilation."""

    first: int  # the first of these phases
    number: int  # of phases
    taps: int
    period: int  # the distance in the weight between the taps of a phase
    dilation: int  # of the equivalent convolution
    padding: int  # of the equivalent convolution
    size: int  # of the equivalent convolution's result


class _Axis(NamedTuple):
    """The phases of one axis, and the constants that conv/interleave.comp needs to merge them."""

    kinds: list[_Phases]  # the long phases, and the short ones if they have any taps
    start: int  # the position of the result's first pixel, relative to the first pixel of phase 0
    constants: dict[str, int]


def _axis(size: int, length: int, stride: int, padding: int, dilation: int, extra: int) -> _Axis:
    """Splits one axis into phases. `size` is the input's, `length` the window's, and `extra` the output padding."""
    check_indexable("the padded height or width of the result", (size - 1) * stride + length * dilation + extra)
    if size == 1:  # the stride is never applied, and may be too large for the shader
        stride = min(stride, length * dilation + extra)
    common = math.gcd(stride, dilation)
    period, apart = stride // common, dilation // common
    if period > _MAX_PERIOD:
        raise NoShader(f"its shader does not take a stride of {stride}")
    most, phases = ceil_div(length, period), min(length, period)
    long = length - (most - 1) * period
    # Pixels at both ends that `padding` removes from every phase need not be computed.
    cropped = min((length // phases - 1) * apart, max(padding - extra - (phases - 1) * dilation, 0) // stride)
    kinds = [
        _Phases(first, number, taps, period, apart, reach - cropped, size + reach - 2 * cropped)
        for first, number, taps in ((0, long, most), (long, phases - long, most - 1))
        for reach in [(taps - 1) * apart]
        if number
    ]
    constants = {"STRIDE": stride, "DILATION": dilation, "COMMON": common, "INVERSE": pow(apart, -1, period)}
    return _Axis(kinds, padding - cropped * stride, constants | {"LONG": long, "PHASES": phases})


def _plan_phases(
    planner: Planner,
    target: Operand,
    input: Operand,
    weight: Operand,
    bias: Operand | None,
    groups: int,
    *kinds: _Phases,
    fused: Sequence[Any] = (),
) -> None:
    """Plans the ordinary convolution for one kind of phase along each axis.

    Its weight is a packed copy of those phases' taps, in reverse order.
    """
    each, own, (by_input, by_output, *by_tap) = weight.shape[0] // groups, weight.shape[1], weight.strides
    outputs, taps = (groups, *(kind.number for kind in kinds), own), [kind.taps for kind in kinds]
    steps = list(zip(kinds, by_tap, strict=True))
    mirrored = weight.view(
        (*outputs, *taps, each),
        (each * by_input, *by_tap, by_output, *(-kind.period * by for kind, by in steps), by_input),
        sum((kind.first + (kind.taps - 1) * kind.period) * by for kind, by in steps),
    )
    rows = planner.packed(mirrored, mirrored.shape, strided.copy).view((target.shape[1], *taps, each))
    if bias:
        repeated = bias.view(outputs, (own * bias.strides[0], *[0] * len(kinds), bias.strides[0]))
        bias = planner.packed(repeated, outputs, strided.copy).view(target.shape[1:2])
    window = (1,), [kind.padding for kind in kinds], [kind.dilation for kind in kinds]
    convolve = conv2d.plan if len(kinds) == 2 else conv3d.plan
    convolve(planner, target, input, rows.permute(0, -1, *range(1, 1 + len(kinds))), bias, *window, groups, *fused)


def _plan_volume(
    planner: Planner, result: Operand, input: Operand, weight: Operand, bias: Operand | None, groups: int, *axes: _Axis
) -> None:
    """Plans a 3-D transposed convolution. Strided copies interleave its phases, in a volume that is then cropped."""
    order, (batch, channels, *image) = None if result.is_dense() else channels_last_order(5), result.shape
    strides, dilations = ([axis.constants[name] for axis in axes] for name in ("STRIDE", "DILATION"))
    sides = [
        max(axis.start + side, *((k.first + k.number - 1) * dilation + (k.size - 1) * stride + 1 for k in axis.kinds))
        for axis, side, stride, dilation in zip(axes, image, strides, dilations, strict=True)
    ]
    whole = result if sides == image else planner.scratch((batch, channels, *sides), input.dtype, order)
    by_batch, by_channel, *by_pixel = whole.strides
    if any(sum(k.number * k.size for k in axis.kinds) < side for axis, side in zip(axes, sides, strict=True)):
        if bias:  # for the pixels that no phase reaches
            strided.copy(planner, whole, bias.view(whole.shape, (0, bias.strides[0], 0, 0, 0)))
        else:
            strided.fill(planner, whole, bytes(whole.itemsize))
    if any(len(axis.kinds) > 1 for axis in axes) and gemm.fragment(planner.limits, input.dtype):
        input = strided.dense(planner, input, channels_last_order(5))  # copy once, not once for each convolution
    by_phase, by_step = ([a * b for a, b in zip(by_pixel, steps, strict=True)] for steps in (dilations, strides))
    for kinds in itertools.product(*(axis.kinds for axis in axes)):
        outputs, sizes = (groups, *(kind.number for kind in kinds), weight.shape[1]), [kind.size for kind in kinds]
        part = planner.scratch((batch, math.prod(outputs), *sizes), input.dtype, order)
        _plan_phases(planner, part, input, weight, bias, groups, *kinds)
        shape, by_output = (batch, *outputs, *sizes), [step * part.strides[1] for step in dense_strides(outputs)]
        first = sum(kind.first * step for kind, step in zip(kinds, by_phase, strict=True))
        target = whole.view(shape, (by_batch, outputs[-1] * by_channel, *by_phase, by_channel, *by_step), first)
        strided.copy(planner, target, part.view(shape, (part.strides[0], *by_output, *part.strides[2:])))
    if whole is not result:
        start = sum(axis.start * step for axis, step in zip(axes, by_pixel, strict=True))
        strided.copy(planner, result, whole.view(result.shape, whole.strides, start))


def plan(
    planner: Planner,
    result: Operand,
    input: Operand,
    weight: Operand,
    bias: Operand | None,
    stride: Ints,
    padding: Ints,
    output_padding: Ints,
    groups: int,
    dilation: Ints,
    *fused: Any,
) -> None:
    checks.needs_shader(input.dtype)
    sides = len(input.shape) - 2
    window = windows.window("conv_transpose", weight.shape[2:], stride, padding, dilation)
    extra = checks.per_axis("conv_transpose", "output_padding", output_padding, 0, sides)
    axes = list(map(_axis, input.shape[2:], *window, extra))
    if max(window.stride) == 1 and not any(axis.start for axis in axes) and not any(extra):
        _plan_phases(planner, result, input, weight, bias, groups, *(axis.kinds[0] for axis in axes), fused=fused)
        return
    if sides == 3:
        _plan_volume(planner, result, input, weight, bias, groups, *axes)
        return
    down, across = axes
    planar, (batch, channels, height, width) = result.is_dense(), result.shape
    if (gap := 0 if planar else result.row_gap(CHANNELS_LAST)) is None:
        options = stride, padding, output_padding, groups, dilation
        order = CHANNELS_LAST if result.strides[1] == 1 else None
        strided.staged(planner, result, order, plan, input, weight, bias, *options, *fused)
        return
    if len(down.kinds) * len(across.kinds) > 1 and gemm.fragment(planner.limits, input.dtype):
        input = strided.dense(planner, input, CHANNELS_LAST)  # copy once, not once for each convolution
    sources: dict[str, Any] = {}
    for (i, first), (j, second) in itertools.product(enumerate(("long", "short")), repeat=2):
        part = None
        if i < len(down.kinds) and j < len(across.kinds):
            y, x = down.kinds[i], across.kinds[j]
            shape = batch, channels * y.number * x.number, y.size, x.size
            part = planner.scratch(shape, input.dtype, None if planar else CHANNELS_LAST)
            _plan_phases(planner, part, input, weight, bias, groups, y, x)
        sources[f"{first}_{second}"] = part
    bias, own = bias and strided.dense(planner, bias), weight.shape[1]
    read = [sources["long_long"], *([bias] if bias and not planar else [])]
    vector = min(operand.vector(width if planar else own, gap) for operand in (result, *read))
    epilogue.launch(
        planner,
        "interleave",
        ceil_div(result.numel // vector, planner.threads),
        result,
        epilogue.program(input.dtype, *fused),
        range(4) if planar else [1],
        min(vector, 4),
        THREADS=planner.threads,
        TYPE=input.code,
        VECTOR=vector,
        PLANAR=planar,
        BIAS=bias is not None,
        bias=bias,
        count=result.numel // vector,
        gap=gap,
        outputs=divisor(own if planar else own // vector),
        group_count=divisor(groups),
        out_width=divisor(width // vector if planar else width),
        out_height=divisor(height),
        heights=(down.kinds[0].size, down.kinds[-1].size),
        widths=(across.kinds[0].size, across.kinds[-1].size),
        top=down.start,
        left=across.start,
        **sources,
        **{f"{name}_{a}": value for a, axis in (("H", down), ("W", across)) for name, value in axis.constants.items()},
    )


conv_transpose2d = Operator(
    "_conv_transpose2d(Tensor input, Tensor weight, Tensor? bias=None, int[2] stride=1, int[2] padding=0, "
    f"int[2] output_padding=0, int groups=1, int[2] dilation=1, {epilogue.PARAMETERS}) -> Tensor",
    check,
    reference,
    plan,
)
conv_transpose3d = Operator(
    "_conv_transpose3d(Tensor input, Tensor weight, Tensor? bias=None, int[3] stride=1, int[3] padding=0, "
    "int[3] output_padding=0, int groups=1, int[3] dilation=1) -> Tensor",
    functools.partial(check, sides=3),
    reference,
    plan,
)
