"""Counting in equal bins: `histc`, and `bincount`, whose bins are the integers."""

import math
from typing import Any

import torch

from torch_vkops.dispatch import checks
from torch_vkops.dispatch.library import Operator
from torch_vkops.dispatch.out import implements_out
from torch_vkops.dispatch.registry import implements
from torch_vkops.execution import eager
from torch_vkops.ops.copy import strided
from torch_vkops.ops.data.accumulate import accumulate
from torch_vkops.ops.data.gather import INDEX_DTYPES
from torch_vkops.plan.operand import FLOATS, Operand
from torch_vkops.plan.planner import NoShader, Planner, ceil_div

aten = torch.ops.aten
_LOADS, _LOCAL_BINS = 8, 2048  # as in data/histogram.comp
_FEW_STEPS = 4  # one workgroup takes these in less time than the launches that several would need
_MAX_STEPS = 64
_MAX_RANGE = 2**32 - 1  # of integers


def check(input: torch.Tensor, bins: int, low: Any, high: Any, dtype: torch.dtype | None) -> torch.Tensor:
    checks.arithmetic("histc", "input", input.dtype)
    if input.is_complex():
        raise NotImplementedError(f"histc: {input.dtype} has no order")
    if bins <= 0:
        raise RuntimeError(f"histc: bins must be > 0, but got {bins}")
    if not -math.inf < low < math.inf or not -math.inf < high < math.inf:
        raise RuntimeError(f"histc: range of [{low}, {high}] is not finite")
    if low > high:
        raise RuntimeError("histc: max must be larger than min")
    return input.new_empty((bins,), dtype=dtype)


def reference(input: torch.Tensor, bins: int, low: Any, high: Any, dtype: torch.dtype | None) -> torch.Tensor:
    if input.is_floating_point():
        return torch.histc(input, bins, low, high)
    inside = input[(input.long() >= low) & (input.long() <= high)].long()
    return ((inside - low) * bins // (high - low)).clamp(max=bins - 1).bincount(minlength=bins)


def plan(
    planner: Planner, result: Operand, input: Operand, bins: int, low: Any, high: Any, dtype: torch.dtype | None
) -> None:
    checks.needs_shader(input.dtype, result.dtype, integers=True)
    if input.dtype not in FLOATS and high - low > _MAX_RANGE:
        raise NoShader(f"its shader takes integers that are at most {_MAX_RANGE:,} apart")
    if input.numel == 0:
        strided.fill(planner, result, bytes(result.itemsize))
        return
    bound = input.dtype if input.dtype in FLOATS else torch.int64
    loads = ceil_div(input.numel, planner.threads * _LOADS)
    alone = bins <= _LOCAL_BINS and loads <= _FEW_STEPS
    steps = loads if alone else min(ceil_div(loads, 4 * planner.limits.compute_units), _MAX_STEPS)
    counts = result if alone or result.dtype == torch.int32 else planner.scratch(result.shape, torch.int32)
    if not alone:
        strided.fill(planner, counts, bytes(4))
    planner.launch(
        "histogram",
        ceil_div(loads, steps),
        accessed=input.numel * (input.itemsize + 32),
        THREADS=planner.threads,
        FROM=input.code,
        TO=counts.code,
        LOCAL=bins <= _LOCAL_BINS,
        ALONE=alone,
        source=strided.dense(planner, input, input.order),
        target=counts,
        low=strided.pattern(strided.element_of(low, bound))[:2],
        high=strided.pattern(strided.element_of(high, bound))[:2],
        count=input.numel,
        bins=bins,
        steps=steps,
    )
    if counts is not result:
        strided.copy(planner, result, counts)


# The last bin includes `high`. The counts have `dtype`, or else that of the input. Integers take integer bounds.
histogram = Operator(
    "_histogram(Tensor input, SymInt bins, Scalar low, Scalar high, ScalarType? dtype=None) -> Tensor",
    check,
    reference,
    plan,
)


@eager.cached
def _extremes(input: torch.Tensor) -> torch.Tensor:
    """Returns the least and the greatest element in one tensor, so that one transfer reads both."""
    return aten.cat.default([extreme.view(1) for extreme in aten.aminmax.default(input)])


@implements(aten.histc.default)
def histc(input: torch.Tensor, bins: int = 100, min: Any = 0, max: Any = 0) -> torch.Tensor:
    """Takes integers too, as CUDA does. Equal bounds stand for the input's own, which it has to wait for."""
    check(input, bins, min, max, None)
    checks.needs_shader(input.dtype, integers=True)
    low, high = (min, max) if input.is_floating_point() else (int(min), int(max))
    if low == high and input.numel():
        low, high = _extremes(input).tolist()
    if low == high:
        low, high = low - 1, high + 1
    return histogram(input, bins, low, high)


@implements(aten.bincount.default, cached=False)
def bincount(input: torch.Tensor, weights: torch.Tensor | None = None, minlength: int = 0) -> torch.Tensor:
    checks.same_device("bincount", input=input, weights=weights)
    if input.dtype not in (torch.uint8, torch.int8, torch.int16, *INDEX_DTYPES):
        raise NotImplementedError(f"bincount: input cannot be {input.dtype}")
    if minlength < 0:
        raise RuntimeError(f"bincount: minlength should be >= 0, but is {minlength}")
    if input.shape == (0,):
        return input.new_zeros(minlength, dtype=torch.int64)
    if weights is not None and weights.shape != input.shape:
        raise RuntimeError("bincount: weights should be 1-d and have the same length as input")
    if weights is not None and weights.dtype != torch.float32:
        raise NoShader(f"weights of {weights.dtype} give a result of torch.float64")
    if input.dim() != 1 or (extremes := _extremes(input).tolist())[0] < 0:
        raise RuntimeError("bincount only supports 1-d non-negative integral inputs.")
    bins = max(extremes[1] + 1, minlength)
    if weights is None:
        return histogram(input, bins, 0, bins, torch.int64)
    return accumulate(weights.new_zeros(bins), [input if input.dtype in INDEX_DTYPES else input.int()], weights)


implements_out(aten.histc.out, aten.histc.default)
