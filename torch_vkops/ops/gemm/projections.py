"""The operator for two or three linear layers of the same single row, in one launch and with no copy of their weights.

It is private, for the compiler. Its result has theirs side by side, after an epilogue that has no operands. With
`gated` it is the epilogue of the first times the second. If there are `scales`, the weights are as `quantized_linear`
takes them.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_vkops.dispatch import checks
from torch_vkops.dispatch.library import Operator
from torch_vkops.dispatch.widening import widened
from torch_vkops.ops.copy import strided
from torch_vkops.ops.gemm import gemm, matmul, quantized_linear
from torch_vkops.ops.pointwise import epilogue
from torch_vkops.plan.operand import VECTOR_BYTES, Operand
from torch_vkops.plan.planner import Planner, ceil_div, power_of_two
from torch_vkops.plan.symbols import gcd
from torch_vkops.runtime.adapters import Limits

_NAME = "projections"
_THREADS, _LEAST_LANES = 128, 32
_BUSY = 1024  # invocations that keep a compute unit's loads in flight
MOST_LAYERS = 3
MOST_SCALARS = 2  # of the epilogue, so that it fits in the push constants of any device
MOST_DEPTH = _THREADS * gemm.CHAIN


def check(
    input: Tensor,
    weights: Sequence[Tensor],
    scales: Sequence[Tensor],
    biases: Sequence[Tensor],
    group_size: int | None,
    gated: bool,
    *fused: Any,
) -> Tensor:
    count, (operands, _, scalars) = len(weights), fused
    if input.dim() != 2 or input.shape[0] != 1 or not 0 < input.shape[1] <= MOST_DEPTH:
        raise RuntimeError(f"{_NAME}: input must be one row of 1 to {MOST_DEPTH:,}, but is {tuple(input.shape)}")
    if not 2 <= count <= MOST_LAYERS or not {len(scales), len(biases)} <= {0, count}:
        raise RuntimeError(f"{_NAME}: there must be 2 or 3 weights, and scales and biases for all of them or none")
    if len({x.dtype for x in weights}) > 1 or len({x.dtype for x in scales}) > 1:
        raise RuntimeError(f"{_NAME}: the weights must have one dtype, and so must the scales")
    if gated and (count != 2 or weights[0].shape != weights[1].shape):
        raise RuntimeError(f"{_NAME}: a gate needs two weights of one shape")
    if operands or len(scalars or ()) > MOST_SCALARS:
        raise RuntimeError(f"{_NAME}: the epilogue may have no operands, and at most {MOST_SCALARS} scalars")
    for weight, own_scales, bias in itertools.zip_longest(weights, scales, biases):
        if scales:
            quantized_linear.check(input, weight, own_scales, bias, group_size, None, (), None)
        else:
            matmul.check(input, weight.t(), bias, None, (), None)
    width = weights[0].shape[0] if gated else sum(weight.shape[0] for weight in weights)
    return epilogue.check(_NAME, input.new_empty(1, width), *fused)


def reference(
    input: Tensor,
    weights: Sequence[Tensor],
    scales: Sequence[Tensor],
    biases: Sequence[Tensor],
    group_size: int | None,
    gated: bool,
    *fused: Any,
) -> Tensor:
    row, sums = widened(input), []
    for weight, own_scales, bias in itertools.zip_longest(weights, scales, biases):
        values = quantized_linear.dequantize(weight, own_scales, row.shape[1], group_size) if scales else weight
        sums.append(row @ values.to(row.dtype).t() + (0 if bias is None else bias))
    result = epilogue.reference(sums[0] if gated else torch.cat(sums, 1), input.dtype, *fused)
    return result * sums[1] if gated else result


class _Teams(NamedTuple):
    """How gemm/projections.comp divides its work."""

    lanes: int
    columns: int
    loaded: int


def _configs(limits: Limits, sums: int, k: int, widest: int) -> list[_Teams]:
    """Returns the autotuning candidates. The first has four sums to a team, and lanes enough to fill the device."""
    configs = []
    for loaded, columns in itertools.product(dict.fromkeys((widest, max(widest // 2, min(widest, 8)))), (4, 2, 8)):
        filling = limits.compute_units * _BUSY // ceil_div(sums, columns)
        least = power_of_two(max(ceil_div(k, gemm.CHAIN), _LEAST_LANES))
        first = min(max(power_of_two(min(filling, k // loaded) + 1) // 2, least), _THREADS)
        other = max(first // 2, least) if first == _THREADS else 2 * first
        configs += [_Teams(lanes, columns, loaded) for lanes in dict.fromkeys((first, other))]
    return configs


def _aligned(planner: Planner, scales: Operand, count: int) -> Operand:
    """Returns `scales`, or a copy unless they are contiguous and each `count` of them can be one load."""
    if scales.is_dense() and scales.vector(most=count) == count:
        return scales
    strided.copy(planner, copy := planner.scratch(scales.shape, scales.dtype), scales)
    return copy


def plan(
    planner: Planner,
    result: Operand,
    input: Operand,
    weights: Sequence[Operand],
    scales: Sequence[Operand],
    biases: Sequence[Operand],
    group_size: int | None,
    gated: bool,
    *fused: Any,
) -> None:
    checks.needs_shader(input.dtype, *(each.dtype for each in scales))
    input, k, widths = strided.dense(planner, input), input.shape[1], [weight.shape[0] for weight in weights]
    weights, biases = ([strided.dense(planner, each) for each in group] for group in (weights, biases))
    widest, named = gcd(k, *(weight.vector(weight.shape[1]) for weight in weights)), {}
    if scales:
        bits, size = quantized_linear.BITS[weights[0].dtype], group_size if group_size and group_size < k else 0
        scales = [_aligned(planner, each, 8 // bits) for each in scales]
        widest = gcd(k, size, *(weight.vector(weight.shape[1]) * 8 // bits for weight in weights))
        named = gemm.Scales(scales[0], bits, size).arguments
    if input.vector() * input.itemsize < VECTOR_BYTES:
        widest = gcd(widest, input.vector())
    teams = planner.choose(_configs, planner.limits, sum(widths), k, widest)
    for name, operands in {"b": weights, "scales": scales, "bias": biases}.items():
        named |= itertools.zip_longest((name, f"{name}1", f"{name}2"), operands)
    epilogue.launch(
        planner,
        "projections",
        ceil_div(sum(widths), _THREADS // teams.lanes * teams.columns),
        result,
        epilogue.program(input.dtype, *fused),
        [1],
        1,
        flops=2 * sum(widths) * k,
        THREADS=_THREADS,
        LANES=teams.lanes,
        COLUMNS=teams.columns,
        LOADED=teams.loaded,
        TYPE=input.code,
        QUANTIZED=bool(scales),
        BIASED=bool(biases),
        GATED=gated,
        a=input,
        k=k,
        n=result.shape[1],
        start1=widths[0],
        start2=widths[0] + widths[1],
        **named,
    )


projections = Operator(
    "_projections(Tensor input, Tensor[] weights, Tensor[] scales, Tensor[] biases, int? group_size=None, "
    f"bool gated=False, {epilogue.PARAMETERS}) -> Tensor",
    check,
    reference,
    plan,
)
