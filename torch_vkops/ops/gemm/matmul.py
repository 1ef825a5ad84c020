"""The matmul operator, plain or batched: a @ b + bias, followed by an epilogue.

The operator is private. Users reach it through `mm`, `addmm`, `bmm`, `matmul` and `linear`.
"""

import functools
from typing import Any

import torch

from torch_vkops.dispatch import checks
from torch_vkops.dispatch.library import Operator
from torch_vkops.dispatch.widening import widened
from torch_vkops.ops.common.walk import used_strides
from torch_vkops.ops.copy import strided
from torch_vkops.ops.gemm import few_rows, gemm
from torch_vkops.ops.gemm.gemm import Factor, Kind
from torch_vkops.ops.gemm.ranking import Problem
from torch_vkops.ops.pointwise import epilogue
from torch_vkops.ops.pointwise.program import Bound
from torch_vkops.plan.operand import Operand
from torch_vkops.plan.planner import Planner

_NAME = "matmul"


def check(a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None, *fused: Any) -> torch.Tensor:
    if a.dim() not in (2, 3) or b.dim() != a.dim() or a.shape[:-2] != b.shape[:-2] or a.shape[-1] != b.shape[-2]:
        raise RuntimeError(f"matmul: shapes {tuple(a.shape)} and {tuple(b.shape)} cannot be multiplied")
    checks.same_dtype(_NAME, mat1=a, mat2=b, bias=bias)
    checks.arithmetic(_NAME, "mat1", a.dtype)
    shape = (*a.shape[:-1], b.shape[-1])
    if bias is not None and bias.shape != shape[-1:]:
        raise RuntimeError(f"matmul: bias must have shape {shape[-1:]}, but has {tuple(bias.shape)}")
    return epilogue.check(_NAME, a.new_empty(shape), *fused)


def reference(a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None, *fused: Any) -> torch.Tensor:
    sums = widened(a) @ widened(b)
    return epilogue.reference(sums if bias is None else sums + bias, a.dtype, *fused)


def _factor(planner: Planner, matrix: Operand) -> Factor:
    """Describes a (batch, rows, k) operand to the GEMM. It is copied first unless its rows or k have stride 1."""
    _, rows, depth = matrix.shape
    batch_stride, row_stride, k_stride = used_strides(matrix)
    if k_stride == 1 or (depth == 1 and row_stride != 1):
        return Factor(matrix, Kind.ALONG_K, matrix.vector(depth, row_stride, batch_stride), row_stride, batch_stride)
    if row_stride == 1:
        return Factor(matrix, Kind.ACROSS_K, matrix.vector(rows, k_stride, batch_stride), k_stride, batch_stride)
    return _factor(planner, strided.dense(planner, matrix))


def plan(
    planner: Planner,
    result: Operand,
    a: Operand,
    b: Operand,
    bias: Operand | None,
    *fused: Any,
    prologue: Bound | None = None,
) -> None:
    checks.needs_shader(a.dtype)
    gap = result.row_gap()
    if gap is None or (gap and result.shape[-1] == 1):
        strided.staged(planner, result, None, functools.partial(plan, prologue=prologue), a, b, bias, *fused)
        return
    a, b = (x if len(x.shape) == 3 else x.view((1, *x.shape), (0, *x.strides)) for x in (a, b))
    (batches, m, k), n = a.shape, b.shape[2]
    if k == 0:  # multiply zeros instead, so that the epilogue still runs
        zero = planner.scratch((1,), a.dtype)
        strided.fill(planner, zero, bytes(a.itemsize))
        a, b, k = zero.view((batches, m, 1), (0, 0, 0)), zero.view((batches, 1, n), (0, 0, 0)), 1
    b = b.permute(0, 2, 1)
    if n == 1:  # transpose, so that a single column can use the single-row shader
        a, b, m, n = b, a, n, m
    program = epilogue.program(a.dtype, *fused, bias=bias)
    left, right, problem = (
        _factor(planner, a)._replace(prologue=prologue),
        _factor(planner, b),
        Problem(m, n, k, batches),
    )

    def plan_rows(planner: Planner, rows: int) -> None:
        is_linear = batches == 1 and left.kind == right.kind == Kind.ALONG_K
        if rows == 1 and not (is_linear and few_rows.suits_one_row(planner.limits, left, n)):
            gemm.plan_gemv(planner, result, left, right, problem._replace(m=1), program)
        elif is_linear:
            few_rows.plan(planner, result, left, right, problem._replace(m=rows), program)
        else:
            gemm.plan_tiled(planner, result, left, right, problem._replace(m=rows), program, gemm.Geometry())

    plan_rows(planner, m)
    if batches == 1 and left.kind == Kind.ALONG_K:  # a linear layer, whose rows are tokens or images
        limits, key = planner.limits, (n, k, a.dtype, left.vector, right[1:3], tuple(program.steps.values()), gap)
        sample_rows = functools.partial(few_rows.sample_rows, limits, left, right, problem)
        planner.in_series((key, prologue and prologue.form), m, sample_rows, plan_rows)


matmul = Operator(
    f"_matmul(Tensor a, Tensor b, Tensor? bias=None, {epilogue.PARAMETERS}) -> Tensor", check, reference, plan
)
