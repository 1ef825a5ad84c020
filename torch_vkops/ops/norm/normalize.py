"""The operators behind layer, group, instance and RMS norm, which normalise groups of channels of an (N, C, ...).

`centred` is false for RMS norm. If `channels_last` is None, the result is channels-last if the input's channels are
adjacent.
"""

import math
from typing import Any

import torch

from torch_vkops.dispatch import checks
from torch_vkops.dispatch.library import Operator
from torch_vkops.dispatch.widening import widened
from torch_vkops.ops.copy import strided
from torch_vkops.ops.norm import group_norm
from torch_vkops.ops.pointwise import epilogue
from torch_vkops.ops.reduce import passes, tiling
from torch_vkops.ops.reduce.passes import Reduction, State
from torch_vkops.plan.operand import VECTOR_BYTES, Operand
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
    *fused: Any,
) -> torch.Tensor:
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
    return epilogue.check("normalize", result, *fused) if fused else result


def check_saving(input: torch.Tensor, groups: int, *options: Any) -> Results:
    weight, bias, eps, centred, channels_last, saved = options
    result = check(input, groups, weight, bias, eps, centred, channels_last)
    shape = input.shape[0], groups
    return result, input.new_empty(shape if centred else (0,), dtype=saved), input.new_empty(shape, dtype=saved)


def reference_saving(
    input: torch.Tensor,
    groups: int,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    eps: float,
    centred: bool,
    *_: Any,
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
    return x.reshape(input.shape), means.squeeze(-1) if centred else x.new_empty(0), scales.squeeze(-1)


def reference(input: torch.Tensor, *options: Any) -> torch.Tensor:
    return epilogue.reference(reference_saving(input, *options)[0], input.dtype, *options[-3:])


def plan(
    planner: Planner,
    result: Operand,
    input: Operand,
    groups: int,
    weight: Operand | None,
    bias: Operand | None,
    eps: float,
    centred: bool,
    channels_last: bool | None,
    *fused: Any,
    means: Operand | None = None,
    scales: Operand | None = None,
    dtype: torch.dtype | None = None,
) -> None:
    """Plans a norm. `dtype` is that of its result before the epilogue, by default the input's."""
    checks.needs_shader(*(operand.dtype for operand in (input, weight, bias) if operand))
    batch, channels, pixels = *input.shape[:2], math.prod(input.shape[2:])
    members, program = channels // groups, epilogue.program(dtype or input.dtype, *fused)
    weight, bias = (operand and strided.dense(planner, operand) for operand in (weight, bias))
    widest = gcd(VECTOR_BYTES, *(operand.vector() for operand in (weight, bias) if operand))
    applying: dict[str, Any] = {
        "CENTRED": centred,
        "WEIGHT": weight.code if weight else 0,
        "BIAS": bias.code if bias else 0,
        "SAVED": scales.code if scales else 0,
        "weight": weight,
        "bias": bias,
        "means": means or result,
        "scales": scales or result,
        "share": 1 / (members * pixels),
        "eps": eps,
    }
    if not result.is_dense():
        group_norm.plan(planner, result, input, groups, widest, program, applying)
        return
    shape, planar = (batch * groups, members * pixels, 1), pixels > 1
    source = strided.dense(planner, input).view(shape)
    vector = source.vector(pixels) if planar else source.vector(members, most=widest)
    tiled = tiling.for_normalization(planner, shape, vector)
    statistics = None
    if not tiled.whole:
        reduction = Reduction(State.MOMENTS) if centred else Reduction(State.POWERS, power=2.0)
        statistics = passes.plan_reduction(planner, reduction, source, [1], range(3))
    epilogue.launch(
        planner,
        "normalize",
        tiled.groups,
        result,
        program,
        range(1, len(result.shape)),
        min(vector, 4),
        FROM=input.code,
        PLANAR=planar,
        source=source,
        statistics=statistics,
        groups_of_sample=divisor(groups),
        pixels=divisor(pixels),
        **{name: item for name, item in tiled.arguments().items() if name != "columns"},
        **applying,
    )


def plan_saving(planner: Planner, results: tuple[Operand, Operand, Operand], input: Operand, *options: Any) -> None:
    result, means, scales = results
    checks.needs_shader(input.dtype, scales.dtype)
    if input.numel:
        plan(planner, result, input, *options[:-1], means=means if means.numel else None, scales=scales)
        return
    if means.numel:  # groups with no elements have a mean of 0 and a scale of NaN
        strided.fill(planner, means, bytes(means.itemsize))
    strided.fill(planner, scales, b"\xff" * scales.itemsize)


_PARAMETERS = (
    "Tensor input, int groups, Tensor? weight, Tensor? bias, float eps, bool centred=True, bool? channels_last=False"
)
normalize = Operator(f"_normalize({_PARAMETERS}, {epilogue.PARAMETERS}) -> Tensor", check, reference, plan)
# Also returns each group's mean (if `centred`) and reciprocal standard deviation, in `saved` or the input's dtype.
normalize_saving = Operator(
    f"_normalize_saving({_PARAMETERS}, ScalarType? saved=None) -> (Tensor, Tensor, Tensor)",
    check_saving,
    reference_saving,
    plan_saving,
)
