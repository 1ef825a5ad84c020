"""The operator that samples an image or a volume at the points of a grid, with the arguments of `aten.grid_sampler`."""

import math
from typing import Any

import torch

from torch_vkops.dispatch import checks
from torch_vkops.dispatch.library import Operator
from torch_vkops.dispatch.widening import widened
from torch_vkops.ops.common import images, walk
from torch_vkops.ops.copy import strided
from torch_vkops.plan.operand import Operand
from torch_vkops.plan.planner import Planner, ceil_div, divisor

_NAME = "grid_sample"
_TAPS = (2, 1, 4)  # input pixels read along each axis, by PyTorch's numbers for bilinear, nearest and bicubic
_MAX_STEPS = 8  # of an invocation's loop over channels. With these, locating its point is a small part of its work


def check(input: torch.Tensor, grid: torch.Tensor, mode: int, padding: int, align_corners: bool) -> torch.Tensor:
    sides = input.dim() - 2
    if sides not in (2, 3) or grid.dim() != input.dim() or grid.shape[0] != input.shape[0] or grid.shape[-1] != sides:
        raise RuntimeError(
            f"{_NAME}: input and grid must be (N, C, H, W) and (N, H_out, W_out, 2), or (N, C, D, H, W) and "
            f"(N, D_out, H_out, W_out, 3), but are {tuple(input.shape)} and {tuple(grid.shape)}"
        )
    if any(size == 0 for size in input.shape[2:]):
        raise RuntimeError(f"{_NAME}: only input's batch or channels may be empty, but it is {tuple(input.shape)}")
    if mode not in range(3) or padding not in range(3):
        raise RuntimeError(f"{_NAME}: the mode and the padding mode must be 0, 1 or 2, but are {mode} and {padding}")
    if sides == 3 and _TAPS[mode] == 4:
        raise RuntimeError(f"{_NAME}: bicubic interpolation only supports 4D input")
    images.check_dtype(_NAME, input.dtype, integers=())
    checks.same_dtype(_NAME, input=input, grid=grid)
    return input.new_empty((*input.shape[:2], *grid.shape[1:-1]))


def reference(input: torch.Tensor, grid: torch.Tensor, *options: Any) -> torch.Tensor:
    return torch.grid_sampler(widened(input), widened(grid), *options)


def _as_points(planner: Planner, grid: Operand) -> Operand:
    """Returns the grid as (batch, points, coordinates), after a copy if its strides need one."""
    first, *others = walk.merged(range(1, len(grid.shape) - 1), grid)
    if others:
        return _as_points(planner, strided.dense(planner, grid))
    return grid.view((grid.shape[0], first.size, grid.shape[-1]), (grid.strides[0], *first.strides, grid.strides[-1]))


def plan(
    planner: Planner, result: Operand, input: Operand, grid: Operand, mode: int, padding: int, align_corners: bool
) -> None:
    checks.needs_shader(input.dtype)
    (batch, channels, *sizes), strides, taps = input.shape, walk.used_strides(input), _TAPS[mode]
    points, most = math.prod(result.shape[2:]), 2 if taps == 4 else 4
    vector = input.vector(channels, strides[0], *strides[2:], most=most) if strides[1] == 1 else 1
    lanes = vector if vector > 1 else next(count for count in range(most, 0, -1) if channels % count == 0)
    busy = planner.limits.compute_units * 4096
    run = lanes * max(1, min(_MAX_STEPS, result.numel // lanes // busy))
    runs, grid = ceil_div(channels, run), _as_points(planner, grid)
    planner.launch_each(
        "grid_sample",
        batch * runs * points,
        accessed=(result.numel * (1 + taps ** len(sizes)) + runs * grid.numel) * input.itemsize,
        TYPE=input.code,
        SIDES=len(sizes),
        TAPS=taps,
        PADDING=padding,
        ALIGN_CORNERS=align_corners,
        LANES=lanes,
        ADJACENT=vector > 1,
        source=input,
        grid=grid,
        target=result,
        points=divisor(points),
        runs=divisor(runs),
        sizes=tuple(sizes[::-1]),
        strides=tuple(strides[:1:-1]),
        batch_stride=strides[0],
        channel_stride=strides[1],
        grid_strides=tuple(walk.used_strides(grid)),
        channels=channels,
        run=run,
    )


grid_sample = Operator(
    "_grid_sample(Tensor input, Tensor grid, int mode=0, int padding=0, bool align_corners=False) -> Tensor",
    check,
    reference,
    plan,
)
