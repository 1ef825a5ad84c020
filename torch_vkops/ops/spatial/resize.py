"""The operator that resizes the 1 to 3 spatial dimensions of a (batch, channels, *spatial), without antialiasing."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from torch_vkops.dispatch import checks
from torch_vkops.dispatch.library import Operator
from torch_vkops.dispatch.widening import widened
from torch_vkops.ops.common import images
from torch_vkops.plan.operand import Operand, channels_last_order
from torch_vkops.plan.planner import NoShader, Planner, divisor
from torch_vkops.plan.symbols import computed

aten = torch.ops.aten

_EXACT_POSITIONS = 1 << 23  # fp32 holds pixel centres exactly up to here; the CPU's shortcuts use integers


class Mode(NamedTuple):
    """An interpolation mode."""

    taps: int  # input pixels read along each axis
    operators: dict[int, Any]  # PyTorch's operator for each number of spatial dimensions
    antialiased: Any = None  # and its 2-D operator with antialiasing, if there is one


MODES = {
    "nearest": Mode(1, {1: aten.upsample_nearest1d, 2: aten.upsample_nearest2d, 3: aten.upsample_nearest3d}),
    "nearest-exact": Mode(
        1, {1: aten._upsample_nearest_exact1d, 2: aten._upsample_nearest_exact2d, 3: aten._upsample_nearest_exact3d}
    ),
    "linear": Mode(
        2,
        {1: aten.upsample_linear1d, 2: aten.upsample_bilinear2d, 3: aten.upsample_trilinear3d},
        aten._upsample_bilinear2d_aa,
    ),
    "cubic": Mode(4, {2: aten.upsample_bicubic2d}, aten._upsample_bicubic2d_aa),
}


def check_sizes(input: torch.Tensor, size: Sequence[int], mode: str, scales: Sequence[float] | None) -> None:
    if mode not in MODES or len(size) not in MODES[mode].operators or (scales and len(scales) != len(size)):
        raise RuntimeError(f"interpolate: mode {mode!r} cannot resize to {tuple(size)} with scales {scales}")
    if input.dim() != len(size) + 2 or any(side < 1 for side in (*input.shape[1:], *size)):
        raise RuntimeError(
            f"interpolate: input {tuple(input.shape)} must have {len(size) + 2} dimensions for size "
            f"{tuple(size)}, and only the batch may be empty"
        )


def check(
    input: torch.Tensor, size: Sequence[int], mode: str, align_corners: bool, scales: Sequence[float] | None
) -> torch.Tensor:
    check_sizes(input, size, mode, scales)
    images.check_dtype("interpolate", input.dtype, (torch.uint8,))
    return images.result(input, size)


def reference(
    input: torch.Tensor, size: Sequence[int], mode: str, align_corners: bool, scales: Sequence[float] | None
) -> torch.Tensor:
    taps, operators, _ = MODES[mode]
    input = widened(input)
    return operators[len(size)].default(input, size, *[align_corners] * (taps > 1), *scales or ())


@computed
def step(old: int, new: int, scale: float, align_corners: bool) -> float:
    """Returns the distance in the input between adjacent pixels of the result, rounded as on the CPU."""
    if align_corners:
        return float(np.float32(old - 1) / np.float32(new - 1)) if new > 1 else 0.0
    return 1 / scale if scale > 0 else float(np.float32(old) / np.float32(new))


@computed
def _first_past_zero(step: float, new: int) -> int:
    """Returns the first result pixel that "nearest-exact" does not take from input pixel 0.

    The CPU's general kernel subtracts half a pixel in a fused multiply-add and adds it back, so it rounds up to 1
    slightly early. The shader cannot reproduce that, because Vulkan does not guarantee a fused multiply-add.
    """
    step = ctypes.c_float(step).value
    return new if step * new < 1 else math.ceil((1 - 3 * 2**-26) / step - 0.5)


def plan(
    planner: Planner,
    result: Operand,
    input: Operand,
    size: Sequence[int],
    mode: str,
    align_corners: bool,
    scales: Sequence[float] | None,
) -> None:
    taps = MODES[mode].taps
    checks.needs_shader(input.dtype, integers=taps == 1)
    # The CPU has a general and a specialised implementation, which do not always choose the same pixel.
    wide = input.is_dense(channels_last_order(len(input.shape))) and input.shape[1] > 3
    general = len(size) == 1 or not (wide or (len(size) == 2 and sum(size) <= 128))
    steps, sides = [], []
    for old, new, scale in zip(input.shape[2:], size, scales or [0.0] * len(size), strict=True):
        shortcut = new == old if mode == "linear" else mode == "nearest" and not general and new in (old, 2 * old)
        if shortcut and new > _EXACT_POSITIONS:
            raise NoShader(f"a size of {new:,} is too large for exact pixel positions in fp32")
        steps.append(step(old, new, 0 if shortcut else scale, align_corners and taps > 1))
        sides.append(1 if shortcut else taps)  # a neighbour with weight 0 would still propagate NaN
    source, inner = images.dense(planner, result, input)
    height, out_height, down = (input.shape[-2], size[-2], steps[-2]) if len(size) > 1 else (1, 1, 0.0)
    vector = source.vector(inner) if inner > 1 else result.vector(size[-1], most=max(2, 16 // taps**2))
    volume: dict[str, Any] = {}
    if len(size) == 3:
        volume = {"TAPS_D": sides[0], "depth": input.shape[2], "out_depth": divisor(size[0]), "scale_d": steps[0]}
        volume["second_d"] = _first_past_zero(steps[0], size[0]) if general else size[0]
    planner.launch_each(
        "resize3d" if volume else "resize",
        result.numel // vector,
        accessed=result.numel * (1 + math.prod(sides)) * input.itemsize,
        TYPE=input.code,
        VECTOR=vector,
        PLANAR=inner == 1,
        TAPS_H=sides[-2] if len(size) > 1 else 1,
        TAPS_W=sides[-1],
        CENTRED=not align_corners if taps > 1 else mode == "nearest-exact",
        source=source,
        target=result,
        vectors=divisor(max(inner // vector, 1)),
        out_width=divisor(size[-1] // (vector if inner == 1 else 1)),
        out_height=divisor(out_height),
        height=height,
        width=input.shape[-1],
        scale_h=down,
        scale_w=steps[-1],
        second_h=_first_past_zero(down, out_height) if general else out_height,
        second_w=_first_past_zero(steps[-1], size[-1]) if general else size[-1],
        **volume,
    )


# A scale of 0 means the ratio of the sizes.
resize = Operator(
    "_resize(Tensor input, SymInt[] size, str mode, bool align_corners=False, float[]? scales=None) -> Tensor",
    check,
    reference,
    plan,
)
