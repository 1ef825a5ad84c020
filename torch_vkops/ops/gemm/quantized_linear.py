"""The linear layer with 8-bit or 4-bit weights, followed by an epilogue. docs/quantization.md defines their layout.

`weight` and `scales` both have a row for each output, so layers with one input merge by joining each along dimension 0.
"""

import functools
import math
from typing import Any

import torch

from torch_vkops.dispatch import checks
from torch_vkops.dispatch.library import Operator
from torch_vkops.dispatch.widening import widened
from torch_vkops.ops.common.walk import merged, used_strides
from torch_vkops.ops.copy import strided
from torch_vkops.ops.gemm import few_rows, matmul
from torch_vkops.ops.gemm.gemm import Factor, Kind, Scales
from torch_vkops.ops.gemm.ranking import Problem
from torch_vkops.ops.pointwise import epilogue
from torch_vkops.plan.operand import MAX_INDEX, Operand
from torch_vkops.plan.planner import Planner
from torch_vkops.plan.symbols import gcd

_NAME = "quantized_linear"
BITS = {torch.int8: 8, torch.uint8: 4}  # of a weight, by the dtype that stores it
_BLOCK = 1 << 18  # weights that the reference dequantizes at once, few enough to stay in the CPU's cache


def check(
    input: torch.Tensor,
    weight: torch.Tensor,
    scales: torch.Tensor,
    bias: torch.Tensor | None,
    group_size: int | None,
    *fused: Any,
) -> torch.Tensor:
    if weight.dtype not in BITS:
        raise RuntimeError(f"{_NAME}: weight must be int8, or uint8 for pairs of 4 bits, but is {weight.dtype}")
    for name, tensor in (("input", input), ("scales", scales)):
        if not tensor.is_floating_point():
            raise RuntimeError(f"{_NAME}: {name} must be floating, but is {tensor.dtype}")
        checks.arithmetic(_NAME, name, tensor.dtype)
    checks.same_dtype(_NAME, input=input, bias=bias)
    if group_size is not None and not 1 <= group_size <= MAX_INDEX:
        raise RuntimeError(f"{_NAME}: group_size must be None or from 1 to {MAX_INDEX}, but is {group_size}")
    bits = BITS[weight.dtype]
    if input.dim() == 0 or weight.dim() != 2 or weight.shape[1] != (input.shape[-1] * bits + 7) // 8:
        raise RuntimeError(
            f"{_NAME}: an input {tuple(input.shape)} cannot be multiplied by {bits}-bit weights {tuple(weight.shape)}"
        )
    n, k = weight.shape[0], input.shape[-1]
    groups = 1 if group_size is None else (k + group_size - 1) // group_size
    for name, given, shape in (("scales", scales, (n, groups, 2) if bits == 4 else (n, groups)), ("bias", bias, (n,))):
        if given is not None and given.shape != shape:
            raise RuntimeError(f"{_NAME}: {name} must have shape {shape}, but has {tuple(given.shape)}")
    return epilogue.check(_NAME, input.new_empty((*input.shape[:-1], n)), *fused)


def dequantize(weight: torch.Tensor, scales: torch.Tensor, k: int, group_size: int | None) -> torch.Tensor:
    """Returns the values of rows of `k` weights in at least fp32, on their device. Rows may have any leading shape."""
    if weight.dtype == torch.uint8:
        shifts = torch.arange(0, 8, 4, dtype=torch.uint8, device=weight.device)
        weight = (weight.unsqueeze(-1) >> shifts & 15).flatten(-2)[..., :k]
    groups = scales.shape[weight.dim() - 1]
    size = min(group_size or k, k)
    if groups * size > k:
        weight = torch.nn.functional.pad(weight, (0, groups * size - k))
    levels = weight.unflatten(-1, (groups, size)).to(torch.promote_types(scales.dtype, torch.float32))
    if weight.dtype == torch.uint8:
        return (levels * scales[..., :1] + scales[..., 1:]).flatten(-2)[..., :k]
    return (levels * scales.unsqueeze(-1)).flatten(-2)[..., :k]


def reference(
    input: torch.Tensor,
    weight: torch.Tensor,
    scales: torch.Tensor,
    bias: torch.Tensor | None,
    group_size: int | None,
    *fused: Any,
) -> torch.Tensor:
    rows, k = widened(input), input.shape[-1]
    step = max(_BLOCK // max(k, 1), 1)
    blocks = zip(weight.split(step), scales.split(step), strict=True)
    sums = torch.cat([rows @ dequantize(*block, k, group_size).to(rows.dtype).t() for block in blocks], -1)
    return epilogue.reference(sums if bias is None else sums + bias, input.dtype, *fused)


def _rows(planner: Planner, input: Operand) -> Factor:
    """Describes the input as one matrix with stride 1 along k, which may take a copy."""
    *leading, k = input.shape
    dims = merged(range(len(leading)), input)
    if len(dims) > 1 or (k != 1 and input.strides[-1] != 1):
        return _rows(planner, strided.dense(planner, input))
    pitch = dims[0].strides[0]
    return Factor(input, Kind.ALONG_K, input.vector(k, pitch), pitch, 0)


def _weights(planner: Planner, weight: Operand, scales: Operand, k: int, group_size: int | None) -> Factor:
    """Describes the weights, so that no load crosses the end of a group or a row."""
    bits = BITS[weight.dtype]
    if weight.shape[1] != 1 and weight.strides[1] != 1:
        weight = strided.dense(planner, weight)
    scales = strided.aligned(planner, scales, 8 // bits)  # a scale and a minimum are one load
    pitch, group_size = used_strides(weight)[0], group_size if group_size and group_size < k else 0
    vector = gcd(weight.vector(pitch) * 8 // bits, k, group_size)
    return Factor(weight, Kind.ALONG_K, vector, pitch, 0, scales=Scales(scales, bits, group_size))


def plan(
    planner: Planner,
    result: Operand,
    input: Operand,
    weight: Operand,
    scales: Operand,
    bias: Operand | None,
    group_size: int | None,
    *fused: Any,
) -> None:
    checks.needs_shader(input.dtype, scales.dtype)
    (*leading, k), n = input.shape, weight.shape[0]
    if (gap := result.row_gap()) is None or (gap and n == 1):
        strided.staged(planner, result, None, plan, input, weight, scales, bias, group_size, *fused)
        return
    if k == 0:  # there are no weights to read
        matmul.plan(planner, result, input.view((math.prod(leading), 0)), input.view((0, n)), bias, *fused)
        return
    a, b = _rows(planner, input), _weights(planner, weight, scales, k, group_size)
    problem, program = Problem(math.prod(leading), n, k, 1), epilogue.program(input.dtype, *fused, bias=bias)

    def plan_rows(planner: Planner, rows: int) -> None:
        few_rows.plan(planner, result, a, b, problem._replace(m=rows), program)

    sample_rows = functools.partial(few_rows.sample_rows, planner.limits, a, b, problem)
    plan_rows(planner, problem.m)
    key = n, k, input.dtype, weight.dtype, scales.dtype, group_size, a.vector, b.vector, gap
    planner.in_series((key, tuple(program.steps.values())), problem.m, sample_rows, plan_rows)


quantized_linear = Operator(
    f"{_NAME}(Tensor input, Tensor weight, Tensor scales, Tensor? bias=None, int? group_size=None, "
    f"{epilogue.PARAMETERS}) -> Tensor",
    check,
    reference,
    plan,
)
