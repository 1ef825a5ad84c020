"""Plans pooling: spatial/pool3d.comp in 3-D, and in 2-D pool_small.comp for small windows of floats or pool.comp."""

import math
import operator
from collections.abc import Sequence
from typing import Any, cast

from torch_vkops.ops.common import images
from torch_vkops.ops.common.window import CHANNELS_LAST, Window
from torch_vkops.ops.copy import strided
from torch_vkops.ops.pointwise import epilogue
from torch_vkops.ops.pointwise.program import Program
from torch_vkops.plan.operand import FLOATS, MAX_INDEX, Operand, channels_last_order
from torch_vkops.plan.planner import NoShader, Planner, ceil_div, divisor, power_of_two

_MAX_UNROLLED = 25  # window elements that pool_small.comp unrolls
_MAX_UNROLLED_3D = 27
_MAX_LOOP = 1 << 14  # window elements that one invocation of pool.comp loops over


def _busy(planner: Planner) -> int:
    """Returns the number of invocations that keeps the device busy."""
    return planner.limits.compute_units * 1024


def _row_counts(most: int, load: int) -> list[int]:
    """Ranks the rows per invocation. `load` is how many times over the device is busy at one row each."""
    return sorted((rows for rows in (4, 2, 1) if rows <= most), key=lambda rows: rows > 1 and load < 2 * rows)


def is_small(sizes: Sequence[int]) -> bool:
    """Returns whether a window suits pool_small.comp, the one shader that has an epilogue and takes slices."""
    return len(sizes) == 2 and math.prod(sizes) <= _MAX_UNROLLED


def _pitch(image: Operand) -> int | None:
    """Returns the stride between the pixels of a channels_last image or a slice of its channels, and otherwise None."""
    gap = image.row_gap(CHANNELS_LAST) if len(image.shape) == 4 else None
    return None if gap is None else image.shape[1] + gap


