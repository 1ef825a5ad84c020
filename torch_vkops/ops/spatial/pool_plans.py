"""Launches the two pooling shaders: one for small windows of floats, and one for everything else."""

import math
from typing import Any

from torch_vkops.ops.common import images
from torch_vkops.ops.common.window import Window
from torch_vkops.plan.operand import FLOATS, MAX_INDEX, Operand
from torch_vkops.plan.planner import NoShader, Planner, ceil_div, divisor, power_of_two

_MOST_UNROLLED = 25
_MOST_IN_A_LOOP = 1 << 14


def _busy(planner: Planner) -> int:
    """The invocations that fill the device."""
    return planner.limits.compute_units * 1024


def _small(planner: Planner, result: Operand, input: Operand, window: Window, **named: Any) -> None:
    source, inner = images.dense(planner, result, input)
    vector, (height, width) = source.vector(inner), result.shape[-2:]
    items = result.numel // vector
    most = 1 if window.dilation[0] > 1 or window.stride[0] > window.kernel[0] else 2 if vector >= 4 else 4
    options = [rows for rows in (4, 2, 1) if rows <= min(most, height)]
    rows = planner.choose(sorted(options, key=lambda rows: rows > 1 and items < 2 * rows * _busy(planner)))
    strips = ceil_div(height, rows)
    planner.launch_each(
        "pool_small",
        items // height * strips,
        accessed=result.numel * math.prod(window.kernel) * input.itemsize,
        VECTOR=vector,
        ROWS=rows,
        source=source,
        vectors=divisor(inner // vector),
        strips=divisor(strips),
        out_width=divisor(width),
        out_height=height,
        **named,
    )


def _general(
    planner: Planner, result: Operand, indices: Operand | None, input: Operand, sides: list[int], **named: Any
) -> None:
    """No window has more taps inside the image than `sides`."""
    source, inner = images.dense(planner, result, input)
    vector, taps, threads = source.vector(inner, most=4), math.prod(sides), planner.threads
    if taps > threads * _MOST_IN_A_LOOP:
        raise NoShader(f"its shader pools at most {threads * _MOST_IN_A_LOOP:,} elements into one")
    items = result.numel // vector
    coalesced = min(32, sides[1]) if inner == 1 else 1
    team = max(min(max(_busy(planner) // items, coalesced), taps // 8), ceil_div(taps, _MOST_IN_A_LOOP))
    team = min(power_of_two(team), threads)
    planner.launch(
        "pool",
        ceil_div(items, threads // team),
        accessed=result.numel * taps * input.itemsize,
        THREADS=threads,
        VECTOR=vector,
        TEAM=team,
        PLANAR=inner == 1,
        INDICES=indices is not None,
        source=source,
        indices=indices or result,
        count=items,
        vectors=divisor(inner // vector),
        out_width=divisor(result.shape[-1]),
        out_height=divisor(result.shape[-2]),
        **{"numerators": (1, 1), "denominators": (1, 1)} | named,
    )


def _common(result: Operand, input: Operand, maximum: bool, fixed_divisor: int | None = None) -> dict[str, Any]:
    return {
        "TYPE": input.code,
        "MAXIMUM": maximum,
        "target": result,
        "height": input.shape[-2],
        "width": input.shape[-1],
        "fixed_divisor": float(fixed_divisor or 0),
    }


def fixed(
    planner: Planner,
    result: Operand,
    indices: Operand | None,
    input: Operand,
    window: Window,
    maximum: bool,
    count_padding: bool = False,
    fixed_divisor: int | None = None,
) -> None:
    image = input.shape[-2:]
    if any(padded + 4 * span > MAX_INDEX for padded, span in zip(window.padded(image), window.span, strict=True)):
        raise NoShader("its window reaches further than its shaders can index")
    named = _common(result, input, maximum, fixed_divisor) | window.constants(image) | {"COUNT_PADDING": count_padding}
    if indices is None and input.dtype in FLOATS and math.prod(window.kernel) <= _MOST_UNROLLED:
        _small(planner, result, input, window, **named)
    else:
        _general(planner, result, indices, input, list(map(min, window.kernel, image)), **named)


def adaptive(planner: Planner, result: Operand, indices: Operand | None, input: Operand) -> None:
    """A maximum if there are `indices`, and otherwise a mean."""
    image, sides, maximum = input.shape[-2:], result.shape[-2:], indices is not None
    common = list(map(math.gcd, image, sides))
    (up_y, up_x), (down_y, down_x) = ((a[0] // common[0], a[1] // common[1]) for a in (image, sides))
    if down_y == down_x == 1:
        fixed(planner, result, indices, input, Window((up_y, up_x), (up_y, up_x), (0, 0), (1, 1)), maximum)
        return
    if max(map(math.lcm, image, sides)) >= 1 << 32:
        raise NoShader(f"its shader cannot divide {image} into {sides} in 32 bits")
    widest = [ceil_div(up + down - 1, down) for up, down in ((up_y, down_y), (up_x, down_x))]
    ratio = {"ADAPTIVE": True, "numerators": (up_x, up_y), "denominators": (down_x, down_y)}
    _general(planner, result, indices, input, widest, **ratio, **_common(result, input, maximum))
