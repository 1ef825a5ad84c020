"""Conformance cases for matmul."""

import functools

import torch
import torch.nn.functional as F

from torch_vkops.execution import precision
from torch_vkops.ops.common.conformance import Case, CaseMaker
from torch_vkops.ops.gemm.matmul import matmul
from torch_vkops.ops.gemm.projections import projections
from torch_vkops.ops.gemm.quantized_linear import quantized_linear
from torch_vkops.ops.pointwise import epilogue
from torch_vkops.ops.pointwise.expression import Term, apply
from torch_vkops.plan.operand import FLOATS


def _activated(a: torch.Tensor, b: torch.Tensor, scale: torch.Tensor, residual: torch.Tensor) -> torch.Tensor:
    return F.silu(a @ b) * scale + residual


def _fused(a: torch.Tensor, b: torch.Tensor, *operands: torch.Tensor) -> torch.Tensor:
    """Computes `_activated` in one launch, as the compiler would."""
    scale, residual = (Term(operand.dtype, leaf=operand) for operand in operands)
    result = apply("mul_add", a.dtype, apply("gate", a.dtype, epilogue.OWN, epilogue.OWN), scale, residual)
    return matmul(a, b, None, *epilogue.arguments(result))


def _quantized(name: str, dtype: torch.dtype, rows: int, bits: int, feature: str = "") -> Case:
    """Returns a case with three groups in each row of the weights, the last of which is short."""
    case, stored = CaseMaker(dtype), CaseMaker(torch.int8 if bits == 8 else torch.uint8).random(37, 10 * bits)
    scales = case.random(37, 3) / 64 if bits == 8 else case.random(37, 3, 2)
    run = functools.partial(quantized_linear, group_size=32)
    return case(f"{name} by {bits}-bit weights", run, (rows, 80), stored, scales, (37,), feature=feature)


def _gated(row: torch.Tensor, gain: torch.Tensor, *weights: torch.Tensor) -> torch.Tensor:
    return projections(row, weights, [], [], None, True, gain, 1e-6)


def cases() -> list[Case]:
    fused = (67, 24), (24, 40), (40,), (67, 40)
    return [
        CaseMaker(torch.float16)("a matmul with an epilogue", _fused, *fused, pytorch=_activated, feature="coopmat"),
        *(case("one row by a matrix", F.linear, (1, 300), (37, 300), (37,)) for case in map(CaseMaker, FLOATS)),
        CaseMaker(torch.float32)("a matmul that is split along k", torch.mm, (3, 16500), (16500, 5)),
        CaseMaker(torch.float16)("linear", F.linear, (67, 72), (40, 72), (40,), feature="coopmat"),
        CaseMaker(torch.float32)(
            "linear, high precision", precision.high()(F.linear), (67, 72), (40, 72), feature="coopmat"
        ),
        CaseMaker(torch.float16)("a norm of one row by two matrices", _gated, (1, 40), (40,), (37, 40), (37, 40)),
        _quantized("one row", torch.float16, 1, 4),
        _quantized("a few rows", torch.float16, 3, 4, "coopmat"),
        CaseMaker(torch.bfloat16)("a few rows by a matrix", F.linear, (11, 328), (37, 328), (37,), feature="coopmat"),
        _quantized("many rows", torch.float32, 35, 8),
        _quantized("many rows", torch.float16, 35, 4, "coopmat"),
        _quantized("many rows", torch.bfloat16, 35, 8, "coopmat"),
    ]