def _plan_small(
    planner: Planner, result: Operand, input: Operand, window: Window, program: Program, **named: Any
) -> None:
    """Plans pool_small.comp. The autotuner chooses how many rows of the result an invocation computes."""
    planar = _pitch(result) is None or (result.is_dense() and input.is_dense())
    if planar or _pitch(input) is None:
        input = strided.dense(planner, input, None if planar else CHANNELS_LAST)
    inner, pitch, out_pitch = cast(
        tuple[int, int, int], (1, 1, 1) if planar else (input.shape[1], _pitch(input), _pitch(result))
    )
    vector, (height, width) = min(input.vector(inner, pitch), result.vector(inner, out_pitch)), result.shape[-2:]
    items = result.numel // vector
    most = 1 if window.dilation[0] > 1 or window.stride[0] > window.size[0] else 2 if vector >= 4 else 4
    rows = planner.choose(_row_counts, min(most, height), items // _busy(planner))
    strips = ceil_div(height, rows)
    count = items // height * strips
    epilogue.launch(
        planner,
        "pool_small",
        ceil_div(count, planner.threads),
        result,
        program,
        range(len(result.shape)) if planar else [1],
        min(vector, 4),
        accessed=result.numel * math.prod(window.size) * input.itemsize,
        THREADS=planner.threads,
        VECTOR=vector,
        ROWS=rows,
        PLANAR=planar,
        source=input,
        count=count,
        pitch=pitch,
        out_pitch=out_pitch,
        vectors=divisor(inner // vector),
        strips=divisor(strips),
        out_width=divisor(width),
        out_height=height,
        **named,
    )


def _plan_general(
    planner: Planner, result: Operand, indices: Operand | None, input: Operand, sides: list[int], **named: Any
) -> None:
    """Plans pool.comp or pool3d.comp. `sides` bounds the size of the part of any window that is inside the image."""
    source, inner = images.dense(planner, result, input)
    vector, taps, threads = source.vector(inner, most=4), math.prod(sides), planner.threads
    if taps > threads * _MAX_LOOP:
        raise NoShader(f"its shader pools at most {threads * _MAX_LOOP:,} elements into one")
    items = result.numel // vector
    coalesced = min(32, sides[-1]) if inner == 1 else 1
    team = max(min(max(_busy(planner) // items, coalesced), taps // 8), ceil_div(taps, _MAX_LOOP))
    team = min(power_of_two(team), threads)
    if len(sides) == 3:
        named["out_depth"] = divisor(result.shape[2])
    team = 1 if named.get("SMALL") else team
    planner.launch(
        "pool" if len(sides) == 2 else "pool3d",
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
        **{"numerators": (1,) * len(sides), "denominators": (1,) * len(sides)} | named,
    )


def _common(result: Operand, input: Operand, maximum: bool, fixed_divisor: int | None = None) -> dict[str, Any]:
    """Returns the arguments that all the shaders for the input's rank take."""
    own = {"depth": input.shape[2]} if len(input.shape) == 5 else {"fixed_divisor": float(fixed_divisor or 0)}
    return {
        "TYPE": input.code,
        "MAXIMUM": maximum,
        "target": result,
        "height": input.shape[-2],
        "width": input.shape[-1],
    } | own


def plan_fixed(
    planner: Planner,
    result: Operand,
    indices: Operand | None,
    input: Operand,
    window: Window,
    maximum: bool,
    count_padding: bool = False,
    fixed_divisor: int | None = None,
    fused: Sequence[Any] = (),
) -> None:
    """Plans max or average pooling with a window of fixed size. In 3-D, an average must have no padding."""
    image = input.shape[-len(window.size) :]
    if any(padded + 4 * span > MAX_INDEX for padded, span in zip(window.padded(image), window.span, strict=True)):
        raise NoShader("its window and padding are too large for its shaders to index")
    named = _common(result, input, maximum, fixed_divisor) | window.constants(image)
    if len(image) == 3:
        named["SMALL"] = math.prod(window.size) <= _MAX_UNROLLED_3D
    else:
        named["COUNT_PADDING"] = count_padding
    program, has_epilogue = epilogue.program(input.dtype, *fused), bool(fused and fused[1])
    small = is_small(window.size) and indices is None and input.dtype in FLOATS
    last = channels_last_order(len(input.shape)) if len(input.shape) > 3 else None
    if small and (result.is_dense() or _pitch(result) is not None):
        _plan_small(planner, result, input, window, program, **named)
    elif not has_epilogue and (result.is_dense() or result.is_dense(last)):
        _plan_general(planner, result, indices, input, list(map(min, window.size, image)), **named)
    else:
        pooled = planner.scratch(result.shape, input.dtype, last if result.strides[1] == 1 else None)
        plan_fixed(planner, pooled, indices, input, window, maximum, count_padding, fixed_divisor)
        if has_epilogue:
            epilogue.plan_apart(planner, program, pooled, result)
        else:
            strided.copy(planner, result, pooled)


def plan_adaptive(planner: Planner, result: Operand, indices: Operand | None, input: Operand) -> None:
    """Plans adaptive pooling: a maximum if `indices` is given, and otherwise a mean."""
    axes, maximum = 3 if len(input.shape) == 5 else 2, indices is not None
    image, sides = input.shape[-axes:], result.shape[-axes:]
    common = list(map(math.gcd, image, sides))
    ups, downs = (tuple(map(operator.floordiv, sizes, common)) for sizes in (image, sides))
    if max(downs) == 1:
        plan_fixed(planner, result, indices, input, Window(ups, ups, (0,) * axes, (1,) * axes), maximum)
        return
    if max(map(math.lcm, image, sides)) >= 1 << 32:
        raise NoShader(f"its shader cannot divide {image} into {sides} in 32 bits")
    widest = [ceil_div(up + down - 1, down) for up, down in zip(ups, downs, strict=True)]
    ratio = {"ADAPTIVE": True, "numerators": ups[::-1], "denominators": downs[::-1]}
    _plan_general(planner, result, indices, input, widest, **ratio, **_common(result, input, maximum))
