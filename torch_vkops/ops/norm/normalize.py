"""The operator behind layer, group, instance and RMS norm, which normalises groups of channels of an (N, C, ...)."""

import math
from typing import Any

import torch

from torch_vkops.dispatch import checks
from torch_vkops.dispatch.library import Operator
from torch_vkops.dispatch.widening import widened
from torch_vkops.ops.copy import strided
from torch_vkops.ops.norm import group_norm
from torch_vkops.ops.reduce import passes, tiling
from torch_vkops.ops.reduce.passes import Reduction, State
from torch_vkops.plan.operand import Operand
from torch_vkops.plan.planner import Planner, divisor
from torch_vkops.plan.symbols import gcd

Results = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


def check(
    input: torch.Tensor,
    groups: int,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    eps: float,
    centred: bool,
    channels_last: bool | None,
    saved: torch.dtype | None,
) -> Results:
    if input.dim() < 2:
        raise RuntimeError(f"normalize: input must have 2 or more dimensions, but has {input.dim()}")
    batch, channels, *pixels = input.shape
    if groups < 1 or channels % groups:
        raise RuntimeError(f"normalize: {channels} channels cannot be divided into {groups} groups")
    if not centred and channels_last is not False:
        raise RuntimeError("normalize: only a centred norm can be channels-last")
    for name, tensor in {"input": input, "weight": weight, "bias": bias}.items():
        if tensor is not None and not tensor.is_floating_point():
            raise NotImplementedError(f"normalize: {name} must be of a real floating type, but is {tensor.dtype}")
        if tensor is not None and name != "input" and tensor.shape != (channels,):
            raise RuntimeError(f"normalize: {name} must have shape ({channels},), but has {tuple(tensor.shape)}")
    result = input.new_empty(input.shape)
    if channels_last or (channels_last is None and channels > 1 and input.stride(1) == 1):
        result = input.new_empty_strided(input.shape, input.new_empty(batch, *pixels, channels).movedim(-1, 1).stride())
    means, scales = (
        input.new_empty((batch, groups) if saved and wanted else (0,), dtype=saved) for wanted in (centred, True)
    )
    return result, means, scales


def reference(
    input: torch.Tensor,
    groups: int,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    eps: float,
    centred: bool,
    channels_last: bool | None,
    saved: torch.dtype | None,
) -> Results:
    batch, channels, pixels = *input.shape[:2], math.prod(input.shape[2:])
    x = widened(input).reshape(batch, groups, channels // groups * pixels)
    means = x.sum(-1, keepdim=True) / max(x.shape[-1], 1)
    if centred:
        x = x - means
        x = x - x.mean(-1, keepdim=True)  # removes the rounding error of the first mean
    scales = (x.square().mean(-1, keepdim=True) + eps).rsqrt()
    x = (x * scales).reshape(batch, channels, pixels)
    x = x if weight is None else x * weight[:, None]
    x = x if bias is None else x + bias[:, None]
    return (
        x.reshape(input.shape),
        means.squeeze(-1) if saved and centred else x.new_empty(0),
        scales.squeeze(-1) if saved else x.new_empty(0),
    )


def plan(
    planner: Planner,
    results: tuple[Operand, Operand, Operand],
    input: Operand,
    groups: int,
    weight: Operand | None,
    bias: Operand | None,
    eps: float,
    centred: bool,
    channels_last: bool | None,
    saved: torch.dtype | None,
) -> None:
    result, means, scales = results
    checks.needs_shader(*(operand.dtype for operand in (input, weight, bias, scales) if operand))
    if input.numel == 0:  # groups with no elements have a mean of 0 and a scale of NaN
        if means.numel:
            strided.fill(planner, means, bytes(means.itemsize))
        strided.fill(planner, scales, b"\xff" * scales.itemsize)
        return
    batch, channels, pixels = *input.shape[:2], math.prod(input.shape[2:])
    members = channels // groups
    weight, bias = (operand and strided.dense(planner, operand) for operand in (weight, bias))
    widest = gcd(result.vector(), *(operand.vector() for operand in (weight, bias) if operand))  # across channels
    applying: dict[str, Any] = {
        "CENTRED": centred,
        "WEIGHT": weight.code if weight else 0,
        "BIAS": bias.code if bias else 0,
        "SAVED": scales.code if saved else 0,
        "weight": weight,
        "bias": bias,
        "target": result,
        "means": means if means.numel else result,
        "scales": scales if saved else result,
        "share": 1 / (members * pixels),
        "eps": eps,
    }
    if not result.is_dense():
        group_norm.plan(planner, input, groups, widest, applying)
        return
    shape, planar = (batch * groups, members * pixels, 1), pixels > 1
    source = strided.dense(planner, input).view(shape)
    vector = source.vector(pixels) if planar else source.vector(members, most=widest)
    tiled = tiling.for_normalization(planner, shape, vector)
    statistics = None
    if not tiled.whole:
        reduction = Reduction(State.MOMENTS) if centred else Reduction(State.POWERS, power=2.0)
        statistics = passes.plan_reduction(planner, reduction, source, [1], range(3))
    tiled.add_launch(
        planner,
        "normalize",
        FROM=input.code,
        TO=input.code,
        PLANAR=planar,
        source=source,
        statistics=statistics,
        groups_of_sample=divisor(groups),
        members=members,
        pixels=divisor(pixels),
        **applying,
    )


# Returns the result, and each group's mean and reciprocal standard deviation in the dtype `saved`. Both statistics are
# empty if `saved` is None, and the means also without `centred`, which is false for RMS norm.
# If `channels_last` is None, the result is channels-last if the input's channels are adjacent.
normalize = Operator(
    "_normalize(Tensor input, int groups, Tensor? weight, Tensor? bias, float eps, bool centred=True, "
    "bool? channels_last=False, ScalarType? saved=None) -> (Tensor, Tensor, Tensor)",
    check,
    reference,
    plan,
)
