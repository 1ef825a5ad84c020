"""The operators that resize an image one axis at a time: floats with antialiasing, and uint8 by tables of weights."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from torch_vkops.dispatch import checks
from torch_vkops.dispatch.library import Operator
from torch_vkops.dispatch.widening import widened
from torch_vkops.ops.common import images
from torch_vkops.ops.common import window as windows
from torch_vkops.ops.common.window import CHANNELS_LAST
from torch_vkops.ops.copy import strided
from torch_vkops.ops.spatial import resize
from torch_vkops.ops.spatial.byte_weights import FRACTION_BITS
from torch_vkops.plan.operand import Operand
from torch_vkops.plan.planner import NoShader, Planner, ceil_div, divisor
from torch_vkops.plan.symbols import computed

_MAX_TAPS = 1 << 14  # that one invocation loops over
_Pass = tuple[int, Any, dict[str, Any]]  # a dimension, about how many pixels of it a result reads, and shader arguments


def _plan_passes(planner: Planner, result: Operand, input: Operand, passes: list[_Pass], between: torch.dtype) -> None:
    """Plans a launch of spatial/resample.comp for each pass, or a copy if there is none."""
    if not passes:
        strided.copy(planner, result, input)
        return
    source, channels = images.dense(planner, result, input)
    for index, (dim, taps, named) in enumerate(passes, 1):
        if taps > _MAX_TAPS:
            raise NoShader(f"its shader filters at most {_MAX_TAPS:,} pixels of a line into one")
        shape = (*source.shape[:dim], result.shape[dim], *source.shape[dim + 1 :])
        order = CHANNELS_LAST if channels > 1 else None
        target = result if index == len(passes) else planner.scratch(shape, between, order)
        inner = channels * math.prod(shape[dim + 1 :])
        vector, outers = source.vector(inner, most=4), target.numel // (inner * shape[dim])
        # Several rows share the work on each weight, if that leaves enough invocations.
        rows = 4 // vector if outers >= 4 and target.numel >= planner.limits.compute_units * 4096 else 1
        planner.launch_each(
            "resample",
            ceil_div(outers, rows) * shape[dim] * (inner // vector),
            accessed=target.numel * (target.itemsize + taps * source.itemsize),
            FROM=source.code,
            TO=target.code,
            VECTOR=vector,
            ROWS=rows,
            source=source,
            target=target,
            vectors=divisor(inner // vector),
            out_length=divisor(shape[dim]),
            outers=outers,
            size=source.shape[dim],
            **named,
        )
        source = target


def check(
    input: torch.Tensor, size: Sequence[int], mode: str, align_corners: bool, scales: Sequence[float] | None
) -> torch.Tensor:
    result = resize.check(input, size, mode, align_corners, scales)
    if len(size) != 2 or resize.MODES[mode].antialiased is None:
        raise RuntimeError(f"interpolate: mode {mode!r} cannot resize to {tuple(size)} with antialiasing")
    return result


def reference(
    input: torch.Tensor, size: Sequence[int], mode: str, align_corners: bool, scales: Sequence[float] | None
) -> torch.Tensor:
    return resize.MODES[mode].antialiased.default(widened(input), size, align_corners, *scales or ())


@computed
def _rounded_up(step: float, most: int) -> int:
    return max(1, math.ceil(min(step, most)))


def plan(
    planner: Planner,
    result: Operand,
    input: Operand,
    size: Sequence[int],
    mode: str,
    align_corners: bool,
    scales: Sequence[float] | None,
) -> None:
    checks.needs_shader(input.dtype)
    passes: list[_Pass] = []
    for dim, old, new, scale in zip((2, 3), input.shape[2:], size, scales or (0.0, 0.0), strict=True):
        if new != old:
            step = resize.step(old, new, scale, align_corners)
            taps = min(old, resize.MODES[mode].taps * _rounded_up(step, old))
            passes.append((dim, taps, {"CUBIC": mode == "cubic", "scale": step, "table": None, "table_taps": 0}))
    # The vertical pass has the wider loads, so it goes where the image is taller.
    _plan_passes(planner, result, input, passes if size[0] < input.shape[2] else passes[::-1], torch.float32)


def check_bytes(input: torch.Tensor, down: torch.Tensor | None, across: torch.Tensor | None) -> torch.Tensor:
    windows.check_rank("interpolate", input=input)
    if input.dtype != torch.uint8:
        raise RuntimeError(f"interpolate: tables of weights resize only uint8, but input is {input.dtype}")
    size = []
    for old, table in zip(input.shape[2:], (down, across), strict=True):
        if table is not None and (table.dtype != torch.int32 or table.dim() != 2 or not 1 < table.shape[0] <= old + 1):
            raise RuntimeError(f"interpolate: a table must be an int32 matrix of 2 to {old + 1} rows")
        size.append(old if table is None else table.shape[1])
    return images.result(input, size)


def reference_bytes(input: torch.Tensor, down: torch.Tensor | None, across: torch.Tensor | None) -> torch.Tensor:
    for table in (across, down):
        if table is not None:
            firsts = table[0].clamp(0, input.shape[-1] - len(table) + 1)
            terms = torch.stack([input.index_select(-1, firsts + tap) * row for tap, row in enumerate(table[1:])])
            input = ((terms.sum(0) + (1 << FRACTION_BITS - 1)) >> FRACTION_BITS).clamp(0, 255)
        input = input.mT
    return input


def plan_bytes(planner: Planner, result: Operand, input: Operand, down: Operand | None, across: Operand | None) -> None:
    """Plans the horizontal pass first, as the CPU does, since each pass rounds to bytes.

    Stores of single bytes are slow, so the image between the passes has 32 bits.
    """
    passes: list[_Pass] = []
    for dim, table in ((3, across), (2, down)):
        if table:
            taps = table.shape[0] - 1
            passes.append((dim, taps, {"table": strided.dense(planner, table), "table_taps": taps, "scale": 1.0}))
    _plan_passes(planner, result, input, passes, torch.int32)


antialiased = Operator(
    "_resize_antialiased(Tensor input, SymInt[] size, str mode, bool align_corners=False, float[]? scales=None) "
    "-> Tensor",
    check,
    reference,
    plan,
)
resize_bytes = Operator(
    "_resize_bytes(Tensor input, Tensor? down, Tensor? across) -> Tensor", check_bytes, reference_bytes, plan_bytes
)
