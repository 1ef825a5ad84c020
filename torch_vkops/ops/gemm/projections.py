"""The operator for two or three linear layers of the same single row, in one launch and with no copy of their weights.

It is private, for the compiler. Its result has theirs side by side, after an epilogue that has no operands. With
`gated` it is the epilogue of the first times the second. If there are `scales`, the weights are as `quantized_linear`
takes them. With a `gain`, the row first passes through an RMS norm with that weight, and is not rounded after it.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_vkops.dispatch import checks
from torch_vkops.dispatch.library import Operator
from torch_vkops.dispatch.widening import widened
from torch_vkops.ops.copy import strided
from torch_vkops.ops.gemm import gemm, matmul, quantized_linear, teams
from torch_vkops.ops.pointwise import epilogue
from torch_vkops.plan.operand import VECTOR_BYTES, Operand
from torch_vkops.plan.planner import Planner, ceil_div, constants_of, float_bits
from torch_vkops.plan.symbols import gcd

_NAME = "projections"
MOST_LAYERS = 3
MOST_SCALARS = 2  # of the epilogue, so that it fits in the push constants of any device
MOST_DEPTH = teams.THREADS * gemm.CHAIN


def check(
    input: Tensor,
    weights: Sequence[Tensor],
    scales: Sequence[Tensor],
    biases: Sequence[Tensor],
    group_size: int | None,
    gated: bool,
    gain: Tensor | None,
    eps: float,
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
    if gain is not None and (gain.shape != input.shape[1:] or not gain.is_floating_point()):
        raise RuntimeError(f"{_NAME}: gain must be floating and as long as the row, but is {gain.dtype} {gain.shape}")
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
    gain: Tensor | None,
    eps: float,
    *fused: Any,
) -> Tensor:
    row, sums = widened(input), []
    if gain is not None:
        row = row * (row.square().mean() + eps).rsqrt() * gain
    for weight, own_scales, bias in itertools.zip_longest(weights, scales, biases):
        values = quantized_linear.dequantize(weight, own_scales, row.shape[1], group_size) if scales else weight
        sums.append(row @ values.to(row.dtype).t() + (0 if bias is None else bias))
    result = epilogue.reference(sums[0] if gated else torch.cat(sums, 1), input.dtype, *fused)
    return result * sums[1] if gated else result


def plan(
    planner: Planner,
    result: Operand,
    input: Operand,
    weights: Sequence[Operand],
    scales: Sequence[Operand],
    biases: Sequence[Operand],
    group_size: int | None,
    gated: bool,
    gain: Operand | None,
    eps: float,
    *fused: Any,
) -> None:
    checks.needs_shader(input.dtype, *(each.dtype for each in (*scales, gain) if each))
    input, k, widths = strided.dense(planner, input), input.shape[1], [weight.shape[0] for weight in weights]
    weights, biases = ([strided.dense(planner, each) for each in group] for group in (weights, biases))
    widest, named = gcd(k, *(weight.vector(weight.shape[1]) for weight in weights)), {}
    if scales:
        bits, size = quantized_linear.BITS[weights[0].dtype], group_size if group_size and group_size < k else 0
        scales = [strided.aligned(planner, each, 8 // bits) for each in scales]
        widest = gcd(k, size, *(weight.vector(weight.shape[1]) * 8 // bits for weight in weights))
        named = gemm.Scales(scales[0], bits, size).arguments
    if input.vector() * input.itemsize < VECTOR_BYTES:
        widest = gcd(widest, input.vector())
    choice = planner.choose(teams.ranked, planner.limits, 1, sum(widths), k, widest, bool(scales))
    for name, operands in {"b": weights, "scales": scales, "bias": biases}.items():
        named |= itertools.zip_longest((name, f"{name}1", f"{name}2"), operands)
    epilogue.launch(
        planner,
        "projections",
        ceil_div(sum(widths), choice.width),
        result,
        epilogue.program(input.dtype, *fused),
        [1],
        1,
        flops=2 * sum(widths) * k,
        **constants_of(choice),
        TYPE=input.code,
        QUANTIZED=bool(scales),
        BIASED=bool(biases),
        GATED=gated,
        GAIN_TYPE=gain.code if gain else 0,
        EPS=float_bits(eps),
        a=input,
        gain=gain and strided.aligned(planner, gain, VECTOR_BYTES // gain.itemsize),
        k=k,
        WIDTH=result.shape[1],
        START_1=widths[0],
        START_2=widths[0] + widths[1],
        **named,
    )


projections = Operator(
    "_projections(Tensor input, Tensor[] weights, Tensor[] scales, Tensor[] biases, int? group_size=None, "
    f"bool gated=False, Tensor? gain=None, float eps=0.0, {epilogue.PARAMETERS}) -> Tensor",
    check,
    reference,
    plan,
)
