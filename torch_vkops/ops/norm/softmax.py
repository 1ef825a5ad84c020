"""Softmax and its logarithm: one launch where registers hold a row, and else a reduction and a second reading."""

import math

import torch

from torch_vkops.dispatch import checks
from torch_vkops.dispatch.library import Operator
from torch_vkops.ops.common import activation
from torch_vkops.ops.reduce import passes, tiling
from torch_vkops.ops.reduce.passes import Reduction, State
from torch_vkops.plan.operand import Operand
from torch_vkops.plan.planner import Planner

_KINDS = ("softmax", "log_softmax", "safe_softmax")  # the last gives zeros for a row of nothing but -inf


def check(input: torch.Tensor, dim: int, kind: str, dtype: torch.dtype | None) -> torch.Tensor:
    if kind not in _KINDS:
        raise ValueError(f"softmax: kind must be one of {', '.join(_KINDS)}, but got {kind!r}")
    checks.dimension(kind, dim, input.dim())
    dtype = dtype or input.dtype
    if not dtype.is_floating_point and input.numel():
        raise NotImplementedError(f"{kind}: input must be of a real floating type, but is {dtype}")
    return input.new_empty(input.shape, dtype=dtype)


def reference(input: torch.Tensor, dim: int, kind: str, dtype: torch.dtype | None) -> torch.Tensor:
    x = activation.widened(input.to(dtype or input.dtype))
    result = x.log_softmax(dim) if kind == "log_softmax" else x.softmax(dim)
    return result.masked_fill(x.isneginf().all(dim, keepdim=True), 0) if kind == "safe_softmax" else result


def plan(planner: Planner, result: Operand, input: Operand, dim: int, kind: str, dtype: torch.dtype | None) -> None:
    checks.needs_shader(result.dtype)
    sizes = input.shape or (1,)
    dim %= len(sizes)
    _, length, inner = shape = math.prod(sizes[:dim]), sizes[dim], math.prod(sizes[dim + 1 :])
    source = passes.terms(planner, input, result.dtype).view(shape)
    cover = tiling.rescaling(planner, shape, source.vector(inner if inner > 1 else length, most=result.vector()))
    statistics = None
    if not cover.whole:
        statistics = passes.reduce(planner, Reduction(State.EXPONENTIALS), source, [1], range(3))
    cover.launch(
        planner,
        "softmax",
        FROM=source.code,
        TO=result.code,
        LOGARITHM=kind == "log_softmax",
        SAFE=kind == "safe_softmax",
        source=source,
        statistics=statistics,
        target=result,
    )


softmax = Operator(
    '_softmax(Tensor input, int dim, str kind="softmax", ScalarType? dtype=None) -> Tensor', check, reference, plan
)
